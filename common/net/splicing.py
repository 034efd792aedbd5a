"""Joining two connections. Nothing is read until the last piece is written, so memory is constant."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from aiohttp import ClientWebSocketResponse, WSMsgType

from .. import limits
from .tcp import acknowledge_now

if TYPE_CHECKING:
    from aiohttp.web import WebSocketResponse

End: TypeAlias = "socket.socket | ClientWebSocketResponse | WebSocketResponse"

_PIECE_BYTES = 256 * limits.KIB


async def splice(one: End, other: End, count: Callable[[int], None] = lambda _: None, keep_alive: float = 5.0) -> None:
    """Carry bytes both ways until either side's stream ends. A WebSocket gets a frame every `keep_alive` seconds."""
    directions = [asyncio.create_task(_carry(one, other, count)), asyncio.create_task(_carry(other, one, count))]
    websockets = [end for end in (one, other) if not isinstance(end, socket.socket)]
    tasks = directions + [asyncio.create_task(_keep_alive(each, keep_alive)) for each in websockets]
    try:
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _keep_alive(websocket: "ClientWebSocketResponse | WebSocketResponse", seconds: float) -> None:
    """NATs and proxies forget a silent connection. A pong needs no answer, which a side that is held up would owe."""
    with contextlib.suppress(OSError):
        while True:
            await asyncio.sleep(seconds)
            await websocket.pong()


async def _carry(source: End, sink: End, count: Callable[[int], None]) -> None:
    with contextlib.suppress(OSError):
        while piece := await _read(source):
            count(len(piece))
            with contextlib.suppress(OSError):  # the sink's last words may still be on their way back
                await write(sink, piece)
            await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run


async def _read(source: End) -> bytes:
    if isinstance(source, socket.socket):
        piece = await asyncio.get_running_loop().sock_recv(source, _PIECE_BYTES)
        acknowledge_now(source)
        return piece
    message = await source.receive()
    return message.data if message.type is WSMsgType.BINARY else b""


async def write(sink: End, piece: bytes) -> None:
    if isinstance(sink, socket.socket):
        await asyncio.get_running_loop().sock_sendall(sink, piece)
    else:
        await sink.send_bytes(piece)
