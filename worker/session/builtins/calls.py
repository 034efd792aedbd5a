"""The registry, methods and batches of calls, as packed functions."""

import time
from typing import Any

from ....common import limits
from ....common.wire.values import approximate_size
from ... import registry
from ...registry import Function, register_global_func
from .. import context
from ..coroutines import finish
from ..forks import exit_if_forked

_BATCH_SECONDS = 0.05
_BATCH_BYTES = 8 * limits.MIB

for _function in registry.get_global_func, registry.list_global_func_names, registry.remove_global_func:
    register_global_func(f"fleetrpc.{_function.__name__}", _function)


@register_global_func("fleetrpc.echo")
def echo(value: Any = None) -> Any:
    return value


@register_global_func("fleetrpc.call_method")
def call_method(target: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(target, name)(*args, **kwargs)


@register_global_func("fleetrpc.map")
def map_batch(function: Function, *columns: list[Any]) -> tuple[list[Any], dict[str, Any] | None]:
    """Results for the first rows of a batch, and the error that stopped it, if one did.

    It stops early so that results of slow calls are not held back, nor large ones piled up.
    """
    results: list[Any] = []
    deadline, size = time.monotonic() + _BATCH_SECONDS, 0
    try:
        for row in zip(*columns, strict=True):
            results.append(finish(function(*row)))
            exit_if_forked()
            size += approximate_size(results[-1])
            if size > _BATCH_BYTES or time.monotonic() > deadline:
                break
    except (Exception, SystemExit) as error:
        exit_if_forked(error)
        return results, context.handles.describe_error(error)
    return results, None
