"""One stream's connection. Nothing is read until the last piece is passed on, so TCP holds a fast sender back."""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Callable

from .. import limits
from ..errors import ProtocolError
from ..wire.framing import HEADER, MESSAGE, check_size, frame
from ..wire.protocols import LEASE_PROTOCOL
from ..wire.schema import Message
from ..wire.streams import BYTES, NO_MORE_BYTES
from .nonblocking import NonBlocking
from .tcp import reset_on_close

PIECE_BYTES = 256 * limits.KIB


class StreamConnection:
    """Every failure of the connection is an OSError."""

    def __init__(self, sock: socket.socket, waiting: type[NonBlocking] = NonBlocking) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.on_traffic: Callable[[], object] = lambda: None
        self._io = waiting(sock)

    async def shake_hands(self) -> None:
        if isinstance(self.socket, ssl.SSLSocket):
            await self._io.read(self.socket.do_handshake)

    async def send(self, kind: int, data: bytes = b"") -> None:
        await self.write(frame(kind, data))
        self.on_traffic()

    async def send_message(self, message: Message) -> None:
        await self.write(LEASE_PROTOCOL.framed(message))

    async def receive(self) -> tuple[int, bytes]:
        kind, size = HEADER.unpack(await self.read_exactly(HEADER.size))
        check_size(size, limits.STREAM_FRAME_BYTES)
        self.on_traffic()
        return kind, await self.read_exactly(size)

    async def receive_message(self) -> Message:
        kind, body = await self.receive()
        if kind != MESSAGE:
            raise ProtocolError("a stream must begin with a message")
        return LEASE_PROTOCOL.decode(body)

    async def write(self, data: bytes) -> None:
        await self._io.write_all(self.socket.send, data)

    async def read_exactly(self, size: int) -> bytes:
        pieces: list[bytes] = []
        while size:
            if not (piece := await self.read(size)):
                raise ConnectionError("the connection was closed")
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    async def read(self, most: int) -> bytes:
        return await self._io.read(functools.partial(self.socket.recv, most))

    def close(self) -> None:
        self._io.close()


async def bridge(stream: StreamConnection, sock: socket.socket) -> None:
    """Carry a plain connection over a stream until both directions have ended, and close it.

    A side that takes no more may still have a reply on its way, so only a failure to read ends both directions. The
    plain connection is then reset, so that its peer cannot take what it got for the whole.
    """
    plain = StreamConnection(sock)

    async def outward() -> None:
        while data := await plain.read(PIECE_BYTES):
            try:
                await stream.send(BYTES, data)
            except OSError:
                return
            await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
        with contextlib.suppress(OSError):
            await stream.send(NO_MORE_BYTES)

    async def inward() -> None:
        while (received := await stream.receive())[0] == BYTES:
            try:
                await plain.write(received[1])
            except OSError:
                return
            await asyncio.sleep(0)
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)

    directions = asyncio.create_task(outward()), asyncio.create_task(inward())
    try:
        await asyncio.gather(*directions)
    except BaseException:
        reset_on_close(sock)
        raise
    finally:
        for direction in directions:
            direction.cancel()
        plain.close()
