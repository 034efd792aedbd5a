"""Carries out what `PoolRules` decides, for the blocking pool and the asyncio one alike.

Events come from the user's threads and from the background loop. The lock is held only while the rules decide. A
future's callbacks are the user's code, so futures are completed neither under it nor on that loop.
"""

import dataclasses
import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ...common.errors import SessionClosedError
from ..leasing.request import LeaseRequest
from ..session import SessionFacts
from ..transport.tracker_link import TrackerLink
from . import rules
from .kept_sessions import KeptSessions, SessionUse
from .rules import Instruction, PoolRules
from .settings import PoolSettings
from .turn import Turn

S = TypeVar("S", bound=SessionFacts)

_LEAST_LOOKAHEAD = 16
_MOST_HELD_BACK = 1024  # results that wait for a slower, earlier one


@dataclass(eq=False)
class Item(Generic[S]):
    work: Callable[[S], Any]
    future: Future[Any] = field(default_factory=Future[Any])
    request: Future[S] | None = None  # from asking until the item has finished; its result is the session
    result: Any = None
    has_begun: bool | None = None

    def begin(self) -> bool:
        """Marks the future as running, unless it was cancelled. A future allows that only once."""
        if self.has_begun is None:
            self.has_begun = self.future.set_running_or_notify_cancel()
        return self.has_begun

    def complete(self, error: BaseException | None) -> None:
        if isinstance(error, CancelledError):
            self.future.cancel()
        if not self.begin():
            return
        if error:
            self.future.set_exception(error)
        else:
            self.future.set_result(self.result)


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


class PoolDispatcher(Generic[S]):
    """Carries out a pool's rules: it asks for devices, and starts an item on each session that it gets.

    `start` runs an item, closes its session unless sessions are `kept`, and then calls `finish`. `defer` calls a
    function where user code may run. Neither may block.
    """

    def __init__(
        self,
        acquire: Callable[[LeaseRequest], Future[S]],
        link: TrackerLink,
        start: Callable[[Item[S], S, Turn], None],
        defer: Callable[[Callable[[], None]], object],
        settings: PoolSettings,
    ) -> None:
        lease_request = settings.request
        self.kept = KeptSessions(acquire, link, settings) if settings.reuse else None
        self.idle = Future[None]()  # done once the pool is closed and every item is complete
        self._rules = PoolRules[Item[S]](
            settings.retries, settings.max_workers, waits_for_own_items=bool(lease_request.wait_timeout)
        )
        self._settings = settings
        self._acquire = self.kept.take if self.kept else acquire
        self._start = start
        self._defer = defer
        self._lease_request = lease_request
        self._unread_feeds: set[Feed] = set()
        self._incomplete: set[Item[S]] = set()
        self._lock = threading.RLock()

    def submit(self, work: Callable[[S], Any]) -> Future[Any]:
        item = Item(work)
        item.future.add_done_callback(lambda _: self._future_done(item))
        with self._lock:
            instructions = self._rules.submitted(item)
            self._incomplete.add(item)
        self._carry_out(instructions)
        return item.future

    def feed(self, function: Callable[..., Any], iterables: Iterable[Iterable[Any]]) -> Feed:
        def bind(row: tuple[Any, ...]) -> Callable[[S], Any]:
            return lambda session: function(session, *row)

        feed = Feed(map(bind, zip(*iterables, strict=False)))
        self._unread_feeds.add(feed)
        return feed

    def top_up(self, feed: Feed) -> bool:
        """Take just enough of a `map`'s items to keep every device busy, and say whether any result is to come."""
        backlog, running = self._rules.backlog, self._rules.running
        self._unread_feeds.discard(feed)
        if self._rules.is_closed and feed.window:
            return True
        while not feed.window or len(backlog) < max(_LEAST_LOOKAHEAD, len(running)):
            if len(feed.window) >= _MOST_HELD_BACK + 2 * len(running) or not (work := next(feed.works, None)):
                break
            feed.window.append(self.submit(work))
        return bool(feed.window)

    def finish(self, item: Item[S], result: Any, error: BaseException | None) -> None:
        if self.kept and item.request:
            self.kept.give_back(item.request.result())
        with self._lock:
            item.request = None
            item.result = result
            instructions = self._rules.finished(item, error)
        self._carry_out(instructions)

    def close(self, *, abort: bool) -> list[S]:
        """Take no more items. With `abort`, cancel the waiting ones, and return the running ones' sessions to close."""
        while self._unread_feeds and not abort:
            feed = self._unread_feeds.pop()
            feed.window.extend(map(self.submit, feed.works))
        with self._lock:
            instructions = self._rules.closed(abort=abort)
            sessions = [item.request.result() for item in self._rules.running if abort and item.request]
        self._carry_out(instructions)
        self._check_idle()
        return sessions

    def _carry_out(self, instructions: list[Instruction[Item[S]]]) -> None:
        completions: list[rules.Complete[Item[S]]] = []
        for instruction in instructions:  # which grows if a request fails at once
            match instruction:
                case rules.Ask(item, avoid):
                    instructions += self._ask(item, avoid)
                case rules.Withdraw(item):
                    if request := item.request:
                        request.cancel()
                case rules.Run(item):
                    assert item.request
                    session = item.request.result()
                    use = self.kept.uses[session] if self.kept else SessionUse.of(session)
                    self._start(item, session, Turn(use, self._settings))
                case rules.Complete():
                    completions.append(instruction)
        if completions:
            self._defer(functools.partial(self._complete, completions))

    def _ask(self, item: Item[S], lost_on: list[str]) -> list[Instruction[Item[S]]]:
        avoid = self._lease_request.avoid | dict.fromkeys(lost_on, math.inf) if lost_on else self._lease_request.avoid
        try:
            request = item.request = self._acquire(dataclasses.replace(self._lease_request, avoid=avoid))
        except SessionClosedError as error:
            with self._lock:
                return self._rules.refused(item, error)
        if self._rules.is_aborted or item.future.cancelled():  # another thread's `Withdraw` came too early
            request.cancel()
        request.add_done_callback(functools.partial(self._answered, item))
        return []

    def _answered(self, item: Item[S], request: Future[S]) -> None:
        error = CancelledError() if request.cancelled() else request.exception()
        with self._lock:
            if error:
                instructions = self._rules.refused(item, error)
            else:
                is_wanted = not self._rules.is_aborted and item.begin()
                instructions = self._rules.granted(item, is_wanted=is_wanted)
            if item not in self._rules.running:
                item.request = None  # a session that nobody takes is given back when it is dropped
        self._carry_out(instructions)

    def _future_done(self, item: Item[S]) -> None:
        """Note that an item's future is done or cancelled.

        This runs before the user's own callbacks, so one of those may close the pool.
        """
        with self._lock:
            instructions = self._rules.cancelled(item)
            if not instructions:
                self._incomplete.discard(item)
        self._carry_out(instructions)
        self._check_idle()

    def _complete(self, completions: list[rules.Complete[Item[S]]]) -> None:
        """Complete these items' futures. It takes a list, since an aborted pool can end thousands at once."""
        for each in completions:
            each.item.complete(each.error)
        with self._lock:
            self._incomplete.difference_update(each.item for each in completions)
        self._check_idle()

    def _check_idle(self) -> None:
        with self._lock:
            if self._rules.is_closed and not (self._incomplete or self.idle.done()):
                self.idle.set_result(None)
