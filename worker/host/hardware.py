"""What this machine is, and so what to compile for it."""

import contextlib
import json
import os
import platform
import struct
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...common.errors import ConfigError
from ...common.ml.targets import Target
from ...common.text import SHOW_BYTES
from .cpus import cpu_target

_DRIVER_SECONDS = 30
_REMEDY = "check nvidia-smi and, on a host with NVSwitch, nvidia-fabricmanager, and then restart the worker"


@dataclass
class Gpu:
    model: str
    uuid: str
    memory: int
    arch: str
    admits_one_process: bool


class GpuDriverError(ConfigError):
    """The CUDA driver is installed, but does not work."""


def list_gpus(*, as_nvidia_smi: bool = False) -> list[Gpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES leaves.

    They are numbered as a session will see them, which by default is the fastest first.
    """
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if as_nvidia_smi else {}
    try:
        listing = subprocess.run(
            [sys.executable, "-I", "-S", Path(__file__).with_name("cuda.py")],
            env={**order, **os.environ},
            timeout=_DRIVER_SECONDS,
            capture_output=True,
            errors=SHOW_BYTES,
        )
    except subprocess.TimeoutExpired:
        raise GpuDriverError(f"the CUDA driver did not list its GPUs in {_DRIVER_SECONDS} s; {_REMEDY}") from None
    if listing.returncode:
        why = listing.stderr.strip() or f"it crashed with code {listing.returncode}"
        raise GpuDriverError(f"the CUDA driver cannot list its GPUs: {why}; {_REMEDY}")
    return [Gpu(**each) for each in json.loads(listing.stdout)]


def detect_targets(gpus: list[Gpu]) -> dict[str, Target]:
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else None
    targets = {"cpu": cpu_target(_triple(), read_cpu_info(), _read("/proc/device-tree/model"), _cores(), allowed)}
    for gpu in gpus[:1]:
        targets["cuda"] = {"kind": "cuda", "arch": gpu.arch, "model": gpu.model}
    return targets


def read_cpu_info() -> str:
    return _read("/proc/cpuinfo")


def _triple() -> str:
    """Returns this Python's target triple. The kernel's may differ: a 64-bit kernel can run 32-bit programs."""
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
