"""The devices that a timing must wait for, and whose caches it flushes."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

from ....common.ml.devices import CPU, NUMBERS, parse_device
from ....common.wire.timing import TimingPlan
from ...host.cuda import CudaError
from ...registry import get_global_func
from ..runtimes import accelerators
from ..runtimes.accelerators import Accelerator
from ..runtimes.cuda_contexts import CudaContext, live_contexts

Device = tuple[int, int]  # its type and its index

_CUDA_TYPES = (NUMBERS["cuda"], NUMBERS["cuda_host"], NUMBERS["cuda_managed"])


class TimedDevices(contextlib.ExitStack):
    """Leaving it frees the memory that flushing took."""

    def __init__(self, plan: TimingPlan, args: tuple[Any, ...]) -> None:
        super().__init__()
        self._plan = plan
        used = {each.__dlpack_device__() for each in args if hasattr(each, "__dlpack_device__")}
        chosen = {parse_device(plan.device)} if plan.device else set[Device]()
        self.named = sorted({(int(kind), index or 0) for kind, index in used | chosen if kind != CPU})
        self._is_cpu_alone = bool(chosen) and not self.named and plan.clock == "host"
        self._flushers: dict[object, Callable[[], None]] = {}

    def busy(self) -> list[CudaContext | Accelerator]:
        """Returns the contexts and accelerators that may have unfinished work. Only the driver is asked about CUDA."""
        contexts = live_contexts()
        named = [accelerators.accelerator(*device) for device in self._not_in(contexts)]
        return [*named, *(contexts or accelerators.used_by_torch())]

    def timed_contexts(self) -> list[CudaContext]:
        """Returns the contexts of the GPUs that are named or hold arguments.

        If no device is named or holds any, every GPU in use may be meant.
        """
        contexts = [] if self._is_cpu_alone else live_contexts()
        indexes = {index for kind, index in self.named if kind in _CUDA_TYPES}
        return [each for each in contexts if each.device in indexes or not self.named]

    def prepare_repeat(self, args: tuple[Any, ...]) -> list[CudaContext | Accelerator]:
        """Do all that comes before a repeat, off the clock. Gives what was busy, and is now idle."""
        if self._plan.f_preproc:
            get_global_func(self._plan.f_preproc)(*args)
        if self._plan.cache_flush_bytes:
            self._flush_caches()
        busy = self.busy()
        for device in busy:
            device.synchronise()
        return busy

    def _not_in(self, contexts: list[CudaContext]) -> list[Device]:
        open_gpus = {each.device for each in contexts}
        return [(kind, index) for kind, index in self.named if not (kind in _CUDA_TYPES and index in open_gpus)]

    def _flush_caches(self) -> None:
        """Flush the caches of the devices that are timed.

        The host's are left alone when another device is timed, since cold ones would slow down its launches.
        """
        size = self._plan.cache_flush_bytes
        contexts = self.timed_contexts()
        if not self.named and self._plan.clock == "host":
            self._flush(CPU, functools.partial(_host_flusher, size))
        for device in self._not_in(contexts):
            self._flush(device, functools.partial(_accelerator_flusher, device, size))
        for context in contexts:
            self._flush(context, functools.partial(self._gpu_flusher, context, size))

    def _flush(self, device: object, make_flusher: Callable[[], Callable[[], None]]) -> None:
        if device not in self._flushers:
            self._flushers[device] = make_flusher()
        self._flushers[device]()

    def _gpu_flusher(self, context: CudaContext, size: int) -> Callable[[], None]:
        with context.current() as driver:
            address = driver.get(ctypes.c_uint64, "cuMemAlloc_v2", ctypes.c_size_t(size))

        def free() -> None:
            with contextlib.suppress(CudaError), context.current():  # after a kernel's fault, every call fails
                driver.call("cuMemFree_v2", address)

        def flush() -> None:
            with context.current():
                driver.call("cuMemsetD8Async", address, 0, ctypes.c_size_t(size), None)

        self.callback(free)
        return flush


def _host_flusher(size: int) -> Callable[[], None]:
    source = bytearray(b"\1") * size  # untouched pages would all be one page
    target = bytearray(size)

    def flush() -> None:
        target[:] = source

    return flush


def _accelerator_flusher(device: Device, size: int) -> Callable[[], None]:
    accelerator = accelerators.accelerator(*device)
    source = accelerator.empty([size], "uint8")
    target = accelerator.empty([size], "uint8")
    return functools.partial(accelerator.copy, source, target)
