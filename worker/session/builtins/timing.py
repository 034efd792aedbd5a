"""Timing functions, and comparing them, as packed functions."""

from typing import Any

from ....common.wire.schema import from_options, to_plain
from ....common.wire.timing import TimingPlan
from ...registry import Function, get_global_func, register_global_func
from ..timing.measuring import measure
from ..timing.timed_function import TimedFunction
from .modules import get_function


@register_global_func("fleetrpc.time")
def time_function(module: Any, target: str | Function, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return time_in_turns([_find(module, target)], options, *args, **kwargs)[0]


@register_global_func("fleetrpc.time_in_turns")
def time_in_turns(targets: list[str | Function], options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    plan = from_options(TimingPlan, options)
    plan.check()
    return to_plain(measure([TimedFunction(_find(None, each), args, kwargs) for each in targets], plan))


def _find(module: Any, target: str | Function) -> Function:
    if not isinstance(target, str):
        return target
    return get_global_func(target) if module is None else get_function(module, target)
