"""The client's connection to its tracker, on the background loop.

It is made again whenever it breaks, and waiting requests are then presented with their old stamps.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from ...common.backports import timeout
from ...common.errors import AuthError, FleetError, RefusedError, SessionClosedError, WaitTimeoutError
from ...common.net.addresses import Contact
from ...common.net.endpoint import Endpoint
from ...common.net.websocket import WebSocketLink
from ...common.retry import FIRST_PAUSE_SECONDS, retrying
from ...common.tasks import settle
from ...common.wire.control import (
    CLIENT_ROUTE,
    VERSION,
    AskWanted,
    Cancel,
    Decline,
    Failure,
    Grant,
    Hello,
    Queued,
    Request,
    Waiting,
    WantedLeases,
)
from ...common.wire.features import EXCLUSIONS, REPAIR, TAGS, WANTED
from ...common.wire.schema import Message
from ...common.wire.selectors import FORCE, is_exclusion
from . import background

_LONGEST_PAUSE_SECONDS = 1.0  # under the time that a restarted tracker holds its grants back
_GRACE_SECONDS = 1.0  # for the tracker's own answer to a time-out, which knows the reason


@dataclass
class _Ask:
    request: Request
    deadline: float | None
    on_wait: Callable[[Waiting], object] | None
    answer: asyncio.Future[Grant | FleetError] = field(default_factory=asyncio.Future[Grant | FleetError])

    @property
    def remaining(self) -> float | None:
        return None if self.deadline is None else max(0, self.deadline - time.monotonic())


class TrackerLink:
    finished: Future[None]

    def __init__(self, contact: Contact, user: str) -> None:
        self.endpoint = Endpoint(contact)
        self.closed = False
        self.user = user
        self.known_as: str | None = None  # the name that the tracker uses
        self._features: list[str] | None = None
        self._loop = asyncio.get_running_loop()
        self._link: WebSocketLink | None = None
        self._outage = ""
        self._refusal: AuthError | None = None
        self._asks: dict[str, _Ask] = {}
        self._wanted: dict[str, asyncio.Future[list[str]]] = {}  # by holder
        self._closing = asyncio.Event()

    @staticmethod
    async def open(contact: Contact, user: str) -> "TrackerLink":
        self = TrackerLink(contact, user)
        try:
            await self._connect_if_allowed()
        except BaseException:
            await self.endpoint.close()
            raise
        self.finished = background.submit(self._run())
        return self

    def close(self) -> None:
        """Suits any thread."""
        self.closed = True
        background.call_soon(self._loop, self._closing.set)

    def lacks(self, feature: str) -> bool:
        """True if the tracker has listed its features, and this is not among them.

        It lists none to a token that may not ask for devices.
        """
        return self._features is not None and feature not in self._features

    def require(self, feature: str, what: str) -> None:
        if self.lacks(feature):
            raise RefusedError(f"the tracker at {self.endpoint.address} is too old to {what}; upgrade it")

    def require_for(self, selectors: Collection[dict[str, str]], tags: object) -> None:
        """Refuse a request of which the tracker would misread a part."""
        if tags:
            self.require(TAGS, "keep tags")
        if any(is_exclusion(name) for selector in selectors for name in selector):
            self.require(EXCLUSIONS, "select by NAME!=VALUE")
        if any(FORCE in selector.items() for selector in selectors):
            self.require(REPAIR, "lease a worker that is out of service")

    def check_open(self) -> None:
        if self.closed:
            raise SessionClosedError("the connection to the tracker was closed")

    async def ask(self, request: Request, deadline: float | None, on_wait: Callable[[Waiting], object] | None) -> Grant:
        self.check_open()
        if self._refusal:
            raise self._refusal
        ask = self._asks[request.id] = _Ask(request, deadline, on_wait)
        self._present(ask)
        try:
            async with timeout(None if ask.remaining is None else ask.remaining + _GRACE_SECONDS):
                answer = await asyncio.shield(ask.answer)
        except BaseException as error:
            self._withdraw(ask)
            if isinstance(error, asyncio.TimeoutError):
                raise WaitTimeoutError(self._outage or "the tracker does not answer", reason="no_tracker") from None
            raise
        finally:
            del self._asks[request.id]
        if isinstance(answer, FleetError):
            raise answer
        return answer

    async def wanted(self, question: AskWanted) -> list[str]:
        """Returns the leases that are to be given back.

        Without a tracker, there are none. A tracker of 0.1.0 cannot tell, so all count.
        """
        if self.lacks(WANTED):
            return question.leases
        answer = self._wanted[question.holder] = asyncio.Future[list[str]]()
        self._send(question)
        try:
            await asyncio.wait([answer], timeout=_GRACE_SECONDS)
        finally:
            del self._wanted[question.holder]
        return answer.result() if answer.done() else []

    def decline(self, grant: Grant) -> None:
        for offer in grant.offers:
            self.give_up(offer.lease)

    def give_up(self, lease_id: str) -> None:
        self._send(Decline(lease_id))

    def _withdraw(self, ask: _Ask) -> None:
        self._send(Cancel(ask.request.id))
        if ask.answer.done() and isinstance(grant := ask.answer.result(), Grant):
            self.decline(grant)

    def _present(self, ask: _Ask) -> None:
        if not ask.answer.done():
            self._send(dataclasses.replace(ask.request, timeout=ask.remaining, watch=bool(ask.on_wait)))

    def _send(self, message: Message) -> None:
        if self._link:
            self._link.send(message)

    async def _run(self) -> None:
        listening = asyncio.create_task(self._stay_connected())
        await self._closing.wait()
        self._fail_all(SessionClosedError("the connection to the tracker was closed"))
        listening.cancel()
        await asyncio.wait([listening])
        await self._disconnect()
        await self.endpoint.close()

    async def _stay_connected(self) -> None:
        while not self._refusal:
            with contextlib.suppress(ConnectionError, FleetError):
                while self._link:
                    self._receive(await self._link.receive())
            await self._disconnect()
            await self._reconnect()

    async def _reconnect(self) -> None:
        await asyncio.sleep(FIRST_PAUSE_SECONDS)  # or a tracker that drops each connection would be dialled without end
        await retrying(self._connect, FleetError, longest_pause=_LONGEST_PAUSE_SECONDS, on_failure=self._note_failure)

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, AuthError):
            self._fail_all(error)
        else:
            self._outage = str(error)

    async def _connect_if_allowed(self) -> None:
        """Connect, but bear a refusal of a viewer's token, which cannot ask for devices but can use the API."""
        try:
            await self._connect()
        except AuthError as error:
            await self.endpoint.json("GET", "summary", params={"limit": 0})
            self._refusal = error

    async def _connect(self) -> None:
        self._link, welcome = await self.endpoint.open(CLIENT_ROUTE, lambda _: Hello(VERSION, user=self.user))
        self._link.keep_alive(welcome.heartbeat)
        self.known_as = welcome.user
        self._features = welcome.features
        self._outage = ""
        for ask in self._asks.values():
            self._present(ask)

    async def _disconnect(self) -> None:
        if link := self._link:
            self._link = None
            await link.close()

    def _receive(self, message: Message) -> None:
        ask = self._asks.get(getattr(message, "request", ""))
        match message:
            case WantedLeases() if message.holder in self._wanted:
                settle(self._wanted[message.holder], message.leases)
            case Grant() if not ask or ask.answer.done():
                self.decline(message)
            case _ if not ask:
                pass
            case Grant():
                settle(ask.answer, message)
            case Queued():
                ask.request.stamp = message.stamp
            case Failure():
                settle(ask.answer, message.exception())
            case Waiting(position=0):
                keys = f"; the keys that exist: {', '.join(message.keys) or 'none'}"
                why = message.detail + (keys if message.reason == "no_such_key" else "")
                settle(ask.answer, WaitTimeoutError(why, reason=message.reason, keys=message.keys))
            case Waiting() if ask.on_wait:
                ask.on_wait(message)
            case _:
                pass

    def _fail_all(self, error: FleetError) -> None:
        for ask in self._asks.values():
            settle(ask.answer, error)
