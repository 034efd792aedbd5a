"""CUDA events around a batch of calls, with the GPU held back until the whole batch is queued.

    default stream:  hold kernel, `held`, `start`, the calls' kernels, `stop`, a wait for `all_work`, `all_stop`
    other streams:   a wait for `held`, the calls' kernels, `all_work`

The hold kernel spins until the host sets a flag. It gives up by itself after a while, so a call that waits for the
GPU cannot deadlock, not even one that keeps Python's lock. The other streams' part needs a driver for CUDA 12.5.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...host.cuda import CudaError
from ..runtimes.cuda_contexts import CudaContext
from .timed_function import wait_for_result

_HOLD_NANOSECONDS = 250_000_000
_MAPPED = 0x02  # CU_MEMHOSTALLOC_DEVICEMAP
_RELEASED, _GAVE_UP = 0, 1  # the two flags
_DEFAULT_STREAM = None

_HOLD_KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry hold(.param .u64 flags_parameter, .param .u64 nanoseconds_parameter)
{
    .reg .u64 flags, deadline, now;
    .reg .u32 released;
    .reg .pred is_released, is_early;

    ld.param.u64 flags, [flags_parameter];
    cvta.to.global.u64 flags, flags;
    ld.param.u64 deadline, [nanoseconds_parameter];
    mov.u64 now, %globaltimer;
    add.u64 deadline, deadline, now;
SPIN:
    ld.volatile.global.u32 released, [flags];
    setp.ne.u32 is_released, released, 0;
    @is_released ret;
    mov.u64 now, %globaltimer;
    setp.lt.u64 is_early, now, deadline;
    @is_early bra SPIN;
    st.volatile.global.u32 [flags+4], 1;
    ret;
}
"""


class BatchTime(NamedTuple):
    """What was measured for one batch of calls. Its times are in seconds."""

    default_stream: float
    other_streams: float  # for how long they went on after the default one
    unseen: float  # for how long the host still had to wait after the last event
    hold_gave_up: bool


class GpuStopwatch(contextlib.ExitStack):
    """`others` are held back and waited for too, but have no events. Leaving it frees what it took of the driver."""

    def __init__(self, context: CudaContext, others: list[CudaContext]) -> None:
        super().__init__()
        self.why_it_cannot_hold = ""
        self._context = context
        self._contexts = [context, *others]
        self._driver = context.driver
        self._handle = ctypes.c_void_p(context.handle)
        with context.current():
            self._held, self._start, self._stop, self._all_work, self._all_stop = (self._new_event() for _ in range(5))
            self._sees_all_streams = self._can_record_all_streams()
            try:
                self._load_hold_kernel()
            except CudaError as error:
                self.why_it_cannot_hold = str(error)

    @property
    def blind_spot(self) -> str:
        """Says where work can go on that the events do not see, or returns "".

        The host may not see that work either, if it is brief.
        """
        if not self._sees_all_streams:
            return "on another stream than the default one, which needs a driver for CUDA 12.5 to be timed"
        if len(self._contexts) > 1:
            return "on another of the GPUs or contexts that this process has open"
        return ""

    def time_batch(self, make_calls: Callable[[], Any], *, hold: bool) -> BatchTime:
        """The calls run in whichever context was current, as they would if they were not timed."""
        try:
            self._queue_start(hold)
            result = make_calls()
            self._queue_stop()
        finally:
            if hold:
                self._flags[_RELEASED] = 1
        with self._context.current():
            self._driver.call("cuEventSynchronize", self._all_stop)
        waited = self._wait_for_all(result)
        unseen = waited - self._wait_for_all(result)  # the second wait shows what waiting for nothing costs
        with self._context.current():
            default_stream = self._between(self._start, self._stop)
            other_streams = self._between(self._stop, self._all_stop)
        return BatchTime(default_stream, other_streams, unseen, hold and bool(self._flags[_GAVE_UP]))

    def _queue_start(self, hold: bool) -> None:
        with self._context.current() as driver:
            if hold:
                self._flags[_RELEASED] = self._flags[_GAVE_UP] = 0
                limit = ctypes.c_uint64(_HOLD_NANOSECONDS)
                parameters = (ctypes.c_void_p * 2)(ctypes.addressof(self._flags_on_gpu), ctypes.addressof(limit))
                one_thread = 1, 1, 1, 1, 1, 1
                driver.call("cuLaunchKernel", self._hold_kernel, *one_thread, 0, _DEFAULT_STREAM, parameters, None)
            if self._sees_all_streams:
                driver.call("cuEventRecord", self._held, _DEFAULT_STREAM)
                for context in self._contexts:
                    driver.call("cuCtxWaitEvent", ctypes.c_void_p(context.handle), self._held)
            driver.call("cuEventRecord", self._start, _DEFAULT_STREAM)

    def _queue_stop(self) -> None:
        with self._context.current() as driver:
            driver.call("cuEventRecord", self._stop, _DEFAULT_STREAM)
            if self._sees_all_streams:
                driver.call("cuCtxRecordEvent", self._handle, self._all_work)
                driver.call("cuStreamWaitEvent", _DEFAULT_STREAM, self._all_work, 0)
            driver.call("cuEventRecord", self._all_stop, _DEFAULT_STREAM)

    def _wait_for_all(self, result: Any) -> float:
        start = time.perf_counter()
        wait_for_result(result)
        for context in self._contexts:
            context.synchronise()
        return time.perf_counter() - start

    def _between(self, first: ctypes.c_void_p, second: ctypes.c_void_p) -> float:
        return self._driver.get(ctypes.c_float, "cuEventElapsedTime", first, second).value / 1000

    def _new_event(self) -> ctypes.c_void_p:
        event = self._driver.get(ctypes.c_void_p, "cuEventCreate", 0)
        self.callback(self._free, "cuEventDestroy_v2", event)
        return event

    def _can_record_all_streams(self) -> bool:
        try:
            self._driver.call("cuCtxRecordEvent", self._handle, self._all_work)
            self._driver.call("cuCtxWaitEvent", self._handle, self._all_work)
        except CudaError:
            return False
        return True

    def _load_hold_kernel(self) -> None:
        driver = self._driver
        module = driver.get(ctypes.c_void_p, "cuModuleLoadData", _HOLD_KERNEL)
        self.callback(self._free, "cuModuleUnload", module)
        self._hold_kernel = driver.get(ctypes.c_void_p, "cuModuleGetFunction", module, b"hold")
        flags_type = ctypes.c_uint32 * 2
        memory = driver.get(ctypes.c_void_p, "cuMemHostAlloc", ctypes.c_size_t(ctypes.sizeof(flags_type)), _MAPPED)
        self.callback(self._free, "cuMemFreeHost", memory)
        self._flags = flags_type.from_address(memory.value or 0)
        self._flags_on_gpu = driver.get(ctypes.c_uint64, "cuMemHostGetDevicePointer_v2", memory, 0)

    def _free(self, call: str, thing: ctypes.c_void_p) -> None:
        with contextlib.suppress(CudaError), self._context.current():  # after a kernel's fault, every call fails
            self._driver.call("cuCtxSynchronize")  # an interrupted batch may still be using it
            self._driver.call(call, thing)
