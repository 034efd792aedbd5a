"""Tasks that belong to something and end with it."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from .errors import FleetError

T = TypeVar("T")
log = logging.getLogger("fleetrpc")


class Tasks:
    """Unlike a task group, one task's failure is logged and harms no other."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            log.error("internal error", exc_info=task.exception())

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await self.wait()

    async def wait(self) -> None:
        if self._running:
            await asyncio.wait(self._running)


async def repeat(work: Callable[[], Awaitable[object]], pause: Callable[[], float]) -> NoReturn:
    """Do `work` for ever, with a pause after each time. A failure is logged, but not again while it stays the same."""
    last_failure = None
    while True:
        try:
            await work()
            last_failure = None
        except Exception as error:
            if repr(error) != last_failure:
                is_expected = isinstance(error, FleetError | OSError)
                log.error("%s; this will be tried again", error, exc_info=not is_expected)
            last_failure = repr(error)
        await asyncio.sleep(pause())


def settle(future: asyncio.Future[T], result: T) -> None:
    """Give a future its result, unless it has one: the first cause is the one that counts."""
    if not future.done():
        future.set_result(result)


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Run work on a thread that does not keep the process from ending, since the work may never return."""
    return await asyncio.wrap_future(on_daemon_thread(work))


def on_daemon_thread(work: Callable[[], T]) -> Future[T]:
    result = Future[T]()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
