"""A connection that carries control messages and notices when its peer goes silent.

Sending never waits, and a peer that does not read is cut off. Missed heartbeats are counted only while this process
runs, so one that was paused does not take its peers for dead when it wakes.
"""

import asyncio
import contextlib
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable

from .. import limits
from ..errors import AuthError
from ..wire.control import Beat, M, expect
from ..wire.framing import HEADER, MESSAGE, frame, message_size
from ..wire.protocols import LEASE_PROTOCOL
from ..wire.schema import Message, MessageTable
from . import tls


class Link(ABC):
    def __init__(self, protocol: MessageTable) -> None:
        self._protocol = protocol
        self.why_closed = "the connection was closed"
        self._missed = 0
        self._timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def _write(self, body: bytes) -> None: ...

    @abstractmethod
    async def _read(self) -> bytes | None: ...

    @abstractmethod
    def _abort(self) -> None: ...

    @property
    @abstractmethod
    def unsent(self) -> int: ...

    def send(self, message: Message) -> None:
        if self.unsent > limits.UNSENT_BYTES:
            self.cut("it does not read what it is sent")
        else:
            self._write(self._protocol.encode(message))

    async def receive(self) -> Message:
        """The next message. Raises `ConnectionError` at the end."""
        body = await self._read()
        if body is None:
            raise ConnectionError(self.why_closed)
        self._missed = 0
        return self._protocol.decode(body)

    async def expect(self, kind: type[M]) -> M:
        return expect(await self.receive(), kind)

    def keep_alive(
        self,
        interval: float,
        beats: int = limits.MISSED_BEATS,
        beat: Callable[[], Message] = Beat,
        on_silence: Callable[[str], None] | None = None,
        phase: float = 1,
    ) -> None:
        """Send a beat every `interval`. Once the peer has missed `beats` of its own, the default is to cut the link."""
        loop = asyncio.get_running_loop()
        due = loop.time() + phase * interval

        def tick() -> None:
            nonlocal due
            # In its old phase, or one stall would leave a whole fleet's beats in a heap for good.
            due += interval * (1 + round((loop.time() - due) / interval))
            self._timer = loop.call_at(due, tick)
            self._missed += 1
            if self._missed > beats:
                (on_silence or self.cut)(f"it was silent for {beats} heartbeats of {interval:g} s")
            else:
                self.send(beat())

        self.stop_beating()
        self._timer = loop.call_at(due, tick)

    def stop_beating(self) -> None:
        if self._timer:
            self._timer.cancel()

    def cut(self, why: str) -> None:
        self.why_closed = why
        self.stop_beating()
        self._abort()


class SocketLink(Link):
    """Messages as frames on a stream socket."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, protocol: MessageTable = LEASE_PROTOCOL
    ) -> None:
        super().__init__(protocol)
        self._reader = reader
        self._writer = writer

    @staticmethod
    async def over(sock: socket.socket, protocol: MessageTable = LEASE_PROTOCOL) -> "SocketLink":
        reader, writer = await asyncio.open_connection(sock=sock)
        return SocketLink(reader, writer, protocol)

    @staticmethod
    async def to_pinned(sock: socket.socket, pin: str) -> "SocketLink":
        reader, writer = await asyncio.open_connection(sock=sock, ssl=tls.pinning(), server_hostname="")
        try:
            tls.check_pin(writer.get_extra_info("ssl_object"), pin)
        except AuthError:
            writer.transport.abort()
            raise
        return SocketLink(reader, writer)

    @staticmethod
    async def accepting(sock: socket.socket, context: ssl.SSLContext) -> "SocketLink":
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), sock, ssl=context
        )
        return SocketLink(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    @property
    def unsent(self) -> int:
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    def _write(self, body: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(MESSAGE, body))

    async def _read(self) -> bytes | None:
        try:
            size = message_size(await self._reader.readexactly(HEADER.size), limits.CONTROL_MESSAGE_BYTES)
            return await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, OSError):
            return None

    def _abort(self) -> None:
        self._writer.transport.abort()

    def end_writing(self) -> None:
        with contextlib.suppress(OSError):  # the peer has closed already
            self._writer.write_eof()

    def close(self) -> None:
        """Close once what was sent has left, or the peer has had its chance to read it."""
        self.stop_beating()
        if self.unsent:
            asyncio.get_running_loop().call_later(limits.HANDSHAKE_SECONDS, self._abort)
        self._writer.close()
