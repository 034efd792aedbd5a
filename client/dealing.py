"""The core of a pool: it asks for a lease for each item, a few at a time, and retries what loses its worker."""

import dataclasses
import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ..common.errors import ConfigError, SessionClosedError, WaitTimeoutError, WorkerLostError
from .wishes import Wish

S = TypeVar("S")

_LEAST_ASKING, _MOST_ASKING = 3, 32  # requests in the tracker's queue; more as more devices are in use
_LEAST_LOOKAHEAD = 16
_MOST_HELD_BACK = 1024  # results that wait for a slower, earlier one


@dataclass(eq=False)
class Item(Generic[S]):
    work: Callable[[S], Any]
    future: Future[Any] = field(default_factory=Future[Any])
    lost_on: list[str] = field(default_factory=list[str])
    finished_before: int = 0  # items, when its request was made


@dataclass(eq=False)
class Feed:
    """The items of one `map`: those yet to be taken, and those whose results are yet to be read."""

    works: Iterator[Callable[[Any], Any]]
    window: deque[Future[Any]] = field(default_factory=deque[Future[Any]])

    def take(self, return_exceptions: bool) -> Any:
        future = self.window.popleft()
        if (error := future.exception()) and return_exceptions:
            return error
        if isinstance(error, StopIteration | StopAsyncIteration):  # it would pass for the end of the results
            raise RuntimeError(f"an item raised {type(error).__name__}") from error
        return future.result()


class Dealer(Generic[S]):
    """`start` must not block. It runs the item, closes the session, and then calls `finish`."""

    def __init__(
        self,
        acquire: Callable[[Wish], Future[S]],
        start: Callable[[Item[S], S], None],
        wish: Wish,
        retries: int,
        most: int | None,
    ) -> None:
        if retries < 0 or (most is not None and most < 1):
            raise ConfigError("retries must be at least 0, and max_workers at least 1")
        self.idle = Future[None]()  # done once the dealer is closed and every item is finished
        self._acquire, self._start, self._wish, self._retries, self._most = acquire, start, wish, retries, most
        self.unread: set[Feed] = set()
        self._backlog = deque[Item[S]]()
        self._asking: dict[Item[S], Future[S]] = {}
        self._running: dict[Item[S], S] = {}
        self._closed = self._aborted = self._dealing = False
        self._finished = 0
        self._lock = threading.RLock()

    def submit(self, work: Callable[[S], Any]) -> Future[Any]:
        item = Item(work)
        with self._lock:
            if self._closed:
                raise SessionClosedError("the pool is closed")
            self._backlog.append(item)
        item.future.add_done_callback(lambda future: future.cancelled() and self._withdraw(item))
        self._deal()
        return item.future

    def top_up(self, feed: Feed) -> bool:
        """Take just enough of a `map`'s items to keep every device busy, and say whether any result is to come."""
        self.unread.discard(feed)
        if self._closed and feed.window:
            return True
        while not feed.window or len(self._backlog) < max(_LEAST_LOOKAHEAD, len(self._running)):
            if len(feed.window) >= _MOST_HELD_BACK + 2 * len(self._running) or not (work := next(feed.works, None)):
                break
            feed.window.append(self.submit(work))
        return bool(feed.window)

    def feed(self, function: Callable[..., Any], iterables: Iterable[Iterable[Any]]) -> Feed:
        def bind(row: tuple[Any, ...]) -> Callable[[S], Any]:
            return lambda session: function(session, *row)

        self.unread.add(feed := Feed(map(bind, zip(*iterables, strict=False))))
        return feed

    def finish(self, item: Item[S], result: Any, error: BaseException | None) -> None:
        with self._lock:
            del self._running[item]
            self._finished += 1
            if isinstance(error, WorkerLostError) and len(item.lost_on) < self._retries and not self._aborted:
                item.lost_on.append(getattr(error, "worker", None) or "")
                self._backlog.appendleft(item)
            elif error:
                item.future.set_exception(error)
            else:
                item.future.set_result(result)
        self._deal()

    def close(self, *, abort: bool) -> list[S]:
        """With `abort`, waiting items are cancelled, and the sessions of running ones are given for closing."""
        while self.unread and not abort:
            feed = self.unread.pop()
            feed.window.extend(map(self.submit, feed.works))
        with self._lock:
            self._closed, self._aborted = True, self._aborted or abort
            dropped = [*self._backlog] if abort else []
            requests, sessions = ([*self._asking.values()], [*self._running.values()]) if abort else ([], [])
            if abort:
                self._backlog.clear()
        for item in dropped:
            _fail(item, CancelledError())
        for request in requests:
            request.cancel()
        self._deal()
        return sessions

    def _deal(self) -> None:
        """Requests that fail at once come back here, so only the outermost call deals."""
        with self._lock:
            if self._dealing:
                return
            self._dealing = True
        while item := self._next_to_ask():
            avoid = self._wish.avoid | dict.fromkeys(item.lost_on, math.inf) if item.lost_on else self._wish.avoid
            try:
                request = self._acquire(dataclasses.replace(self._wish, avoid=avoid))
            except SessionClosedError as error:
                request = Future[S]()
                request.set_exception(error)
            with self._lock:
                self._asking[item] = request
            if self._aborted or item.future.cancelled():
                request.cancel()
            request.add_done_callback(functools.partial(self._answered, item))

    def _next_to_ask(self) -> Item[S] | None:
        with self._lock:
            asking, running = len(self._asking), len(self._running)
            has_room = asking < min(_LEAST_ASKING + running // 4, _MOST_ASKING) and asking + running < (
                self._most or math.inf
            )
            while has_room and self._backlog:
                if (item := self._backlog.popleft()).future.cancelled():
                    item.future.set_running_or_notify_cancel()
                else:
                    item.finished_before = self._finished
                    return item
            self._dealing = False
            if self._closed and not (self._backlog or asking or running or self.idle.done()):
                self.idle.set_result(None)
            return None

    def _waited_for_its_own(self, item: Item[S]) -> bool:
        """`wait_timeout` is for a pool that can get no device, and not for time behind its other items."""
        has_held = self._running or self._finished > item.finished_before
        return bool(has_held and self._wish.wait_timeout) and not self._aborted

    def _withdraw(self, item: Item[S]) -> None:
        if request := self._asking.get(item):
            request.cancel()

    def _answered(self, item: Item[S], request: Future[S]) -> None:
        error = CancelledError() if request.cancelled() else request.exception()
        with self._lock:
            del self._asking[item]
            if isinstance(error, WaitTimeoutError) and self._waited_for_its_own(item):
                self._backlog.appendleft(item)
            elif error or self._aborted:
                _fail(item, error or CancelledError())
            if starts := not (error or self._aborted) and _begin(item.future):
                self._running[item] = request.result()
        if starts:  # a session that nobody takes is given back when it is dropped
            self._start(item, request.result())
        self._deal()


def _begin(future: Future[Any]) -> bool:
    """False if it was cancelled. An item that is retried has begun before."""
    return future.running() or future.set_running_or_notify_cancel()


def _fail(item: Item[Any], error: BaseException) -> None:
    if isinstance(error, CancelledError):
        item.future.cancel()
    if _begin(item.future):
        item.future.set_exception(error)
