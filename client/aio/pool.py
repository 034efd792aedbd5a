"""Fanning work over every matching device, for asyncio."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..leasing.request import LeaseRequest
from ..pool.blocking import TOP_UP_SECONDS
from ..pool.dispatcher import Feed, Item, PoolDispatcher
from ..pool.executor import PoolExecutor, Work
from ..pool.kept_sessions import SessionUse
from ..pool.settings import PoolSettings
from ..pool.turn import Turn
from ..transport import background
from ..transport.tracker_link import TrackerLink
from .bridge import Closing, awaitable
from .session import Session

P = ParamSpec("P")
T = TypeVar("T")


class Pool(Closing):
    """Runs items on every matching device. `Tracker.pool` makes one. Use it in `async with`, or await `close`.

    An item is an `async def` function. It runs as a task, with a session as its first argument.
    """

    def __init__(
        self,
        acquire: Callable[[LeaseRequest], Future[Session]],
        link: TrackerLink,
        settings: PoolSettings,
    ) -> None:
        self._initializer = settings.initializer
        self._loop = asyncio.get_running_loop()
        defer = functools.partial(background.call_soon, self._loop)
        self._dispatcher = PoolDispatcher(acquire, link, self._start, defer, settings)
        self._running: set[asyncio.Task[Any]] = set()

    async def __aexit__(self, *error: object) -> None:
        await self.close(cancel=error[0] is not None)

    def submit(
        self, function: Callable[Concatenate[Session, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Add an item, which is `function(session, *args, **kwargs)`, and give a future for its result.

        Cancelling the future cancels the item, also once it runs. Raises SessionClosedError if the pool is closed.
        """

        def work(session: Session) -> Awaitable[T]:
            task = asyncio.ensure_future(function(session, *args, **kwargs))
            result.add_done_callback(lambda _: task.cancel())
            return task

        result: asyncio.Future[T] = asyncio.wrap_future(self._dispatcher.submit(work))
        return result

    def map(
        self, function: Callable[..., Awaitable[T]], *iterables: Iterable[Any], return_exceptions: bool = False
    ) -> AsyncIterator[T]:
        """Run `function(session, *row)` for each row of the iterables, and give the results in order, for `async for`.

        An item's exception is raised in its turn. With `return_exceptions`, it is given as that item's result.
        """
        return _Results(self._dispatcher, self._dispatcher.feed(function, iterables), return_exceptions)

    def executor(self) -> Executor:
        """Give a `concurrent.futures.Executor`, for `run_in_executor`, whose functions run on the devices.

        They are sent as by `Session.remote`, and get no session. Their results are copied to this host. Wait for them
        by closing the pool, since the executor's `shutdown` would block the loop that they need.
        """

        def add_item(work: Work) -> Future[Any]:
            return self._dispatcher.submit(lambda session: awaitable(SessionUse.of(session).calls, work)(session))

        return PoolExecutor(add_item)

    async def close(self, *, cancel: bool = False) -> None:
        """Wait for every item. With `cancel`, drop those that wait, and cancel those that run."""
        try:
            sessions = self._dispatcher.close(abort=cancel)
            for task in self._running if cancel else ():
                task.cancel()
            for session in sessions:
                await session.close()
            await asyncio.shield(asyncio.wrap_future(self._dispatcher.idle))
            for session in self._dispatcher.kept.close() if self._dispatcher.kept else ():
                await session.close()
        except asyncio.CancelledError:
            if not cancel:
                await self.close(cancel=True)
            raise

    def _start(self, item: Item[Session], session: Session, turn: Turn) -> None:
        async def work() -> Any:
            if turn.needs_set_up and self._initializer:
                with turn.setting_up():
                    await self._initializer(session)
            task = asyncio.current_task()
            assert task
            turn.begin(lambda: background.call_soon(self._loop, task.cancel))
            return await item.work(session)

        async def run() -> Any:
            async with contextlib.nullcontext() if self._dispatcher.kept else session:
                result = error = None
                try:
                    result = await asyncio.create_task(work())
                except BaseException as raised:
                    error = raised
                if stopping := turn.stop_clock():
                    await asyncio.wrap_future(stopping)
                if error := turn.outcome(error):
                    raise error
                return result

        def finish(task: asyncio.Future[Any]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            self._dispatcher.finish(item, None if error else task.result(), error)

        def begin() -> None:
            self._running.add(task := asyncio.create_task(run()))
            task.add_done_callback(self._running.discard)
            task.add_done_callback(finish)

        background.call_soon(self._loop, begin)


class _Results(AsyncIterator[Any]):
    def __init__(self, dispatcher: PoolDispatcher[Session], feed: Feed, return_exceptions: bool) -> None:
        self._dispatcher = dispatcher
        self._feed = feed
        self._return_exceptions = return_exceptions

    async def __anext__(self) -> Any:
        if not self._dispatcher.top_up(self._feed):
            raise StopAsyncIteration
        first = asyncio.wrap_future(self._feed.window[0])
        first.add_done_callback(lambda done: done.cancelled() or done.exception())  # `take` reports it
        while not (await asyncio.wait([first], timeout=TOP_UP_SECONDS))[0]:
            self._dispatcher.top_up(self._feed)
        return self._feed.take(self._return_exceptions)
