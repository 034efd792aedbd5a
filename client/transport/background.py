"""The event loop that keeps tracker and lease connections alive, on a thread that exists while it has work."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")


class _Thread(threading.Thread):
    lock: ClassVar = threading.Lock()
    current: ClassVar["_Thread | None"] = None
    retired: ClassVar["_Thread | None"] = None

    def __init__(self) -> None:
        super().__init__(name="fleetrpc", daemon=True)
        self.loop = asyncio.SelectorEventLoop()
        self.jobs = 0
        self._tasks: dict[Future[Any], asyncio.Task[Any]] = {}
        self.start()

    def run(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()

    def begin(self, work: Coroutine[Any, Any, T], future: Future[T]) -> None:
        self._tasks[future] = self.loop.create_task(work)
        self._tasks[future].add_done_callback(lambda _: self._finish(future))
        future.add_done_callback(self._pass_on_cancellation)

    def _pass_on_cancellation(self, future: Future[Any]) -> None:
        if task := self._tasks.get(future):
            call_soon(self.loop, task.cancel)

    def _finish(self, future: Future[Any]) -> None:
        task = self._tasks.pop(future)
        self._count_down()
        with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
            if task.cancelled():
                future.cancel()
            elif error := task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())

    def _count_down(self) -> None:
        with _Thread.lock:
            self.jobs -= 1
            if not self.jobs:
                _Thread.current = None
                _Thread.retired = self
                self.loop.stop()


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run `work` on the loop. Cancelling the future cancels it."""
    with _Thread.lock:
        thread = _Thread.current = _Thread.current or _Thread()
        thread.jobs += 1
    future = Future[T]()
    if thread is threading.current_thread():
        thread.begin(work, future)
    else:
        thread.loop.call_soon_threadsafe(thread.begin, work, future)
    return future


def wait(future: Future[T]) -> T:
    """The result. Ctrl-C cancels the work."""
    try:
        return await_end(future)
    finally:
        future.cancel()


def await_end(future: Future[T]) -> T:
    """The result of work that goes on despite Ctrl-C. The last piece of work leaves no thread behind."""
    try:
        return future.result()
    finally:
        if _Thread.retired and _Thread.retired is not threading.current_thread():
            _Thread.retired.join()


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    """Safe in any thread, finalizer or signal handler, also once the loop has ended."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


def _forget_parents_thread() -> None:
    _Thread.lock = threading.Lock()
    _Thread.current = None
    _Thread.retired = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_thread)
