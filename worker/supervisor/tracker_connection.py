"""The worker's connection to its tracker, made again whenever it breaks. Leases that have begun do not need it."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from ...common import limits
from ...common.errors import FleetError, RefusedError, UnreachableError
from ...common.net.endpoint import Endpoint
from ...common.net.relaying import join_plainly
from ...common.net.websocket import WebSocketLink, relay
from ...common.retry import retrying
from ...common.tasks import in_daemon_thread, repeat
from ...common.wire.control import DIAL_BACK_ROUTE, VERSION, WORKER_ROUTE, DialBack, Hello, Probe, Profile, State
from ...common.wire.relay import JoinRelay
from ...common.wire.schema import Message
from ..storage.endings import RecentEndings

log = logging.getLogger("fleetrpc")

DEFAULT_HEARTBEAT = 5.0
_LONGEST_PAUSE_SECONDS = 2.0
_PASSING_SECONDS = 0.1


class TrackerConnection:
    """Says hello with the worker's whole state, reports each change and each heartbeat, and passes orders on.

    `profile` is given the local address through which the tracker is reached.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        profile: Callable[[str], Profile],
        state: Callable[[], State],
        handle_message: Callable[[Message], None],
        on_loss: Callable[[], None],
        endings: RecentEndings,
    ) -> None:
        self.endpoint = endpoint
        self.heartbeat = DEFAULT_HEARTBEAT
        self._profile = profile
        self._state = state
        self._handle_message = handle_message
        self._on_loss = on_loss
        self._endings = endings
        self._link: WebSocketLink | None = None
        self._delayed: asyncio.TimerHandle | None = None
        self._telemetry: dict[str, Any] | None = None

    def report(self) -> None:
        if self._delayed:
            self._delayed.cancel()
            self._delayed = None
        self.send(self._state())

    def send(self, message: Message) -> None:
        if self._link:
            self._link.send(message)

    def report_soon(self) -> None:
        """Report after a moment, for states that often pass within milliseconds and then need no report."""
        self._delayed = self._delayed or asyncio.get_running_loop().call_later(_PASSING_SECONDS, self.report)

    async def keep_measuring(self, measure: Callable[[], dict[str, Any]]) -> NoReturn:
        """Read the sensors for each heartbeat. It is done on a thread, so that a driver which hangs delays none."""

        async def update() -> None:
            is_first = self._telemetry is None
            self._telemetry = await in_daemon_thread(measure)
            if is_first and self._link:
                self._link.send(self._beat())

        await repeat(update, lambda: self.heartbeat)

    async def dial_back(self, order: DialBack, admit: Callable[[socket.socket], None], *, has_own_tls: bool) -> None:
        """Give `admit` a connection like any other. A WebSocket is bridged to a socket pair for that."""
        url, joining = self.endpoint.contact.url, JoinRelay(call=order.id)
        if order.may_be_plain and (sock := await join_plainly(url, lambda _: joining, has_own_tls=has_own_tls)):
            admit(sock)
            return
        with contextlib.suppress(FleetError):
            websocket = await self.endpoint.websocket(f"{DIAL_BACK_ROUTE}/{order.id}")
            try:
                ours, theirs = socket.socketpair()
                with ours:
                    admit(theirs)
                    await relay(ours, websocket)
                await websocket.close(limits.STALLED_READER_SECONDS)  # a command's last output may be on its way
            finally:
                websocket.abort()

    def _beat(self) -> State:
        return dataclasses.replace(self._state(), telemetry=self._telemetry)

    async def run(self, join_timeout: float) -> NoReturn:
        """Stay connected. A failure before the first success is probably a mistake, and is raised."""
        link = await self._connect(UnreachableError, join_timeout or math.inf)
        while True:
            log.info("joined the tracker at %s", self.endpoint.address)
            await self._listen(link)
            self._on_loss()
            log.warning("lost the tracker (%s); reconnecting", link.why_closed)
            link = await self._connect(FleetError, math.inf)

    async def _connect(self, passing: type[FleetError], seconds: float) -> WebSocketLink:
        def give_up_if_refused(error: Exception) -> None:
            if isinstance(error, RefusedError):  # another worker has this one's name
                raise error

        link, welcome = await retrying(
            lambda: self.endpoint.open(WORKER_ROUTE, self._hello),
            passing,
            seconds,
            longest_pause=_LONGEST_PAUSE_SECONDS,
            log_level=logging.WARNING if math.isinf(seconds) else logging.DEBUG,
            on_failure=give_up_if_refused,
        )
        self.heartbeat = welcome.heartbeat
        self._link = link
        self._handle_message(welcome)
        return link

    def _hello(self, local_host: str) -> Hello:
        profile = self._profile(local_host)
        past_leases = self._endings.past_leases()
        return Hello(VERSION, profile=profile, state=self._beat(), past_leases=past_leases)

    async def _listen(self, link: WebSocketLink) -> None:
        link.keep_alive(self.heartbeat, beat=self._beat)
        try:
            self.report()  # it may have changed since the hello
            with contextlib.suppress(ConnectionError, FleetError):
                while True:
                    message = await link.receive()
                    self._endings.tracker_heard()
                    if isinstance(message, Probe):
                        self.report()
                    self._handle_message(message)
        finally:
            self._link = None
            self._endings.tracker_lost()
            await link.close()
