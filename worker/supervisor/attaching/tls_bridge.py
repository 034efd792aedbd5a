"""TLS for a session that must not have the worker's key. The supervisor decrypts, and passes the bytes on."""

import asyncio
import contextlib
import hmac
import socket
from pathlib import Path

from ....common.net import tls
from ....common.net.stream import PIECE_BYTES, StreamConnection


async def bridge_tls(client: socket.socket, session: socket.socket, certificate: Path, proof: bytes) -> None:
    """Carry bytes both ways until either side ends, and then close both sockets."""
    with client, contextlib.closing(StreamConnection(session)) as plain, contextlib.suppress(OSError):
        wrapped = tls.cached_server_context(certificate).wrap_socket(
            client, server_side=True, do_handshake_on_connect=False
        )
        with contextlib.closing(StreamConnection(wrapped)) as secured:
            await secured.shake_hands()
            if not hmac.compare_digest(await secured.read_exactly(len(proof)), proof):
                return
            directions = asyncio.create_task(_carry(secured, plain)), asyncio.create_task(_carry(plain, secured))
            try:
                await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for direction in directions:
                    direction.cancel()


async def _carry(source: StreamConnection, sink: StreamConnection) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read(PIECE_BYTES):
            await sink.write(data)
            await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
