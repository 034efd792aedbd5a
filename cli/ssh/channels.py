"""An SSH channel as something to read and write, and carrying one over a stream."""

import asyncio
import contextlib
from collections import deque
from typing import Any

import asyncssh

from ...client.internal import Calls
from ...common.net.pumping import StreamEnd, discard, pump, pump_and_end
from ...common.net.stream import StreamConnection

_UNREAD_PIECES = 16


class ChannelEnd(asyncssh.SSHTCPSession[bytes]):
    """An SSH channel that can be read and written with `await`.

    asyncssh calls the methods that are not coroutines. A slow reader, on either side, holds its sender back.
    """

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

    async def end_writing(self) -> None:
        self.channel.write_eof()


async def carry(end: ChannelEnd, stream: StreamConnection, calls: Calls) -> None:
    """Carry a connection until both of its directions have ended, or either side has broken it off."""
    device = StreamEnd(stream)

    async def from_device() -> None:
        try:
            if await pump(device, end):
                await end.end_writing()
            else:  # ssh has closed the channel, and the device may take its last bytes only once it can write again
                await discard(device)
        except OSError as error:
            await calls.lease.streams.cause_of(error)  # which waits for the worker to say that the lease has ended
            if calls.lease.ended:  # ssh takes a closed channel for a success, so it must be disconnected instead
                await end.is_lost.wait()
            raise

    async def both_ways() -> None:
        with contextlib.suppress(OSError):
            await asyncio.gather(receiving, sending)

    await end.is_made.wait()
    receiving, sending = asyncio.create_task(from_device()), asyncio.create_task(pump_and_end(end, device))
    carrying, leaving = asyncio.create_task(both_ways()), asyncio.create_task(end.is_lost.wait())
    try:
        await asyncio.wait([carrying, leaving], return_when=asyncio.FIRST_COMPLETED)
        if end.is_lost.is_set():
            await asyncio.wait([sending])  # what ssh sent before it closed the channel must still reach the device
    finally:
        for task in receiving, sending, carrying, leaving:
            task.cancel()
        end.channel.close()
