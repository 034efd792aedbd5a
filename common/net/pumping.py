"""Carrying bytes between two connections. Nothing is read until the last piece is written, so memory is constant."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Protocol

from ..wire.streams import BYTES, NO_MORE_BYTES
from .stream import PIECE_BYTES, StreamConnection
from .tcp import acknowledge_now, reset_on_close


class End(Protocol):
    """One of the two connections. Every failure is an OSError."""

    async def read(self) -> bytes:
        """Returns the next bytes, or none at their end."""
        ...

    async def write(self, data: bytes, /) -> None: ...


class HalfClosingEnd(End, Protocol):
    async def end_writing(self) -> None:
        """Tell the peer that no more bytes come. It can still send its own."""


class SocketEnd:
    """A socket's bytes, as they are."""

    def __init__(self, sock: socket.socket) -> None:
        self.connection = StreamConnection(sock)

    async def read(self) -> bytes:
        data = await self.connection.read(PIECE_BYTES)
        acknowledge_now(self.connection.socket)
        return data

    async def write(self, data: bytes) -> None:
        await self.connection.write(data)

    async def end_writing(self) -> None:
        self.connection.socket.shutdown(socket.SHUT_WR)


class StreamEnd:
    """The bytes in a stream's frames. Their end has a frame of its own, so a broken connection cannot pass for it."""

    def __init__(self, stream: StreamConnection) -> None:
        self._stream = stream

    async def read(self) -> bytes:
        while (received := await self._stream.receive())[0] == BYTES:
            if received[1]:
                return received[1]
        return b""

    async def write(self, data: bytes) -> None:
        await self._stream.send(BYTES, data)

    async def end_writing(self) -> None:
        await self._stream.send(NO_MORE_BYTES)


async def pump(source: End, sink: End, count: Callable[[int], None] = lambda _: None) -> bool:
    """Pass the source's bytes on. Returns True at their end, and False as soon as the sink takes no more.

    Only a failure to read is raised, since a sink that takes no more may still have a reply on its way.
    """
    while data := await source.read():
        count(len(data))
        try:
            await sink.write(data)
        except OSError:
            return False
        await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
    return True


async def discard(source: End) -> None:
    """Read the source to its end, so that its sender is not held up."""
    while await source.read():  # noqa: ASYNC110
        await asyncio.sleep(0)


async def pump_and_end(source: End, sink: HalfClosingEnd) -> None:
    """Pass the source's bytes on, and then their end."""
    if await pump(source, sink):
        with contextlib.suppress(OSError):
            await sink.end_writing()


async def splice(one: End, other: End, count: Callable[[int], None] = lambda _: None) -> None:
    """Carry bytes both ways, until those of either side end."""

    async def carry(source: End, sink: End) -> None:
        with contextlib.suppress(OSError):
            if not await pump(source, sink, count):
                await discard(source)  # the sink's last words may still be on their way back

    directions = asyncio.create_task(carry(one, other)), asyncio.create_task(carry(other, one))
    try:
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for direction in directions:
            direction.cancel()
        await asyncio.wait(directions)


async def bridge(stream: StreamConnection, sock: socket.socket) -> None:
    """Carry a plain connection over a stream until both directions have ended, and close it.

    After a failure it is reset, so that its peer cannot take what it got for the whole.
    """
    plain, framed = SocketEnd(sock), StreamEnd(stream)
    directions = asyncio.create_task(pump_and_end(plain, framed)), asyncio.create_task(pump_and_end(framed, plain))
    try:
        await asyncio.gather(*directions)
    except BaseException:
        reset_on_close(sock)
        raise
    finally:
        for direction in directions:
            direction.cancel()
        plain.connection.close()
