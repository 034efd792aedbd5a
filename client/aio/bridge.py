"""Makes the blocking client's methods awaitable, so that each operation is written once."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from ...common.backports import Self
from ...common.tasks import on_daemon_thread
from ..transport.calls import Calls, Operation, current_operation

P = ParamSpec("P")
T = TypeVar("T")

_threads = weakref.WeakKeyDictionary[Calls, ThreadPoolExecutor]()


async def on_session_thread(calls: Calls, work: Callable[[], T]) -> T:
    """Do `work` in its turn, on the session's own thread. Cancelling this interrupts its remote call."""
    if calls.has_ended or calls.lease.is_inherited:  # it fails at once, and needs no thread
        return work()
    if calls not in _threads:
        _threads[calls] = ThreadPoolExecutor(1, "fleetrpc-session")
    return await _as_operation(calls, work, _threads[calls].submit)


async def beside_calls(calls: Calls, work: Callable[[], T]) -> T:
    """Begin `work` in its turn, but on a thread of its own, so that what comes after it need not wait for its end."""
    await on_session_thread(calls, lambda: None)
    return await _as_operation(calls, work, on_daemon_thread)


async def _as_operation(calls: Calls, work: Callable[[], T], start: Callable[[Callable[[], T]], Future[T]]) -> T:
    operation = Operation()

    def run() -> T:
        current_operation.set(operation)
        return work()

    try:
        return await asyncio.wrap_future(start(run))
    except asyncio.CancelledError:
        calls.interrupt(operation, InterruptedError("the call was cancelled"))
        raise


async def stop_session_thread(calls: Calls) -> None:
    if thread := _threads.pop(calls, None):
        await asyncio.wrap_future(thread.submit(lambda: None))  # a cancelled operation may still be reading a file
        thread.shutdown()


def awaitable(calls: Calls, function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return await on_session_thread(calls, lambda: function(*args, **kwargs))

    return run


def threaded(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Make a blocking method of a session or a handle awaitable, by running it on the session's thread."""

    @functools.wraps(method)
    async def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await on_session_thread(self._calls, lambda: method(self, *args, **kwargs))

    return run


def pooled(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Make a blocking method awaitable, by running it in asyncio's thread pool. It must be short and need no order."""

    @functools.wraps(method)
    async def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self, *args, **kwargs)

    return run


class Closing(Protocol):
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


C = TypeVar("C", bound=Closing)


class Opening(Coroutine[Any, Any, C], Generic[C]):
    """A coroutine that can also stand in `async with`."""

    def __init__(self, begin: Callable[[], Awaitable[C]]) -> None:
        async def run() -> C:
            return await begin()

        self._work = run()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, C]:
        return self._work.__await__()

    async def __aenter__(self) -> C:
        self._opened = await self._work
        return self._opened

    async def __aexit__(self, *error: object) -> None:
        await self._opened.__aexit__(*error)
