"""One offer of the device, and the lease that it becomes once its ticket is shown.

Whatever ends a lease calls `end`. The first cause stands, and the supervisor does the rest.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
import time
from collections.abc import Callable

from ...common import limits
from ...common.credentials import new_secret, proof
from ...common.errors import FleetError, LimitError, RefusedError
from ...common.net.link import SocketLink
from ...common.net.sockets import hang_up, keep_alive
from ...common.net.tasks import Tasks, settle
from ...common.wire.control import VERSION, Failure, Profile, Welcome
from ...common.wire.lease import DATA_CHANNEL, Ended, Extend, Extended, Interrupt, Output, Release, Start, Started
from .sessions import Sessions
from .settings import WorkerSettings
from .watchdog import Watchdog

_HOST_BEATS = 6  # more than a worker gets: a host's own code may keep its Python busy


class Lease:
    def __init__(self, settings: WorkerSettings, sessions: Sessions, heartbeat: Callable[[], float]) -> None:
        self.id = secrets.token_hex(6)
        self.ticket = new_secret()
        self.holder = ""
        self.taken_at: float | None = None  # when it was granted or claimed, whichever came first
        self.start: Start | None = None
        self.data: socket.socket | None = None
        self.ready = asyncio.Future[None]()
        self.ended = asyncio.Future[Ended]()
        self._settings, self._sessions, self._heartbeat = settings, sessions, heartbeat
        self._channels: set[str] = set()
        self._link: SocketLink | None = None
        self._watchdog = Watchdog(settings, sessions, self.end)
        self._claim_timer: asyncio.TimerHandle | None = None
        self._dropped_output = 0
        self._tasks = Tasks()

    @property
    def claimed(self) -> bool:
        return bool(self._channels)

    def end(self, outcome: str, detail: str, signal: int | None = None) -> None:
        settle(self.ended, Ended(outcome, detail, signal))

    def take(self, holder: str) -> None:
        """The offer is someone's, who now has a limited time to arrive."""
        self.holder = holder
        if self.taken_at is None:
            self.taken_at = time.monotonic()
            seconds = max(limits.MISSED_BEATS * self._heartbeat(), limits.CLAIM_SECONDS)
            why = f"the client did not connect within {seconds:g} s"
            self._claim_timer = asyncio.get_running_loop().call_later(seconds, self.end, "unclaimed", why)

    def admit(self, channel: str, shown: bytes, peer: str) -> None:
        """Check a connection's proof of the ticket. Each channel can be opened once."""
        if (
            self.ended.done()
            or channel in self._channels
            or not hmac.compare_digest(shown, proof(self.ticket, channel))
        ):
            raise RefusedError("this ticket is not valid any more; ask for a new one")
        self._channels.add(channel)
        self.take(self.holder or peer)

    def attach(self, channel: str, sock: socket.socket) -> None:
        if channel == DATA_CHANNEL:
            keep_alive(sock, limits.HANDSHAKE_SECONDS)
            self.data = sock
            self._check_ready()
        else:
            self._tasks.start(self._listen(sock))

    def begin(self, profile: Profile) -> None:
        assert self.start
        self._sessions.output.sink = self._forward
        self._tasks.start(self._watchdog.watch(self.start.timeout))
        if self._link:
            self._link.send(Started(profile))

    async def close(self, ended: Ended) -> None:
        """Tell the client why. Call once the session is dead, so that its output is complete."""
        self._sessions.output.sink = self._sessions.output.show
        if self._claim_timer:
            self._claim_timer.cancel()
        if self._link:
            self._link.send(ended)
            self._link.close()
        if self.data:
            hang_up(self.data)  # a process that will not die may still hold it
            self.data.close()
        await self._tasks.close()

    def _check_ready(self) -> None:
        if self.start and self.data and self._claim_timer:
            self._claim_timer.cancel()
            settle(self.ready, None)

    async def _listen(self, sock: socket.socket) -> None:
        link = self._link = await SocketLink.over(sock)
        heartbeat, patience = self._heartbeat(), self._settings.host_timeout
        link.send(Welcome(VERSION, heartbeat))
        beats = max(2, round(patience / heartbeat)) if patience else _HOST_BEATS
        link.keep_alive(heartbeat, beats, on_silence=self._host_is_silent)
        with contextlib.suppress(ConnectionError, FleetError):
            self.start = await link.expect(Start)
            self._check_ready()
            while True:
                match await link.receive():
                    case Interrupt(call=call):
                        self._sessions.interrupt(call)
                    case Extend(seconds=seconds):
                        self._extend(link, seconds)
                    case Release():
                        self.end("released", "the session was closed")
                    case _:
                        pass
        self.end("abandoned", f"the client went away: {link.why_closed}")

    def _host_is_silent(self, why: str) -> None:
        self.end("abandoned", f"the client went away: {why} (--host-timeout)")

    def _extend(self, link: SocketLink, seconds: float | None) -> None:
        try:
            link.send(Extended(self._watchdog.extend(seconds)))
        except LimitError as error:
            link.send(Failure.of(error))

    def _forward(self, stream: str, data: bytes) -> None:
        """Output that the host is too slow for is dropped: waiting would change the session's timings."""
        if not (self._link and self.start and self.start.output):
            return
        if self._link.unsent > limits.UNSENT_BYTES // 2:
            self._dropped_output += len(data)
            return
        if self._dropped_output:
            self._link.send(Output("stderr", b"\n[fleetrpc: %d bytes of output dropped]\n" % self._dropped_output))
            self._dropped_output = 0
        piece = limits.CONTROL_MESSAGE_BYTES // 2
        for start in range(0, len(data), piece):
            self._link.send(Output(stream, data[start : start + piece]))
