"""Comparing the speeds of functions that took turns on one device.

Each round gives one ratio of a function's time to the first function's. The ratio reported is the median of these.
Its interval is that of the sign test, which assumes nothing of the noise's shape: the order within each round is
random, so if two functions are the same, each is the slower with a chance of one half.
"""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ....common.errors import ConfigError
from ....common.wire.features import GPU_TIMING
from ....common.wire.schema import from_plain, to_plain
from ....common.wire.timing import Timing
from ....common.wire.values import WithAdded
from ...transport.calls import Calls
from ...transport.handle_codec import Handle
from .timing import TimingOptions, plan_of, warn_about

_DEFAULT_ROUNDS = 30
_LEAST_ROUNDS = 6  # with fewer, even the whole range is no 95% interval
_CHANCE_ON_EACH_SIDE = 40  # one in so many


@dataclass
class Comparison:
    """How one function's time compares with that of the first.

    Attributes:
        ratio: Its time divided by the first function's. Below 1, it is the faster.
        low, high: A 95% confidence interval for `ratio`. If 1 lies in it, no difference was shown.
        timing: Its own times, one for each round.
    """

    ratio: float
    low: float
    high: float
    timing: Timing

    def __str__(self) -> str:
        return f"{self.ratio:.3f}x the time ({self.low:.3f} to {self.high:.3f}); {self.timing}"


Comparer = Callable[..., dict[str, Comparison]]


def comparer(
    calls: Calls, functions: Mapping[str, str | Handle], device: str | None, options: TimingOptions
) -> Comparer:
    plan = plan_of(device, {"repeat": _DEFAULT_ROUNDS, **options})
    given: Any = functions
    if not isinstance(given, Mapping) or len(functions) < 2:
        raise ConfigError('compare takes two or more functions by name, such as {"old": f, "new": g}')
    if plan.repeat < _LEAST_ROUNDS:
        raise ConfigError(f"compare needs a repeat of at least {_LEAST_ROUNDS} for its interval, not {plan.repeat}")
    calls.require(GPU_TIMING, "compare")
    names = list(functions)
    targets = list(functions.values())

    def compare(*args: Any, **kwargs: Any) -> dict[str, Comparison]:
        results = calls.invoke("fleetrpc.time_in_turns", WithAdded((targets, to_plain(plan)), args), kwargs)
        timings = {name: from_plain(Timing, each) for name, each in zip(names, results, strict=True)}
        for name, timing in timings.items():
            if timing.below_resolution:
                raise ConfigError(f"{name!r} is too quick for the clock; raise number or min_repeat_ms")
            warn_about(timing, f"the timing of {name!r} on {calls.worker}")
        return {name: compared(timing, timings[names[0]]) for name, timing in timings.items()}

    return compare


def compared(timing: Timing, first: Timing) -> Comparison:
    ratios = sorted(own / other for own, other in zip(timing.results, first.results, strict=True))
    outside = _outside_interval(len(ratios))
    return Comparison(statistics.median(ratios), ratios[outside], ratios[-1 - outside], timing)


def _outside_interval(rounds: int) -> int:
    """The greatest count for which so many heads or fewer, in `rounds` tosses of a coin, are as rare as 2.5%."""
    heads = 0
    ways = ways_so_far = 1
    while ways_so_far * _CHANCE_ON_EACH_SIDE <= 1 << rounds:
        heads += 1
        ways = ways * (rounds - heads + 1) // heads
        ways_so_far += ways
    return heads - 1
