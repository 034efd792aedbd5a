"""Joining two connections, in constant memory."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from .. import limits
from .tcp import acknowledge_now

_PIECE_BYTES = 256 * limits.KIB


async def splice(one: socket.socket, other: socket.socket, count: Callable[[int], None] = lambda _: None) -> None:
    """Carry bytes both ways until either side's stream ends."""
    directions = [asyncio.create_task(_carry(one, other, count)), asyncio.create_task(_carry(other, one, count))]
    try:
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for direction in directions:
            direction.cancel()
        await asyncio.wait(directions)


async def _carry(source: socket.socket, sink: socket.socket, count: Callable[[int], None]) -> None:
    loop, buffer = asyncio.get_running_loop(), memoryview(bytearray(_PIECE_BYTES))
    with contextlib.suppress(OSError):
        while size := await loop.sock_recv_into(source, buffer):
            acknowledge_now(source)
            count(size)
            with contextlib.suppress(OSError):  # the sink's last words may still be on their way back
                await loop.sock_sendall(sink, buffer[:size])
            await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
