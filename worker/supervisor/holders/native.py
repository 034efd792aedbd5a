"""The worker's end of a lease channel."""

import asyncio
import contextlib
import dataclasses
import hmac
import socket

from ....common import limits
from ....common.backports import timeout
from ....common.errors import AuthError, FleetError
from ....common.net import tls
from ....common.net.link import SocketLink
from ....common.net.sockets import write_message
from ....common.settings.credentials import inner_proof
from ....common.system.output import DroppingWriter
from ....common.tasks import Tasks
from ....common.wire.control import NATIVE, VERSION, Beat, Failure, Probe, Profile, Welcome
from ....common.wire.lease import (
    LEASE_CHANNEL,
    Answer,
    Ended,
    Extend,
    Extended,
    Flush,
    Interrupt,
    Output,
    Proceed,
    Release,
    Restart,
    Start,
    Started,
    check_session_env,
)
from ....common.wire.schema import Message
from ....common.wire.states import Outcome
from ....common.wire.streams import Resize, SignalCommand
from .. import holding
from ..attaching.attachment import Attachment, Holder
from ..attaching.attachments import Attachments
from ..device import Device
from ..lease.machine import LeaseEvent

_HOST_BEATS = 6  # more than a worker gets: a host's own code may keep its Python busy
_PIECE_BYTES = 8 * limits.KIB  # each is a sign of life, so it must cross a slow link within a heartbeat


async def serve_lease_channel(
    device: Device,
    attachments: Attachments,
    attachment: Attachment,
    sock: socket.socket,
    closings: Tasks,
    *,
    is_relayed: bool,
) -> None:
    """Serve a client until its attachment ends. `closings` is for work that outlasts the lease."""
    try:
        link = await _open(attachment, sock)
    except (OSError, FleetError) as error:
        sock.close()
        attachments.leave(attachment, Outcome.UNCLAIMED, f"the client's TLS handshake failed: {error}")
        return
    holder = None
    heartbeat = device.heartbeat()
    host_timeout = device.settings.host_timeout
    gone = "the client or the tracker's relay went away" if is_relayed else "the client went away"
    try:
        link.send(Welcome(VERSION, heartbeat))
        link.keep_alive(
            heartbeat,
            max(2, round(host_timeout / heartbeat)) if host_timeout else _HOST_BEATS,
            on_silence=lambda why: attachments.leave(attachment, Outcome.ABANDONED, f"{gone}: {why} (--host-timeout)"),
        )
        with contextlib.suppress(ConnectionError, FleetError):
            start = await link.expect(Start)
            check_session_env(start.env or {})
            await holding.take_wishes(device, attachment.lease, start)
            holder = NativeHolder(device, attachments, attachment, link, start)
            attachments.add_holder(attachment, holder)
            await holder.listen()
        attachments.leave(attachment, Outcome.ABANDONED, f"{gone}: {link.why_closed}")
    finally:
        if holder and holder.start.output:
            closings.start(_close_once_read(link, heartbeat))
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


async def _open(attachment: Attachment, sock: socket.socket) -> SocketLink:
    if not attachment.certificate:
        return await SocketLink.over(sock)
    await write_message(sock, Proceed())
    link = await SocketLink.accepting(sock, tls.cached_server_context(attachment.certificate))
    try:
        answer = await link.expect(Answer)
        if not hmac.compare_digest(answer.proof, inner_proof(attachment.ticket, LEASE_CHANNEL)):
            raise AuthError("it does not have the ticket")
    except BaseException:
        link.cut("it was refused")
        raise
    return link


class NativeHolder(Holder):
    protocol = NATIVE

    def __init__(
        self, device: Device, attachments: Attachments, attachment: Attachment, link: SocketLink, start: Start
    ) -> None:
        self.start = start
        self._device = device
        self._attachment = attachment
        self._attachments = attachments
        self._link = link
        self._output = DroppingWriter(self._send_output, lambda: link.unsent > limits.UNSENT_BYTES // 2)

    async def listen(self) -> None:
        while True:
            match await self._link.receive():
                case Interrupt(call=call, connection=self._attachment.past_connections):
                    self._attachments.interrupt(self._attachment, call)
                case SignalCommand(command=number) as order if number in self._attachment.commands:
                    self._attachment.commands[number].send_signal(order)
                case Resize(command=number, terminal=terminal) if number in self._attachment.commands:
                    self._attachment.commands[number].resize(terminal)
                case Flush():
                    self._device.process.output.flush()
                    self._link.send(Flush())
                case Restart(alone=alone):
                    self._attachments.restart(self._attachment, alone=alone)
                case Extend(seconds=seconds):
                    await self._extend(seconds)
                case Release(ends_lease=True) if self._attachment.is_owner:
                    self._attachment.end_lease(Outcome.RELEASED, "the session was closed")
                case Release():
                    self._attachments.leave(self._attachment, Outcome.RELEASED, "the session was closed")
                case Beat():
                    self._attachment.report(LeaseEvent.HOLDER_ANSWERED)
                case _:
                    pass

    def probe(self) -> None:
        """Ask for a sign of life.

        A client answers with a beat at once, or in release 0.1.0 when its next one is due.
        """
        self._link.send(Probe())

    def begin(self, profile: Profile) -> None:
        lease = self._attachment.lease
        is_first = self._attachment is self._attachments.first and not lease.is_held
        functions = self._device.process.abilities.functions if is_first else None  # others may have changed them
        if lease.environment and not self._attachments.is_of_job:  # whose session process stays the worker's own
            versions = {**self._device.process.abilities.versions, "python": lease.environment.resolved.python}
            profile = dataclasses.replace(profile, versions={"fleetrpc": profile.versions["fleetrpc"], **versions})
        self._link.send(Started(profile, lease.threads, functions, lease.environment and lease.environment.digest))

    def forward(self, stream: str, data: bytes) -> None:
        """Output that the host is too slow for is dropped: waiting would change the session's timings."""
        if self.start.output:
            self._output.write(stream, data)

    def finish(self, ended: Ended) -> None:
        self._output.report_dropped()
        self._link.send(ended)

    def tell(self, message: Message) -> None:
        self._link.send(message)

    def _send_output(self, stream: str, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            self._link.send(Output(stream, data[start : start + _PIECE_BYTES]))

    async def _extend(self, seconds: float | None) -> None:
        try:
            if not self._attachment.is_owner:
                raise AuthError(f"only {self._attachment.lease.holder} and admins can extend this lease")
            self._link.send(Extended(await holding.extend(self._device, self._attachment.lease, seconds)))
        except FleetError as error:
            self._link.send(Failure.of(error))
