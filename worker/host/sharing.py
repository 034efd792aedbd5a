"""What a worker has of its host, and what it has once other workers there have lent it theirs."""

import contextlib
import os
import socket
import sys

from ...common.system import processes
from ...common.system.boot import boot_id
from ...common.wire.parts import HostShare, Parts

_GPUS, _THREADS = "CUDA_VISIBLE_DEVICES", "TVM_NUM_THREADS"


def own_share(gpu_uuids: list[str]) -> HostShare:
    machine = f"{socket.gethostname()} {boot_id()}"
    with contextlib.suppress(OSError):  # containers of one host see neither each other's GPUs nor their processes
        machine += f" {os.stat('/proc/self/ns/pid').st_ino}"
    cpus = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    gpus = gpu_uuids or [each for each in os.environ.get(_GPUS, "").split(",") if each]
    return HostShare(machine, f"{os.getpid()} {processes.identity_of(os.getpid())}", cpus, gpus)


def is_running(process: str) -> bool:
    """True if a process on this host still runs. `process` is the field of that name in a `HostShare`."""
    pid, _, identity = process.partition(" ")
    return pid.isdecimal() and str(processes.identity_of(int(pid))) == identity


def joined(own: HostShare, parts: Parts) -> tuple[list[int], dict[str, str]]:
    """Returns all their CPUs, and the variables that make programs use those and all their GPUs."""
    cpus, gpus = sorted({*own.cpus, *parts.cpus}), list(dict.fromkeys(own.gpus + parts.gpus))
    variables = {_GPUS: ",".join(gpus)} if gpus != own.gpus else {}
    if own.cpus and (threads := os.environ.get(_THREADS, "")).isdecimal():
        variables[_THREADS] = str(int(threads) * len(cpus) // len(own.cpus))
    return cpus, variables
