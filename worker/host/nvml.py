"""How a GPU is doing, from NVIDIA's management library. It makes no CUDA context, so it disturbs no session."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ...common import limits
from ...common.units import format_size

T = TypeVar("T")

_SLOWED_DOWN = 0x4 | 0x8 | 0x20 | 0x40 | 0x80  # for power or heat, by the driver or the hardware; not for being idle
_DRIVERS_OWN_BYTES = 128 * limits.MIB  # that no process accounts for, even on a GPU that is free


@dataclass
class GpuReading:
    """What the GPU does not support is None."""

    use: int | None = None  # in percent
    memory_used: int | None = None
    memory_total: int | None = None
    temperature: int | None = None
    clock_mhz: int | None = None
    throttled: bool | None = None
    processes: int | None = None  # that have a CUDA context on it
    unlisted_memory: int | None = None  # used, but by no process that the driver lists

    def other_use(self, own_processes: int) -> str:
        """What uses the GPU besides that many processes of ours, or "" if nothing is seen to.

        Processes are counted and not identified: in a container, older drivers give the ids that they have outside it.
        """
        if self.processes is None or self.processes < own_processes:  # then our own memory may be the unlisted
            return ""
        if (others := self.processes - own_processes) == 1:
            return "another process is using the GPU"
        if others:
            return f"{others} other processes are using the GPU"
        if self.unlisted_memory and self.unlisted_memory > _DRIVERS_OWN_BYTES:
            size = format_size(self.unlisted_memory)
            return f"{size} of the GPU's memory has not come back, or is used by a process that cannot be seen"
        return ""


_in_use = threading.RLock()  # so that the library is not shut down under a reading
_must_stay_closed = threading.Event()


def library() -> Any:
    """Returns the NVML library, or None if it is not installed, finds no driver, or must stay closed."""
    with _in_use:
        return None if _must_stay_closed.is_set() else _open()


def close() -> None:
    """Lets go of the GPUs until `reopen`. No GPU can be reset while a process has the library open."""
    _must_stay_closed.set()
    with _in_use:
        if _open.cache_info().currsize and (nvml := _open()):
            with contextlib.suppress(nvml.NVMLError, AttributeError):
                nvml.nvmlShutdown()
        _open.cache_clear()
        _handle.cache_clear()


def reopen() -> None:
    _must_stay_closed.clear()


@functools.cache
def _open() -> Any:
    with contextlib.suppress(Exception):
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        return nvml
    return None


def read_temperature_of(uuid: str) -> int | None:
    nvml = library()
    return _supported(lambda: nvml.nvmlDeviceGetTemperature(_whole_gpu(uuid), nvml.NVML_TEMPERATURE_GPU))


def read_gpu(uuid: str) -> GpuReading:
    nvml = library()
    reasons = _supported(lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(_whole_gpu(uuid)))
    memory = _supported(lambda: nvml.nvmlDeviceGetMemoryInfo(_handle(uuid)))
    return GpuReading(
        clock_mhz=_supported(lambda: nvml.nvmlDeviceGetClockInfo(_whole_gpu(uuid), nvml.NVML_CLOCK_SM)),
        throttled=None if reasons is None else bool(reasons & _SLOWED_DOWN),
        use=_supported(lambda: nvml.nvmlDeviceGetUtilizationRates(_handle(uuid)).gpu),
        memory_used=memory and memory.used,
        memory_total=memory and memory.total,
        temperature=read_temperature_of(uuid),
        processes=_supported(lambda: len(nvml.nvmlDeviceGetComputeRunningProcesses(_handle(uuid)))),
        unlisted_memory=_supported(lambda: _unlisted_memory(_handle(uuid))),
    )


def _supported(read: Callable[[], T]) -> T | None:
    with _in_use:
        if nvml := library():
            with contextlib.suppress(nvml.NVMLError, AttributeError):  # an old pynvml lacks some functions
                return read()
    return None


@functools.cache
def _handle(uuid: str) -> Any:
    return library().nvmlDeviceGetHandleByUUID(uuid)


def _whole_gpu(uuid: str) -> Any:
    """Returns the handle of a GPU, or of the GPU that holds a MIG slice, which has no temperature or clock."""
    if uuid.startswith("MIG-"):
        return library().nvmlDeviceGetDeviceHandleFromMigDeviceHandle(_handle(uuid))
    return _handle(uuid)


def _unlisted_memory(handle: Any) -> int | None:
    """Returns the GPU memory in use that belongs to no listed process, or None if that cannot be known.

    The total is read twice, since a process may take or free memory while the processes are listed.
    """
    nvml = library()
    if _system_manages_memory(handle):
        return None

    def used() -> int:
        return nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used  # without what the driver reserves

    before = used()
    listed = nvml.nvmlDeviceGetComputeRunningProcesses(handle) + nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    sizes = [process.usedGpuMemory for process in listed]
    if not all(sizes):  # in a container, drivers 535 to 560 give 0 for a size that they do not know
        return None
    return max(0, min(before, used()) - sum(sizes))


def _system_manages_memory(handle: Any) -> bool:
    """True for a GPU whose memory is a NUMA node, as on GH200. It stays used after a process ends, as a cache."""
    nvml = library()
    is_numa_node = _supported(lambda: nvml.nvmlDeviceGetNumaNodeId(handle)) is not None
    return is_numa_node or bool(_supported(lambda: nvml.nvmlDeviceGetC2cModeInfoV1(handle).isC2cEnabled))
