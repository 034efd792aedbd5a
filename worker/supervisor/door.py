"""The worker's one port. It checks each connection's preamble before anything else reads from it."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Awaitable, Callable

from ...common import limits
from ...common.credentials import new_secret, proof
from ...common.errors import AuthError, FleetError, ProtocolError, RefusedError
from ...common.net.addresses import Address
from ...common.net.listening import Listener
from ...common.net.sockets import read_exactly, read_message, write_message
from ...common.wire.control import Failure, Offer, check_version
from ...common.wire.lease import DATA_CHANNEL, LEASE_CHANNEL, MAGIC, TICKET_CHANNEL, Answer, Challenge, Preamble
from .lease import Lease

log = logging.getLogger("fleetrpc")

_LINGERING_READS = 64


class Door:
    """`token` is set on a worker without a tracker, which hands out its tickets itself."""

    def __init__(
        self,
        name: str,
        token: str | None,
        current_lease: Callable[[], Lease | None],
        free_lease: Callable[[], Awaitable[Lease]],
    ) -> None:
        self.listener = Listener(self._receive, limits.STRANGERS_AT_WORKER)
        self._name, self._token = name, token
        self._current_lease, self._free_lease = current_lease, free_lease

    async def _receive(self, sock: socket.socket, peer: Address) -> None:
        try:
            if await read_exactly(sock, len(MAGIC)) != MAGIC:
                raise ProtocolError("this is a fleetrpc worker's port, and that was not its protocol")
            preamble = await read_message(sock, Preamble)
            check_version(preamble.version)
            if preamble.channel == TICKET_CHANNEL:
                await write_message(sock, await self._issue_ticket(sock, peer))
            else:
                return self._attach(sock, preamble, peer)
        except FleetError as error:
            log.debug("refused %s: %s", peer, error)
            await write_message(sock, Failure.of(error))
        # Closing with unread input would reset the connection, and the answer could be lost.
        sock.shutdown(socket.SHUT_WR)
        for _ in range(_LINGERING_READS):
            if not await asyncio.get_running_loop().sock_recv(sock, limits.GREETING_BYTES):
                break
        return sock.close()

    def _attach(self, sock: socket.socket, preamble: Preamble, peer: Address) -> None:
        if preamble.channel not in (LEASE_CHANNEL, DATA_CHANNEL):
            raise ProtocolError(f"this worker has no channel {preamble.channel[:40]!r}")
        lease = self._current_lease()
        if not lease:
            raise RefusedError("this ticket is not valid any more; ask for a new one")
        lease.admit(preamble.channel, preamble.proof, peer.host)
        self.listener.trust(sock.fileno())
        lease.attach(preamble.channel, sock)

    async def _issue_ticket(self, sock: socket.socket, peer: Address) -> Offer:
        if not self._token:
            raise RefusedError("this worker belongs to a tracker; lease it with connect_tracker()")
        nonce = new_secret()
        await write_message(sock, Challenge(nonce))
        answer = await read_message(sock, Answer)
        if not hmac.compare_digest(answer.proof, proof(self._token, nonce)):
            raise AuthError("the token is not this worker's; set FLEETRPC_TOKEN or FLEETRPC_TOKEN_FILE to its token")
        lease = await self._free_lease()
        lease.take(peer.host)
        return Offer(self._name, lease.id, lease.ticket, [])
