"""The worker's end of a lease channel."""

import asyncio
import contextlib
import hmac
import socket
from pathlib import Path

from ....common import limits
from ....common.backports import timeout
from ....common.errors import AuthError, FleetError, LimitError
from ....common.net import tls
from ....common.net.link import SocketLink
from ....common.net.sockets import write_message
from ....common.settings.credentials import inner_proof
from ....common.system.output import gap_note
from ....common.tasks import Tasks
from ....common.wire.control import NATIVE, VERSION, Failure, Profile, Welcome
from ....common.wire.lease import (
    LEASE_CHANNEL,
    Answer,
    Ended,
    Extend,
    Extended,
    Interrupt,
    Output,
    Proceed,
    Release,
    Start,
    Started,
)
from ..lease import Lease

_HOST_BEATS = 6  # more than a worker gets: a host's own code may keep its Python busy
_PIECE_BYTES = 8 * limits.KIB  # each is a sign of life, so it must cross a slow link within a heartbeat


async def serve_lease_channel(lease: Lease, sock: socket.socket, closings: Tasks) -> None:
    """`closings` is for work that outlasts the lease."""
    guest = None
    try:
        link = await (_secured(lease, sock, lease.certificate) if lease.certificate else SocketLink.over(sock))
    except (OSError, FleetError) as error:
        sock.close()
        lease.end("unclaimed", f"the client's TLS handshake failed: {error}")
        return
    try:
        heartbeat, patience = lease.heartbeat(), lease.settings.host_timeout
        link.send(Welcome(VERSION, heartbeat))
        link.keep_alive(
            heartbeat,
            max(2, round(patience / heartbeat)) if patience else _HOST_BEATS,
            on_silence=lambda why: lease.end("abandoned", f"the client went away: {why} (--host-timeout)"),
        )
        with contextlib.suppress(ConnectionError, FleetError):
            guest = NativeHolder(lease, link, await link.expect(Start))
            lease.attach(guest=guest)
            await guest.listen()
        lease.end("abandoned", f"the client went away: {link.why_closed}")
    finally:
        if guest and guest.start.output:
            closings.start(_close_once_read(link, lease.heartbeat()))
        else:
            link.close()


async def _close_once_read(link: SocketLink, heartbeat: float) -> None:
    """Output and the lease's end may still be on a slow link. Closing first would make the kernel discard them."""
    link.keep_alive(heartbeat, _HOST_BEATS)
    try:
        with contextlib.suppress(ConnectionError, FleetError, asyncio.TimeoutError):
            async with timeout(limits.LAST_OUTPUT_SECONDS):
                while True:
                    await link.receive()
    finally:
        link.close()


async def _secured(lease: Lease, sock: socket.socket, certificate: Path) -> SocketLink:
    await write_message(sock, Proceed())
    link = await SocketLink.accepting(sock, tls.server_context(certificate))
    try:
        if not hmac.compare_digest((await link.expect(Answer)).proof, inner_proof(lease.ticket, LEASE_CHANNEL)):
            raise AuthError("it does not have the ticket")
    except BaseException:
        link.cut("it was refused")
        raise
    return link


class NativeHolder:
    protocol = NATIVE

    def __init__(self, lease: Lease, link: SocketLink, start: Start) -> None:
        self.start = start
        self._lease, self._link = lease, link
        self._dropped_output = 0

    async def listen(self) -> None:
        while True:
            match await self._link.receive():
                case Interrupt(call=call):
                    self._lease.sessions.interrupt(call)
                case Extend(seconds=seconds):
                    self._extend(seconds)
                case Release():
                    self._lease.end("released", "the session was closed")
                case _:
                    pass

    def begin(self, profile: Profile) -> None:
        self._link.send(Started(profile))

    def forward(self, stream: str, data: bytes) -> None:
        """Output that the host is too slow for is dropped: waiting would change the session's timings."""
        if not self.start.output:
            return
        if self._link.unsent > limits.UNSENT_BYTES // 2:
            self._dropped_output += len(data)
            return
        self._report_dropped()
        for start in range(0, len(data), _PIECE_BYTES):
            self._link.send(Output(stream, data[start : start + _PIECE_BYTES]))

    def finish(self, ended: Ended) -> None:
        self._report_dropped()
        self._link.send(ended)

    def _report_dropped(self) -> None:
        if self._dropped_output:
            self._link.send(Output("stderr", gap_note(self._dropped_output)))
            self._dropped_output = 0

    def _extend(self, seconds: float | None) -> None:
        try:
            self._link.send(Extended(self._lease.watchdog.extend(seconds)))
        except LimitError as error:
            self._link.send(Failure.of(error))
