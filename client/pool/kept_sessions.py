"""The sessions that a pool with `reuse` keeps between items. It stands between the pool and the tracker.

A session is given back when it has been idle for a while, or when the tracker says that someone else waits for it and
it has been kept long enough to be worth its set-up.
"""

import asyncio
import dataclasses
import math
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from ...common.errors import FleetError
from ...common.wire.control import AskWanted
from ..leasing.request import LeaseRequest
from ..session import SessionFacts
from ..transport import background
from ..transport.calls import Calls
from ..transport.data_connection import DataConnection
from ..transport.tracker_link import TrackerLink
from .settings import PoolSettings

S = TypeVar("S", bound=SessionFacts)

_CHECK_SECONDS = 0.5
_IDLE_SECONDS = 3.0
_LEAST_KEPT_SECONDS = 3.0
_LEAST_KEPT_SET_UPS = 8  # so that with its last item, a session goes within ten times its set-up


@dataclasses.dataclass
class SessionUse:
    """What a pool knows of one session."""

    calls: Calls
    began: float = dataclasses.field(default_factory=time.monotonic)
    items: int = 0
    set_up_on: DataConnection | None = None  # which changes with the process
    set_up_seconds: float = 0

    @classmethod
    def of(cls, session: SessionFacts) -> "SessionUse":
        return cls(vars(session)["_calls"])

    def is_worth_its_set_up(self, now: float) -> bool:
        return now - self.began >= max(_LEAST_KEPT_SECONDS, _LEAST_KEPT_SET_UPS * self.set_up_seconds)


class KeptSessions(Generic[S]):
    """The sessions that a pool keeps between its items.

    Any thread may use it. Futures are settled outside the lock, since their callbacks call back into this class.
    """

    def __init__(self, acquire: Callable[[LeaseRequest], Future[S]], link: TrackerLink, settings: PoolSettings) -> None:
        self.uses = weakref.WeakKeyDictionary[S, SessionUse]()  # one that is dropped gives its device back
        self._acquire = acquire
        self._link = link
        self._most = settings.max_workers or math.inf
        self._priority = settings.request.priority
        self._name = secrets.token_hex(4)
        self._idle: dict[S, float] = {}  # each with the time at which it became idle
        self._waiting = deque[tuple[Future[S], LeaseRequest]]()
        self._requests: set[Future[S]] = set()
        self._wanted: list[str] = []  # the leases of which one is to be given back
        self._checking: Future[None] | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    def take(self, request: LeaseRequest) -> Future[S]:
        wanted = Future[S]()
        with self._lock:
            self._waiting.append((wanted, request))
            self._checking = self._checking or background.submit(self._keep_checking())
        self._settle()
        return wanted

    def give_back(self, session: S) -> None:
        with self._lock:
            self._idle[session] = time.monotonic()
        self._settle()

    def close(self) -> list[S]:
        """Gives the idle sessions, for closing."""
        with self._lock:
            self._is_closed = True
            sessions = list(self._idle)
            self._idle.clear()
        self._withdraw_requests()
        if self._checking:
            self._checking.cancel()
        return sessions

    def _settle(self) -> None:
        """Give idle sessions to those that wait, and ask the tracker for more if some still do."""
        while True:
            with self._lock:
                session = self._usable_session()
                wanted = session and self._first_waiting()
                if not (session and wanted):
                    break
                del self._idle[session]
            wanted.set_result(session)
        while request := self._ask_for_one_more():
            request.add_done_callback(self._answered)

    def _usable_session(self) -> S | None:
        for session in list(self._idle):
            if session.lease_id in self._wanted:  # whichever comes free first, and no other until it is asked again
                self._wanted = []
            elif not (self.uses[session].calls.has_ended or self._is_closed):
                return session
            self._drop(session)
        return None

    def _first_waiting(self) -> Future[S] | None:
        while self._waiting:
            if (wanted := self._waiting.popleft()[0]).set_running_or_notify_cancel():
                return wanted
        return None

    def _ask_for_one_more(self) -> Future[S] | None:
        with self._lock:
            if self._is_closed or len(self._requests) >= min(len(self._waiting), self._most - len(self.uses)):
                return None
            try:
                request = self._acquire(dataclasses.replace(self._waiting[0][1], id_prefix=self._name))
            except FleetError as error:
                request = Future[S]()
                request.set_exception(error)
            self._requests.add(request)
            return request

    def _answered(self, request: Future[S]) -> None:
        error = None if request.cancelled() else request.exception()
        with self._lock:
            self._requests.discard(request)
            refused = error and self._first_waiting()
            if not (error or request.cancelled()):
                self.uses[request.result()] = SessionUse.of(request.result())
                self._idle[request.result()] = time.monotonic()
        if refused:
            refused.set_exception(error)
        self._settle()

    def _drop(self, session: S) -> None:
        del self._idle[session]
        self.uses.pop(session).calls.release()

    def _withdraw_requests(self) -> None:
        """Cancel the pool's requests for devices. Those still needed are made again, at the back of the queue."""
        for request in list(self._requests):
            request.cancel()

    async def _keep_checking(self) -> None:
        """Regularly give back idle sessions, and withdraw requests that are not needed or that must give way.

        It ends when there is nothing to keep, so a pool that is never closed leaves no thread.
        """
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            now = time.monotonic()
            with self._lock:
                self._waiting = deque(each for each in self._waiting if not each[0].cancelled())
                for session in [each for each, since in self._idle.items() if now > since + _IDLE_SECONDS]:
                    self._drop(session)
                if not (self.uses or self._waiting or self._requests):
                    self._checking = None
                    return
            if await self._learn_which_are_wanted(now) or not self._waiting:
                self._withdraw_requests()
            self._settle()

    async def _learn_which_are_wanted(self, now: float) -> bool:
        """Returns True if some are, and none was before."""
        with self._lock:
            leases = [each.lease_id for each, use in self.uses.items() if use.is_worth_its_set_up(now)]
        wanted = await self._link.wanted(AskWanted(self._name, leases, self._priority)) if leases else []
        with self._lock:
            is_news = bool(wanted and not self._wanted)
            self._wanted = wanted
        return is_news
