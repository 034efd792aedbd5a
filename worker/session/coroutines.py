"""Runs `async def` functions on one event loop, which lasts as long as the session."""

import contextlib
import functools
from types import CoroutineType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio


@functools.cache
def _loop() -> "asyncio.AbstractEventLoop":
    import asyncio  # most sessions never pay for it

    return asyncio.new_event_loop()


def finish(result: Any) -> Any:
    """The value of a call, whether or not its function was `async def`."""
    if type(result) is not CoroutineType:
        return result
    coroutine: Any = result  # pyright: ignore[reportUnknownVariableType]
    task = _loop().create_task(coroutine)
    try:
        return _loop().run_until_complete(task)
    finally:
        if task.cancel():  # interrupted, so let it clean up
            with contextlib.suppress(BaseException):
                _loop().run_until_complete(task)


def run_pending() -> None:
    """Let the tasks end that asyncio has started for generators which were dropped."""
    import asyncio

    earlier = asyncio.all_tasks(_loop())
    finish(asyncio.sleep(0))
    if closing := asyncio.all_tasks(_loop()) - earlier:
        finish(asyncio.wait(closing))
