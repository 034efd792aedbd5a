"""A function that is being timed, with its arguments."""

import collections
import itertools
import sys
from collections.abc import Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from ....common.errors import ConfigError
from ...registry import Function
from ..coroutines import finish
from ..forks import exit_if_forked
from ..runtimes import tvm_runtime


class TimedFunction:
    def __init__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.is_compiled = bool(tvm_runtime.ffi) and isinstance(function, tvm_runtime.ffi.Function) and not kwargs
        self.args = tuple(map(_converted_once, args)) if self.is_compiled else args
        self._kwargs = kwargs
        self._is_plain = self.is_compiled  # so that it can be called with nothing around it

    def warm_up(self, times: int) -> None:
        for _ in range(times):
            result = self.function(*self.args, **self._kwargs)
            self._is_plain = finish(result) is result and not self._kwargs  # only this shows a decorated `async def`
            exit_if_forked()
            if isinstance(result, GeneratorType | AsyncGeneratorType):
                raise ConfigError("a generator does no work until it is read; time a function that reads it to its end")
            wait_for_result(result)

    def loop(self, number: int) -> Callable[[], Any]:
        """A function that makes so many calls, with no bytecode between them. Give its result to `wait_for_result`."""
        call = self.function if self._is_plain else self._call_to_its_end
        unfinished = [True]  # cleared after the last call: a StopIteration would end the loop in silence
        arguments = itertools.chain(itertools.repeat(self.args, number), iter(unfinished.clear, None))
        calls = itertools.starmap(call, arguments)
        # A result that is kept makes the next call allocate other memory, so it is kept only where it is needed.
        last_result = collections.deque[Any](maxlen=1 if sys.modules.get("jax") else 0)

        def run() -> Any:
            last_result.extend(calls)
            if unfinished:
                raise RuntimeError("the timed function raised StopIteration")
            return last_result[0] if last_result else None

        return run

    def _call_to_its_end(self, *args: Any) -> Any:
        return finish(self.function(*args, **self._kwargs))


def wait_for_result(result: Any) -> None:
    """Wait until JAX has computed a result.

    JAX may return before it has handed its work to any device, and on a CPU no driver can be asked.
    """
    if result is not None and (jax := sys.modules.get("jax")):
        jax.block_until_ready(result)


def _converted_once(value: Any) -> Any:
    is_array = hasattr(value, "__array_interface__") and hasattr(value, "__dlpack__")
    return tvm_runtime.ffi.from_dlpack(value) if is_array else value
