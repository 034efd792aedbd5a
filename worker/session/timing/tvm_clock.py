"""TVM's own timing loop, which calls a compiled function with no Python in between.

It waits for one stream of one device, so it cannot be trusted in a process that uses CUDA.
"""

import math
import struct

from ....common.wire.timing import TimingPlan
from ..runtimes import tvm_runtime
from .devices import Device
from .timed_function import TimedFunction

_TIMED, _BETWEEN = "fleetrpc.timed", "fleetrpc.between_repeats"


class TvmClock:
    """Times calls with TVM's own timing loop. Each use of the loop begins with one call that is not timed."""

    def __init__(self, plan: TimingPlan, device: Device) -> None:
        self._plan = plan
        self._device = device

    def seconds_per_call(self, function: TimedFunction, number: int) -> float:
        return self._run(function, number, 1, cooldown_ms=0)[0]

    def all_repeats(self, function: TimedFunction, number: int) -> list[float]:
        return self._run(function, number, self._plan.repeat, math.ceil(self._plan.cooldown_interval_ms))

    def _run(self, function: TimedFunction, number: int, repeat: int, cooldown_ms: int) -> list[float]:
        ffi = tvm_runtime.ffi
        plan = self._plan
        ffi.register_global_func(_TIMED, function.function, override=True)
        ffi.register_global_func(_BETWEEN, _between_repeats, override=True)
        between = cooldown_ms, plan.repeats_to_cooldown, plan.cache_flush_bytes, plan.f_preproc or _BETWEEN
        make_evaluator = ffi.get_global_func("runtime.RPCTimeEvaluator")
        evaluator = make_evaluator(None, _TIMED, *self._device, number, repeat, 0, 1, *between)
        for name in _TIMED, _BETWEEN:
            ffi.remove_global_func(name)
        return list(struct.unpack(f"{repeat}d", evaluator(*function.args)))


def _between_repeats(*_: object) -> None:
    """Off the clock, a moment of Python, in which Ctrl-C can land."""
