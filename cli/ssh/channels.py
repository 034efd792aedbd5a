"""An SSH channel as something to read and write, and carrying one over a stream."""

import asyncio
import contextlib
from collections import deque
from typing import Any

import asyncssh

from ...client.internal import Calls
from ...common.net.stream import StreamConnection
from ...common.wire.streams import BYTES, NO_MORE_BYTES

_UNREAD_PIECES = 16


class ChannelEnd(asyncssh.SSHTCPSession[bytes]):
    """asyncssh calls the plain methods. A slow reader, on either side, holds its sender back."""

    channel: Any

    def __init__(self) -> None:
        self.is_made, self.is_lost = asyncio.Event(), asyncio.Event()
        self._unread = deque[bytes]()
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_room.set()

    def connection_made(self, chan: Any) -> None:
        self.channel = chan
        self.is_made.set()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._unread.append(data)
        self._has_news.set()
        if len(self._unread) > _UNREAD_PIECES:
            self.channel.pause_reading()

    def eof_received(self) -> bool:
        self.data_received(b"", None)
        return True  # the other direction stays open

    def connection_lost(self, exc: Exception | None) -> None:
        for event in self.is_lost, self._has_news, self._has_room:
            event.set()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    async def read(self) -> bytes:
        """Returns the next bytes, or none at their true end. Raises if the channel is closed before that."""
        while not self._unread:
            if self.is_lost.is_set():
                raise ConnectionError("the channel was closed")
            self._has_news.clear()
            self.channel.resume_reading()
            await self._has_news.wait()
        return self._unread.popleft()

    async def write(self, data: bytes, datatype: int | None = None) -> None:
        self.channel.write(data, datatype)
        await self._has_room.wait()
        await asyncio.sleep(0)  # neither reading nor writing yields while it has work, and heartbeats must run

    async def pass_input_to(self, stream: StreamConnection) -> None:
        """A failure to send is left for the stream's reader to notice, since a reply may still be on its way."""
        while True:
            data = await self.read()
            try:
                await stream.send(BYTES if data else NO_MORE_BYTES, data)
            except OSError:
                return
            if not data:
                return


async def carry(end: ChannelEnd, stream: StreamConnection, calls: Calls) -> None:
    """Carry a connection until both of its directions have ended, or either side has broken it off."""

    async def inward() -> None:
        try:
            while (received := await stream.receive())[0] == BYTES:
                with contextlib.suppress(BrokenPipeError):  # the channel is closed, which `leaving` notices
                    await end.write(received[1])
        except OSError as error:
            await calls.lease.streams.cause_of(error)  # which waits for the worker to say that the lease has ended
            if calls.lease.ended:  # ssh takes a closed channel for a success, so it must be disconnected instead
                await end.is_lost.wait()
            raise
        end.channel.write_eof()

    async def both_ways() -> None:
        with contextlib.suppress(OSError):
            await asyncio.gather(*directions)

    await end.is_made.wait()
    directions = asyncio.create_task(inward()), asyncio.create_task(end.pass_input_to(stream))
    carrying, leaving = asyncio.create_task(both_ways()), asyncio.create_task(end.is_lost.wait())
    try:
        await asyncio.wait([carrying, leaving], return_when=asyncio.FIRST_COMPLETED)
        if end.is_lost.is_set():
            await asyncio.wait([directions[1]])  # for what came before the close
    finally:
        for task in *directions, carrying, leaving:
            task.cancel()
        end.channel.close()
