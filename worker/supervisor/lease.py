"""One offer of the device, and the lease that it becomes once its ticket is shown.

Whatever ends a lease calls `end`. The first cause stands, and the supervisor does the rest.
"""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from ...common import limits
from ...common.errors import RefusedError
from ...common.net.tcp import hang_up
from ...common.settings.credentials import new_secret
from ...common.tasks import Tasks, settle
from ...common.wire.control import Profile
from ...common.wire.lease import Ended, Start
from ..settings import WorkerSettings
from .session_process import SessionProcess
from .watchdog import Watchdog

STALE_TICKET = "this ticket is not valid any more; ask for a new one"
_GOODBYE_SECONDS = 0.2


class Holder(Protocol):
    """The client, as far as its protocol lets the supervisor speak to it."""

    protocol: str
    start: Start

    def begin(self, profile: Profile) -> None: ...
    def forward(self, stream: str, data: bytes) -> None: ...
    def finish(self, ended: Ended) -> None: ...


class Lease:
    def __init__(self, settings: WorkerSettings, sessions: SessionProcess, heartbeat: Callable[[], float]) -> None:
        self.id = secrets.token_hex(6)
        self.ticket = new_secret()
        self.holder = ""
        self.taken_at: float | None = None  # when it was granted or claimed, whichever came first
        self.guest: Holder | None = None
        self.data: socket.socket | None = None
        self.certificate: Path | None = None  # set when the session uses TLS
        self.aftermath: asyncio.Task[None] | None = None  # work that would disturb the next holder's timings
        self.ready = asyncio.Future[None]()
        self.ended = asyncio.Future[Ended]()
        self.settings, self.sessions, self.heartbeat = settings, sessions, heartbeat
        self.watchdog = Watchdog(settings, sessions, self.end)
        self.tasks = Tasks()
        self._channels: set[str] = set()
        self._claim_timer: asyncio.TimerHandle | None = None

    @property
    def claimed(self) -> bool:
        return bool(self._channels)

    def end(self, outcome: str, detail: str, signal: int | None = None, returncode: int | None = None) -> None:
        settle(self.ended, Ended(outcome, detail, signal, returncode=returncode))

    def end_soon(self, outcome: str, detail: str) -> None:
        """For a symptom, whose cause may be about to arrive by another way."""
        asyncio.get_running_loop().call_later(_GOODBYE_SECONDS, self.end, outcome, detail)

    def take(self, holder: str) -> None:
        """The offer is someone's, who now has a limited time to arrive."""
        self.holder = holder
        if self.taken_at is None:
            self.taken_at = time.monotonic()
            seconds = max(limits.MISSED_BEATS * self.heartbeat(), limits.CLAIM_SECONDS)
            why = f"the client did not connect within {seconds:g} s"
            self._claim_timer = asyncio.get_running_loop().call_later(seconds, self.end, "unclaimed", why)

    def stop_claim_timer(self) -> None:
        if self._claim_timer:
            self._claim_timer.cancel()

    def open(self, peer: str, *channels: str) -> None:
        """Each channel can be opened once, which is what keeps a second client out."""
        if self.ended.done() or self._channels.intersection(channels):
            raise RefusedError(STALE_TICKET)
        self._channels.update(channels)
        self.take(self.holder or peer)

    def attach(self, *, guest: Holder | None = None, data: socket.socket | None = None) -> None:
        self.guest, self.data = guest or self.guest, data or self.data
        if self.guest and self.data:
            self.stop_claim_timer()
            settle(self.ready, None)

    def begin(self, profile: Profile) -> None:
        assert self.guest
        self.sessions.output.sink = self.guest.forward
        self.tasks.start(self.watchdog.watch(self.guest.start.timeout, self.tasks))
        self.guest.begin(profile)

    async def close(self, ended: Ended) -> None:
        """Tell the client why. Call once the session is dead, so that its output is complete."""
        self.sessions.output.sink = self.sessions.output.show
        self.stop_claim_timer()
        if self.guest:
            self.guest.finish(ended)
        if self.data:
            hang_up(self.data)  # a process that will not die may still hold it
            self.data.close()
        await self.tasks.close()
