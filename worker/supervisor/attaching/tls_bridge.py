"""TLS for a session that must not have the worker's key. The supervisor decrypts, and passes the bytes on."""

import contextlib
import hmac
import socket
from pathlib import Path

from ....common.net import tls
from ....common.net.pumping import SocketEnd, splice


async def bridge_tls(client: socket.socket, session: socket.socket, certificate: Path, proof: bytes) -> None:
    """Carry bytes both ways until either side ends, and then close both sockets."""
    with client, session, contextlib.suppress(OSError):
        context = tls.cached_server_context(certificate)
        with context.wrap_socket(client, server_side=True, do_handshake_on_connect=False) as wrapped:
            secured = SocketEnd(wrapped)
            await secured.connection.shake_hands()
            if hmac.compare_digest(await secured.connection.read_exactly(len(proof)), proof):
                await splice(secured, SocketEnd(session))
