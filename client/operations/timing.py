"""Asking the worker to time a function."""

from collections.abc import Callable
from typing import Any, TypedDict

from ...common.wire.schema import from_plain, to_plain
from ...common.wire.timing import Timing, TimingPlan
from ..transport.calls import Calls, Handle

Evaluator = Callable[..., Timing]


class TimingOptions(TypedDict, total=False):
    """docs/device-work.md describes each."""

    number: int
    repeat: int
    min_repeat_ms: float
    warmup: int
    cooldown_interval_ms: float
    repeats_to_cooldown: int
    cache_flush_bytes: int
    f_preproc: str


def evaluator(
    calls: Calls, module: Handle | None, function: str | Handle, device: str | None, options: TimingOptions
) -> Evaluator:
    given: Any = options  # numpy's scalars pass too
    plan = TimingPlan(device, **{name: each.item() if hasattr(each, "item") else each for name, each in given.items()})
    plan.check()

    def evaluate(*args: Any, **kwargs: Any) -> Timing:
        return from_plain(Timing, calls.invoke("fleetrpc.time", (module, function, to_plain(plan), *args), kwargs))

    return evaluate
