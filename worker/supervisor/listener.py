"""The worker's one port. It checks each connection's opening before anything else reads from it."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Sequence

from ...common import limits
from ...common.errors import AuthError, FleetError, ProtocolError, RefusedError
from ...common.net import tls
from ...common.net.addresses import Address
from ...common.net.listening import Listener
from ...common.net.sockets import read_exactly, read_message, write_message
from ...common.net.tcp import acknowledge_now, keep_alive
from ...common.net.tvm import Network, is_allowed, read_counted
from ...common.settings.credentials import new_secret, proof
from ...common.tasks import Tasks
from ...common.wire import tvm
from ...common.wire.control import Failure, Offer, Profile, check_version
from ...common.wire.lease import (
    DATA_CHANNEL,
    LEASE_CHANNEL,
    MAGIC,
    STREAM_CHANNEL,
    TICKET_CHANNEL,
    Answer,
    Challenge,
    Preamble,
    Start,
)
from ...common.wire.states import Outcome
from .attaching.attachment import STALE_TICKET, Attachment
from .device import Device
from .holders.native import serve_lease_channel
from .holders.tvm import TvmHolder
from .lease.machine import LeaseEvent
from .streams.serving import serve_stream

log = logging.getLogger("fleetrpc")

RELAY = Address("the relay", 0)  # the peer of a connection that comes through the tracker
_LINGERING_READS = 64


class WorkerListener:
    """Finds the attachment that each connection's ticket opens, and passes the connection on to it.

    `token` is set on a worker without a tracker, which hands out its tickets itself.
    """

    def __init__(self, profile: Profile, device: Device, token: str | None, tvm_allow: Sequence[Network]) -> None:
        self.connections = Listener(self._receive, limits.STRANGERS_AT_WORKER)
        self.closings = Tasks()
        self.certificate: str | None = None  # with its key, in PEM
        self._profile = profile
        self._device = device
        self._token = token
        self._tvm_allow = tvm_allow

    async def _receive(self, sock: socket.socket, peer: Address) -> None:
        magic = await read_exactly(sock, len(MAGIC))
        try:
            if magic == tvm.SESSION_MAGIC:
                return await self._receive_tvm(sock, peer)
            if magic != MAGIC:
                raise ProtocolError("this is a fleetrpc worker's port, and that was not its protocol")
            preamble = await read_message(sock, Preamble)
            check_version(preamble.version)
            if preamble.channel != TICKET_CHANNEL:
                return self._attach(sock, preamble, peer)
            await write_message(sock, await self._issue_ticket(sock, peer))
        except FleetError as error:
            log.debug("refused %s: %s", peer, error)
            if magic == tvm.SESSION_MAGIC:
                await asyncio.get_running_loop().sock_sendall(sock, tvm.NO_MATCH)
            else:
                await write_message(sock, Failure.of(error))
        return await _close_gently(sock)

    def _attach(self, sock: socket.socket, preamble: Preamble, peer: Address) -> None:
        channel, attachments = preamble.channel, self._device.attachments
        if channel not in (LEASE_CHANNEL, DATA_CHANNEL, STREAM_CHANNEL):
            raise ProtocolError(f"this worker has no channel {channel[:40]!r}")
        if not (attachments and (attachment := attachments.find(channel, preamble.proof))):
            raise RefusedError(STALE_TICKET)
        if bool(self.certificate) != (tls.FEATURE in preamble.features):
            raise AuthError(f"this worker's sessions {'must' if self.certificate else 'cannot'} use TLS")
        if channel != STREAM_CHANNEL:
            attachment.open(peer.host, channel)
        elif not (attachment.holder and self._device.is_in_session):
            raise RefusedError(STALE_TICKET)
        try:
            if self.certificate and not attachment.certificate:  # its later connections expect the same one
                attachment.certificate = self._device.work_dir.save_certificate(self.certificate)
        except OSError as error:
            attachments.leave(attachment, Outcome.UNFIT, str(error))
            raise RefusedError(f"it cannot save its certificate: {error}") from None
        self.connections.trust(sock.fileno())
        if channel == LEASE_CHANNEL:
            attachment.tasks.start(
                serve_lease_channel(
                    self._device, attachments, attachment, sock, self.closings, is_relayed=peer is RELAY
                )
            )
            return
        keep_alive(sock, limits.HANDSHAKE_SECONDS)
        if channel == DATA_CHANNEL:
            attachments.add_data(attachment, sock)
        else:
            attachment.tasks.start(serve_stream(self._device, attachments, attachment, sock))

    async def _issue_ticket(self, sock: socket.socket, peer: Address) -> Offer:
        if not self._token:
            raise RefusedError("this worker belongs to a tracker; lease it with connect_tracker()")
        nonce = new_secret()
        await write_message(sock, Challenge(nonce))
        answer = await read_message(sock, Answer)
        if not hmac.compare_digest(answer.proof, proof(self._token, nonce)):
            raise AuthError("the token is not this worker's; set FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE to its token")
        attachment = await self._device.await_offer(wait_for_holder=False)
        attachment.report(LeaseEvent.GRANTED, holder=peer.host)
        return Offer(self._profile.name, attachment.lease.id, attachment.lease.ticket, [])

    async def _receive_tvm(self, sock: socket.socket, peer: Address) -> None:
        acknowledge_now(sock)
        greeting = tvm.Greeting.parse(await read_counted(sock, limits.GREETING_BYTES))
        if tvm.PROTOCOL not in self._profile.protocols:
            raise RefusedError("this worker has no TVM runtime")
        start = Start(greeting.timeout)
        attachment = self._device.attachments and self._device.attachments.first
        if not (attachment and hmac.compare_digest(greeting.key.encode(), attachment.lease.ticket.encode())):
            attachment = await self._offer_without_ticket(sock, greeting, peer)
        attachment.open(tvm.USER_PREFIX + peer.host, LEASE_CHANNEL, DATA_CHANNEL)
        self.connections.trust(sock.fileno())
        keep_alive(sock, self._device.heartbeat())
        attachment.attach(holder=TvmHolder(attachment, self._device.process, sock, start), data=sock)

    async def _offer_without_ticket(self, sock: socket.socket, greeting: tvm.Greeting, peer: Address) -> Attachment:
        if greeting.key not in ("", self._profile.key) or not is_allowed(peer.host, self._tvm_allow):
            raise RefusedError("its key or its network is not this worker's")
        self.connections.trust(sock.fileno())
        attachment = await self._device.await_offer(wait_for_holder=True)  # as it would at a server of TVM's
        attachment.report(LeaseEvent.GRANTED, holder=tvm.USER_PREFIX + peer.host)
        return attachment


async def _close_gently(sock: socket.socket) -> None:
    """Closing with unread input would reset the connection, and our answer could be lost."""
    sock.shutdown(socket.SHUT_WR)
    for _ in range(_LINGERING_READS):
        if not await asyncio.get_running_loop().sock_recv(sock, limits.GREETING_BYTES):
            break
    sock.close()
