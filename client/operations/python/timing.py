"""Asking the worker to time a function."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, TypedDict

from ....common.wire.features import GPU_TIMING
from ....common.wire.schema import from_plain, to_plain
from ....common.wire.timing import Timing, TimingPlan
from ....common.wire.values import WithAdded
from ...transport.calls import Calls
from ...transport.handle_codec import Handle

Evaluator = Callable[..., Timing]


class TimingOptions(TypedDict, total=False):
    """docs/reference/device-work.md describes each."""

    number: int
    repeat: int
    min_repeat_ms: float
    warmup: int
    cooldown_interval_ms: float
    repeats_to_cooldown: int
    cache_flush_bytes: int
    f_preproc: str
    clock: Literal["host", "gpu"]


def evaluator(
    calls: Calls, module: Handle | None, function: str | Handle, device: str | None, options: TimingOptions
) -> Evaluator:
    plan = plan_of(device, options)
    if plan.clock != "host":
        calls.require(GPU_TIMING, f'clock="{plan.clock}"')

    def evaluate(*args: Any, **kwargs: Any) -> Timing:
        timing = from_plain(
            Timing, calls.invoke("fleetrpc.time", WithAdded((module, function, to_plain(plan)), args), kwargs)
        )
        warn_about(timing, f"the timing on {calls.worker}")
        return timing

    return evaluate


def plan_of(device: str | None, options: TimingOptions) -> TimingPlan:
    given: Any = options  # numpy's scalars pass too
    plan = TimingPlan(device, **{name: each.item() if hasattr(each, "item") else each for name, each in given.items()})
    plan.check()
    return plan


def warn_about(timing: Timing, what: str) -> None:
    for warning in timing.warnings:
        warnings.warn(f"{what}: {warning}", RuntimeWarning, stacklevel=3)
