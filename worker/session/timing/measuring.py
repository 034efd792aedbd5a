"""Choosing a clock that can be trusted, and having functions take turns on it."""

import math
import os
import time
from typing import Protocol

from ....common.errors import ConfigError
from ....common.ml.devices import CPU
from ....common.wire.timing import Timing, TimingPlan
from ..runtimes import accelerators
from ..runtimes.cuda_contexts import live_contexts
from .conditions import Conditions
from .devices import TimedDevices
from .gpu_clock import GpuClock
from .gpu_stopwatch import GpuStopwatch
from .host_clock import HostClock
from .timed_function import TimedFunction
from .tvm_clock import TvmClock

_MOST_CALLS = 2**30
_MOST_UNSEEN_CALLS = 1000  # a clock that has not moved by then never will
_MOST_GROWTH = 100
_MARGIN = 1.2
_SIMILAR = 4  # functions that need numbers of calls within this factor get the same number

_NO_CONTEXT = 'clock="gpu" needs a function that runs on a CUDA GPU, and this one has used none'
_UNSEEN = "this is the host's time, since CUDA's events did not see all the function's work, or it has none on the GPU"


class RepeatTimer(Protocol):
    def seconds_per_call(self, function: TimedFunction, number: int) -> float: ...


def measure(functions: list[TimedFunction], plan: TimingPlan) -> list[Timing]:
    """Time each function. They all have the same arguments, and are timed by the same clock."""
    with TimedDevices(plan, functions[0].args) as devices:
        conditions = Conditions(devices)
        if plan.clock == "gpu":
            timings = _on_gpu_clock(functions, plan, devices)
        else:
            timings = _in_tvms_loop(functions, plan, devices) or _on_host_clock(functions, plan, devices)
        conditions.add_to(timings, functions)
    return timings


def _in_tvms_loop(functions: list[TimedFunction], plan: TimingPlan, devices: TimedDevices) -> list[Timing] | None:
    """Time the functions in TVM's own loop, or return None if that cannot be used.

    It cannot be used with CUDA, and only running a function shows that it uses CUDA.
    """
    device, *others = devices.named or [(CPU, 0)]
    if others or live_contexts() or not (all(each.is_compiled for each in functions) and accelerators.tvm_has(*device)):
        return None
    clock = TvmClock(plan, device)
    for function in functions:
        function.warm_up(plan.warmup - 1)
    numbers = _numbers_of_calls(clock, functions, plan)
    if len(functions) == 1:
        timings = [_timing(clock.all_repeats(functions[0], numbers[0]), numbers[0])]
    else:
        timings = _take_turns(clock, functions, numbers, plan)
    for timing in timings:
        timing.loop = "tvm"
    return None if live_contexts() else timings


def _on_host_clock(functions: list[TimedFunction], plan: TimingPlan, devices: TimedDevices) -> list[Timing]:
    for function in functions:
        function.warm_up(plan.warmup)
    clock = HostClock(devices)
    return _take_turns(clock, functions, _numbers_of_calls(clock, functions, plan), plan)


def _on_gpu_clock(functions: list[TimedFunction], plan: TimingPlan, devices: TimedDevices) -> list[Timing]:
    for function in functions:
        function.warm_up(max(1, plan.warmup))  # a first call opens the context, and loads its kernels
    if not (timed := devices.timed_contexts()):
        raise ConfigError(_NO_CONTEXT)
    host_clock = HostClock(devices)
    numbers = _numbers_of_calls(host_clock, functions, plan)  # by the GPU's, slow launches could go on for hours
    with GpuStopwatch(timed[0], [each for each in live_contexts() if each != timed[0]]) as stopwatch:
        clock = GpuClock(devices, stopwatch)
        timings = _take_turns(clock, functions, numbers, plan)
    if not clock.has_seen_the_work():
        timings = _take_turns(host_clock, functions, numbers, plan)
        for timing in timings:
            timing.warnings.append(_UNSEEN)
        return timings
    for timing, function in zip(timings, functions, strict=True):
        timing.clock = "gpu"
        if stopwatch.blind_spot:
            timing.warnings.append(f"this is too short if the function has work {stopwatch.blind_spot}")
        if why := clock.why_not_held(function):
            timing.warnings.append(f"this includes the gaps between launches: {why}")
    return timings


def _take_turns(
    clock: RepeatTimer, functions: list[TimedFunction], numbers: list[int], plan: TimingPlan
) -> list[Timing]:
    """Time the functions in rounds. Each round has a random order, so that no function gains from its place."""
    results = [list[float]() for _ in functions]
    for round_number in range(plan.repeat):
        for index in _random_order(len(functions)):
            results[index].append(clock.seconds_per_call(functions[index], numbers[index]))
        if plan.cooldown_interval_ms and round_number % plan.repeats_to_cooldown == 0:
            time.sleep(plan.cooldown_interval_ms / 1000)
    return [_timing(each, number) for each, number in zip(results, numbers, strict=True)]


def _random_order(count: int) -> list[int]:
    """Returns the numbers below `count`, shuffled without `random`, whose state is the user's."""
    return sorted(range(count), key=lambda _: os.urandom(8))


def _timing(results: list[float], number: int) -> Timing:
    return Timing(results, number, below_resolution=not min(results), loop="python")


def _numbers_of_calls(clock: RepeatTimer, functions: list[TimedFunction], plan: TimingPlan) -> list[int]:
    """Returns how many calls of each function make one repeat.

    Functions of a similar speed get the same number, since a longer repeat is disturbed more often.
    """
    needed = [_calls_needed(clock, function, plan) for function in functions]
    return [max(other for other in needed if other <= _SIMILAR * own) for own in needed]


def _calls_needed(clock: RepeatTimer, function: TimedFunction, plan: TimingPlan) -> int:
    number = plan.number
    least = plan.min_repeat_ms / 1000
    while least and number < _MOST_CALLS:
        seconds = clock.seconds_per_call(function, number) * number
        if seconds >= least or (not seconds and number >= _MOST_UNSEEN_CALLS):
            break
        growth = min(_MARGIN * least / seconds, _MOST_GROWTH) if seconds else 10
        number = min(math.ceil(number * growth), _MOST_CALLS)
    return number
