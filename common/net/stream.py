"""Frames on a socket. Nothing is read ahead, so TCP holds a fast sender back, and the socket can be handed on."""

import functools
import socket
import ssl
from collections.abc import Callable

from .. import limits
from ..wire.framing import HEADER, check_size, frame, message_size
from ..wire.protocols import LEASE_PROTOCOL
from ..wire.schema import Message
from .nonblocking import NonBlocking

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

    async def receive_message(self, most: int = limits.STREAM_FRAME_BYTES) -> Message:
        size = message_size(await self.read_exactly(HEADER.size), most)
        return LEASE_PROTOCOL.decode(await self.read_exactly(size))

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
