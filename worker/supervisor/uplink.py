"""The worker's connection to its tracker, made again whenever it breaks. Leases do not depend on it."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import NoReturn

from ...common.errors import FleetError, RefusedError, UnreachableError
from ...common.net.dialling import backoff
from ...common.net.endpoint import Endpoint
from ...common.net.websocket import WebSocketLink
from ...common.wire.control import VERSION, WORKER_ROUTE, Hello, Probe, Profile, State
from ...common.wire.schema import Message

log = logging.getLogger("fleetrpc")

DEFAULT_HEARTBEAT = 5.0
_LONGEST_PAUSE_SECONDS = 2.0


class Uplink:
    """`profile` is given the local address through which the tracker is reached."""

    def __init__(
        self,
        endpoint: Endpoint,
        profile: Callable[[str], Profile],
        state: Callable[[], State],
        obey: Callable[[Message], None],
    ) -> None:
        self.endpoint = endpoint
        self.heartbeat = DEFAULT_HEARTBEAT
        self._profile, self._state, self._obey = profile, state, obey
        self._link: WebSocketLink | None = None

    def report(self) -> None:
        if self._link:
            self._link.send(self._state())

    async def run(self, join_timeout: float) -> NoReturn:
        """Until the first success a failure is probably a mistake, and is raised. Later ones are outages."""
        link = await self._connect(UnreachableError, time.monotonic() + (join_timeout or math.inf))
        while True:
            log.info("joined the tracker at %s", self.endpoint.address)
            await self._listen(link)
            log.warning("lost the tracker (%s); reconnecting", link.why_closed)
            link = await self._connect(FleetError, math.inf)

    async def _connect(self, passing: type[FleetError], deadline: float) -> WebSocketLink:
        logged, pauses = "", backoff(_LONGEST_PAUSE_SECONDS)
        while True:
            try:
                link, welcome = await self.endpoint.open(WORKER_ROUTE, self._hello)
            except passing as error:
                if isinstance(error, RefusedError) or time.monotonic() > deadline:
                    raise
                if math.isinf(deadline) and logged != (logged := str(error)):
                    log.warning("still trying: %s", error)
                await asyncio.sleep(next(pauses))
            else:
                self.heartbeat = welcome.heartbeat
                return link

    def _hello(self, link: WebSocketLink) -> Hello:
        return Hello(VERSION, profile=self._profile(link.local_host), state=self._state())

    async def _listen(self, link: WebSocketLink) -> None:
        self._link = link
        link.keep_alive(self.heartbeat, beat=self._state)
        try:
            self.report()  # it may have changed since the hello
            with contextlib.suppress(ConnectionError, FleetError):
                while True:
                    message = await link.receive()
                    if isinstance(message, Probe):
                        self.report()
                    self._obey(message)
        finally:
            self._link = None
            await link.close()
