"""Functions that warm up each fresh session process."""

from collections.abc import Callable
from typing import TypeVar

from ..common.errors import ConfigError

F = TypeVar("F", bound=Callable[[], object])

hooks: list[Callable[[], object]] = []
_is_loading = True


def before_session(function: F) -> F:
    """Have a function run in each fresh session process, before the device is offered. Use it as a decorator.

    A preload runs once, and sessions are forked from it. What does not survive a fork, such as a thread or a CUDA
    context, belongs here. These functions run in the order of their definition, and only once the last lease is
    cleaned up. If one raises, or all take longer than --hook-timeout, the worker is quarantined and tries again.

    Args:
        function: It takes no arguments, and may be `async def`.

    Raises:
        ConfigError: This is not a preload, so the function would never run.
        TypeError: `function` cannot be called.
    """
    if not callable(function):
        raise TypeError(f"@before_session takes a function, not {type(function).__name__}")
    if not _is_loading:
        raise ConfigError("@before_session works only in a worker's --preload; this session has already started")
    hooks.append(function)
    return function


def finish_loading() -> None:
    global _is_loading
    _is_loading = False
