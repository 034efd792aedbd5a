"""What this machine is, and so what to compile for it."""

import contextlib
import json
import logging
import os
import platform
import struct
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...common.files.text import SHOW_BYTES
from ...common.targets import Target

log = logging.getLogger("fleetrpc")

_DRIVER_SECONDS = 30

# Levels and not model names: any LLVM knows them, and they respect what a hypervisor hides.
_X86_LEVELS = {
    "x86-64-v2": "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
_ARM_PARTS = {
    "0xc07": "cortex-a7",
    "0xd03": "cortex-a53",
    "0xd05": "cortex-a55",
    "0xd07": "cortex-a57",
    "0xd08": "cortex-a72",
    "0xd09": "cortex-a73",
    "0xd0a": "cortex-a75",
    "0xd0b": "cortex-a76",
    "0xd0c": "neoverse-n1",
    "0xd0d": "cortex-a77",
    "0xd40": "neoverse-v1",
    "0xd41": "cortex-a78",
    "0xd42": "cortex-a78",
}


@dataclass
class Gpu:
    model: str
    uuid: str
    memory: int
    arch: str


def list_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves, in the order of nvidia-smi unless CUDA_DEVICE_ORDER says otherwise."""
    try:
        listing = subprocess.check_output(
            [sys.executable, "-I", "-S", Path(__file__).parents[1] / "gpus.py"],
            env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ},
            timeout=_DRIVER_SECONDS,
        )
    except subprocess.SubprocessError as error:
        log.warning("the CUDA driver cannot list its devices: %s", error)
        return []
    return [Gpu(**each) for each in json.loads(listing)]


def detect_targets() -> dict[str, Target]:
    cpu_info = _read("/proc/cpuinfo")
    targets = {"cpu": cpu_target(_triple(), cpu_info, _read("/proc/device-tree/model"), _cores())}
    for gpu in list_gpus()[:1]:
        targets["cuda"] = {"kind": "cuda", "arch": gpu.arch, "model": gpu.model}
    return targets


def cpu_target(triple: str, cpu_info: str, board: str, cores: int) -> Target:
    # The last core wins, which on a big.LITTLE chip is a big one.
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in cpu_info.splitlines())}
    target: Target = {"kind": "llvm", "mtriple": triple, "num-cores": cores}
    if model := board.strip("\0\n") or facts.get("model name"):
        target["model"] = model
    if triple.startswith("x86_64"):
        for level, needed in _X86_LEVELS.items():
            if not set(needed.split()) <= set(facts.get("flags", "").split()):
                break
            target["mcpu"] = level
    elif triple.startswith("arm64-apple"):
        target["mcpu"] = "apple-m1"
    elif facts.get("CPU implementer") == "0x41" and facts.get("CPU part") in _ARM_PARTS:
        target["mcpu"] = _ARM_PARTS[facts["CPU part"]]
    if triple.endswith("hf"):
        target["mfloat-abi"] = "hard"
    if triple.startswith("riscv64"):
        target |= {"mabi": "lp64d", "mattr": ["+m", "+a", "+f", "+d", "+c"]}
    return target


def _triple() -> str:
    """This Python's and not the kernel's: a board may run 32-bit programs on a 64-bit kernel."""
    machine = platform.machine()
    if sys.platform == "darwin":
        return f"{machine}-apple-darwin"
    if struct.calcsize("P") == 4:
        machine = {"aarch64": "armv7l", "armv8l": "armv7l", "x86_64": "i686"}.get(machine, machine)
    abi = str(sysconfig.get_config_var("MULTIARCH") or "gnu").rpartition("-")[2]
    return f"{machine}-unknown-linux-{abi}"


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors=SHOW_BYTES)
    return ""
