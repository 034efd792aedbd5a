"""Timing on the device. A compiled function runs in TVM's own C++ loop where that runtime is loaded."""

import collections
import itertools
import math
import struct
import time
from collections.abc import Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from ....common.errors import ConfigError
from ....common.ml.devices import CPU, parse_device
from ....common.wire.schema import from_options, to_plain
from ....common.wire.timing import Timing, TimingPlan
from ...host.temperature import read_temperature
from ...registry import Function, get_global_func, register_global_func
from .. import context
from ..coroutines import finish
from ..forks import exit_if_forked
from ..runtimes import accelerators, threads, tvm_runtime
from .modules import get_function

Runner = Callable[[int, int], list[float]]  # from `number` and `repeat` to each repeat's seconds per call

_MOST_CALLS = 2**30
_MOST_UNSEEN_CALLS = 1000  # a clock that has not moved by then never will
_MOST_GROWTH = 100
_MARGIN = 1.2
_TIMED, _BETWEEN = "fleetrpc.timed", "fleetrpc.between_repeats"


@register_global_func("fleetrpc.time")
def time_function(module: Any, target: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    plan = from_options(TimingPlan, options)
    plan.check()
    function = _find(module, target)
    compiled = bool(tvm_runtime.ffi) and isinstance(function, tvm_runtime.ffi.Function) and not kwargs
    devices = _devices(plan, args)
    in_tvm = compiled and len(devices) == 1 and accelerators.tvm_has(*devices[0])
    if compiled:
        args = tuple(map(_converted_once, args))
    is_plain = _warm_up(function, args, kwargs, plan.warmup - in_tvm) or compiled  # TVM's loop makes one call itself
    call: Function = function if is_plain else lambda *args: finish(function(*args, **kwargs))
    run = _tvm_runner(function, args, plan, devices[0]) if in_tvm else _python_runner(call, args, plan, devices)
    number = _calls_needed(run, plan)
    results = run(number, plan.repeat)
    timing = Timing(results, number, below_resolution=not min(results), loop="tvm" if in_tvm else "python")
    timing.affinity = threads.affinity()
    timing.threads = threads.thread_count(compiled=compiled)
    timing.temperature = read_temperature(context.settings.temperature_file)
    return to_plain(timing)


def _find(module: Any, target: str | Function) -> Function:
    if not isinstance(target, str):
        return target
    return get_global_func(target) if module is None else get_function(module, target)


def _devices(plan: TimingPlan, args: tuple[Any, ...]) -> list[tuple[int, int]]:
    """Every device that must finish its work before the clock is read, or else the CPU."""
    used = {each.__dlpack_device__() for each in args if hasattr(each, "__dlpack_device__")}
    named = {parse_device(plan.device)} if plan.device else set[tuple[int, int]]()
    return sorted({(int(kind), index or 0) for kind, index in used | named if kind != CPU}) or [(CPU, 0)]


def _converted_once(value: Any) -> Any:
    is_array = hasattr(value, "__array_interface__") and hasattr(value, "__dlpack__")
    return tvm_runtime.ffi.from_dlpack(value) if is_array else value


def _warm_up(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], times: int) -> bool:
    """Says whether it can be timed with nothing around it. Only a result shows a decorated `async def`."""
    is_plain = False
    for _ in range(times):
        result = function(*args, **kwargs)
        is_plain = finish(result) is result and not kwargs
        exit_if_forked()
        if isinstance(result, GeneratorType | AsyncGeneratorType):
            raise ConfigError("a generator does no work until it is read; time a function that reads it to its end")
    return is_plain


def _calls_needed(run: Runner, plan: TimingPlan) -> int:
    number, least = plan.number, plan.min_repeat_ms / 1000
    while least and number < _MOST_CALLS and (seconds := run(number, 1)[0] * number) < least:
        if not seconds and number >= _MOST_UNSEEN_CALLS:
            break
        growth = min(_MARGIN * least / seconds, _MOST_GROWTH) if seconds else 10
        number = min(math.ceil(number * growth), _MOST_CALLS)
    return number


def _tvm_runner(function: Function, args: tuple[Any, ...], plan: TimingPlan, device: tuple[int, int]) -> Runner:
    ffi = tvm_runtime.ffi

    def run(number: int, repeat: int) -> list[float]:
        cooling = math.ceil(plan.cooldown_interval_ms), plan.repeats_to_cooldown
        ffi.register_global_func(_TIMED, function, override=True)
        ffi.register_global_func(_BETWEEN, _between_repeats, override=True)
        evaluator = ffi.get_global_func("runtime.RPCTimeEvaluator")(
            None, _TIMED, *device, number, repeat, 0, 1, *cooling, plan.cache_flush_bytes, plan.f_preproc or _BETWEEN
        )
        for name in _TIMED, _BETWEEN:
            ffi.remove_global_func(name)
        return list(struct.unpack(f"{repeat}d", evaluator(*args)))

    return run


def _between_repeats(*_: object) -> None:
    """Off the clock, a moment of Python, in which Ctrl-C can land."""


def _python_runner(call: Function, args: tuple[Any, ...], plan: TimingPlan, devices: list[tuple[int, int]]) -> Runner:
    named = [accelerators.accelerator(*device) for device in devices if device[0] != CPU]
    flush = _flusher(plan.cache_flush_bytes, named)

    def once(number: int) -> float:
        if plan.f_preproc:
            get_global_func(plan.f_preproc)(*args)
        flush()
        busy = named + accelerators.used_by_torch()
        unfinished = [True]  # cleared after the last call: a StopIteration would end the loop in silence
        calls = itertools.starmap(call, itertools.chain(itertools.repeat(args, number), iter(unfinished.clear, None)))
        for device in busy:
            device.synchronise()
        start = time.perf_counter()
        collections.deque(calls, maxlen=0)  # loops in C
        for device in busy or accelerators.used_by_torch():
            device.synchronise()
        seconds = time.perf_counter() - start
        if unfinished:
            raise RuntimeError("the timed function raised StopIteration")
        return seconds / number

    def run(number: int, repeat: int) -> list[float]:
        results: list[float] = []
        for index in range(repeat):
            results.append(once(number))
            if plan.cooldown_interval_ms and index % plan.repeats_to_cooldown == 0:
                time.sleep(plan.cooldown_interval_ms / 1000)
        return results

    return run


def _flusher(size: int, devices: list[accelerators.Accelerator]) -> Callable[[], None]:
    source, target = bytearray(b"\1") * size, bytearray(size)  # untouched pages would all be one page
    pairs = [(each, each.empty([size], "uint8"), each.empty([size], "uint8")) for each in devices if size]

    def flush() -> None:
        target[:] = source
        for device, one, other in pairs:
            device.copy(one, other)

    return flush
