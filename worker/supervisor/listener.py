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
from ...common.wire.lease import DATA_CHANNEL, LEASE_CHANNEL, MAGIC, TICKET_CHANNEL, Answer, Challenge, Preamble
from .device import Device
from .holders.native import serve_lease_channel
from .holders.tvm import TvmHolder
from .lease import STALE_TICKET, Lease

log = logging.getLogger("fleetrpc")

_LINGERING_READS = 64


class WorkerListener:
    """`token` is set on a worker without a tracker, which hands out its tickets itself."""

    def __init__(self, profile: Profile, device: Device, token: str | None, tvm_allow: Sequence[Network]) -> None:
        self.listener = Listener(self._receive, limits.STRANGERS_AT_WORKER)
        self.closings = Tasks()
        self.certificate: str | None = None  # with its key, in PEM
        self._profile, self._device, self._token, self._tvm_allow = profile, device, token, tvm_allow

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
        channel, lease = preamble.channel, self._device.lease
        if channel not in (LEASE_CHANNEL, DATA_CHANNEL):
            raise ProtocolError(f"this worker has no channel {channel[:40]!r}")
        if not (lease and hmac.compare_digest(preamble.proof, proof(lease.ticket, channel))):
            raise RefusedError(STALE_TICKET)
        if bool(self.certificate) != (tls.FEATURE in preamble.features):
            raise AuthError(f"this worker's sessions {'must' if self.certificate else 'cannot'} use TLS")
        lease.open(peer.host, channel)
        self._device.use_certificate(lease, self.certificate)
        self.listener.trust(sock.fileno())
        if channel == DATA_CHANNEL:
            keep_alive(sock, limits.HANDSHAKE_SECONDS)
            lease.attach(data=sock)
        else:
            lease.tasks.start(serve_lease_channel(lease, sock, self.closings))

    async def _issue_ticket(self, sock: socket.socket, peer: Address) -> Offer:
        if not self._token:
            raise RefusedError("this worker belongs to a tracker; lease it with connect_tracker()")
        nonce = new_secret()
        await write_message(sock, Challenge(nonce))
        answer = await read_message(sock, Answer)
        if not hmac.compare_digest(answer.proof, proof(self._token, nonce)):
            raise AuthError("the token is not this worker's; set FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE to its token")
        lease = await self._device.free_lease(wait_for_holder=False)
        lease.take(peer.host)
        return Offer(self._profile.name, lease.id, lease.ticket, [])

    async def _receive_tvm(self, sock: socket.socket, peer: Address) -> None:
        acknowledge_now(sock)
        greeting = tvm.Greeting.parse(await read_counted(sock, limits.GREETING_BYTES))
        if tvm.PROTOCOL not in self._profile.protocols:
            raise RefusedError("this worker has no TVM runtime")
        timeout, lease = greeting.timeout, self._device.lease
        if not (lease and hmac.compare_digest(greeting.key.encode(), lease.ticket.encode())):
            lease = await self._lease_without_ticket(sock, greeting, peer)
        lease.open(f"tvm@{peer.host}", LEASE_CHANNEL, DATA_CHANNEL)
        self.listener.trust(sock.fileno())
        lease.attach(guest=TvmHolder(lease, sock, timeout), data=sock)

    async def _lease_without_ticket(self, sock: socket.socket, greeting: tvm.Greeting, peer: Address) -> Lease:
        if greeting.key not in ("", self._profile.key) or not is_allowed(peer.host, self._tvm_allow):
            raise RefusedError("its key or its network is not this worker's")
        self.listener.trust(sock.fileno())
        return await self._device.free_lease(wait_for_holder=True)  # as it would at a stock server


async def _close_gently(sock: socket.socket) -> None:
    """Closing with unread input would reset the connection, and our answer could be lost."""
    sock.shutdown(socket.SHUT_WR)
    for _ in range(_LINGERING_READS):
        if not await asyncio.get_running_loop().sock_recv(sock, limits.GREETING_BYTES):
            break
    sock.close()
