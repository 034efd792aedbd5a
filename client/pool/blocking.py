"""Fanning work over every matching device."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import Any, Concatenate, ParamSpec, TypeVar

from ...common import limits
from ...common.backports import Self
from ...common.errors import ConfigError
from ..leasing.request import LeaseRequest
from ..session import Session
from ..transport.tracker_link import TrackerLink
from .dispatcher import Feed, Item, PoolDispatcher
from .executor import PoolExecutor
from .settings import PoolSettings
from .turn import Turn

P = ParamSpec("P")
T = TypeVar("T")

TOP_UP_SECONDS = 0.1  # so that devices which join are fed while an earlier item is still running


class Pool:
    """Runs items on every matching device. `Tracker.pool` makes one. Use it in `with`, or call `close`.

    An item is a function. It runs on this host, on a thread, with a session as its first argument.
    """

    def __init__(
        self,
        acquire: Callable[[LeaseRequest], Future[Session]],
        link: TrackerLink,
        settings: PoolSettings,
    ) -> None:
        self._initializer = _blocking(settings.initializer)
        self._own_thread = threading.local()
        self._threads = ThreadPoolExecutor(  # it makes only as many as are in use
            limits.REQUESTS, "fleetrpc-pool", setattr, (self._own_thread, "is_current", True)
        )
        self._dispatcher = PoolDispatcher(acquire, link, self._start, self._threads.submit, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(cancel=kind is not None)

    def submit(self, function: Callable[Concatenate[Session, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Add an item, which is `function(session, *args, **kwargs)`, and give a future for its result.

        Raises:
            SessionClosedError: The pool is closed.
            ConfigError: The function is `async def`.
        """
        _blocking(function)
        return self._dispatcher.submit(lambda session: function(session, *args, **kwargs))

    def map(
        self, function: Callable[..., T], *iterables: Iterable[Any], return_exceptions: bool = False
    ) -> Iterator[T]:
        """Run `function(session, *row)` for each row of the iterables, and give the results in order.

        An item's exception is raised in its turn, and the iterator can go on after it. With `return_exceptions`, it is
        given as that item's result.
        """
        return _Results(self._dispatcher, self._dispatcher.feed(_blocking(function), iterables), return_exceptions)

    def executor(self) -> Executor:
        """Give a `concurrent.futures.Executor` whose functions run on the devices, each as an item of this pool.

        They are sent as by `Session.remote`, and get no session. Their results are copied to this host.
        """
        return PoolExecutor(self._dispatcher.submit)

    def close(self, *, cancel: bool = False) -> None:
        """Wait for every item. With `cancel`, or on Ctrl-C, drop those that wait and end the others' sessions."""
        try:
            for session in self._dispatcher.close(abort=cancel):
                session.close()
            self._dispatcher.idle.result()
            for session in self._dispatcher.kept.close() if self._dispatcher.kept else ():
                session.close()
        except KeyboardInterrupt:
            if not cancel:
                self.close(cancel=True)
            raise
        self._threads.shutdown(wait=not hasattr(self._own_thread, "is_current"))  # a callback may be closing it

    def _start(self, item: Item[Session], session: Session, turn: Turn) -> None:
        self._threads.submit(self._run, item, session, turn)

    def _run(self, item: Item[Session], session: Session, turn: Turn) -> None:
        result = error = None
        try:
            if turn.needs_set_up and self._initializer:
                with turn.setting_up():
                    self._initializer(session)
            turn.begin()
            result = item.work(session)
        except BaseException as raised:
            error = raised
        if stopping := turn.stop_clock():
            stopping.result()
        error = turn.outcome(error)
        if not self._dispatcher.kept:
            session.close()
        self._dispatcher.finish(item, result, error)


def _blocking(function: T) -> T:
    if inspect.iscoroutinefunction(function):
        raise ConfigError("an `async def` item needs the pool of fleetrpc.client.aio")
    return function


class _Results(Iterator[Any]):
    def __init__(self, dispatcher: PoolDispatcher[Session], feed: Feed, return_exceptions: bool) -> None:
        self._dispatcher = dispatcher
        self._feed = feed
        self._return_exceptions = return_exceptions

    def __next__(self) -> Any:
        while self._dispatcher.top_up(self._feed):
            if wait([self._feed.window[0]], TOP_UP_SECONDS).done:
                return self._feed.take(self._return_exceptions)
        raise StopIteration
