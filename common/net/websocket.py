"""Control messages as binary WebSocket messages."""

import asyncio
import contextlib
import socket
from collections import deque
from typing import TYPE_CHECKING, Any

from aiohttp import ClientWebSocketResponse, WSMsgType

from ..backports import timeout
from ..wire.protocols import TRACKER_PROTOCOL
from .link import Link

if TYPE_CHECKING:
    from aiohttp.web import WebSocketResponse

_GOODBYE_SECONDS = 1.0


class WebSocketLink(Link):
    def __init__(self, websocket: "ClientWebSocketResponse | WebSocketResponse") -> None:
        super().__init__(TRACKER_PROTOCOL)
        self._websocket = websocket
        self._socket: Any = websocket.get_extra_info("socket")
        self._waiting: deque[bytes] = deque()
        self._unsent = 0
        self._sender: asyncio.Task[None] | None = None

    @property
    def local_host(self) -> str:
        return self._websocket.get_extra_info("sockname", ("",))[0]

    @property
    def unsent(self) -> int:
        return self._unsent

    def _write(self, body: bytes) -> None:
        self._waiting.append(body)
        self._unsent += len(body)
        self._sender = self._sender or asyncio.create_task(self._send_waiting())

    async def _send_waiting(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports the loss
            while self._waiting:
                body = self._waiting.popleft()
                self._unsent -= len(body)
                await self._websocket.send_bytes(body)
        self._sender = None

    async def _read(self) -> bytes | None:
        try:
            message = await self._websocket.receive()
        except OSError:
            return None
        return message.data if message.type is WSMsgType.BINARY else None

    def _abort(self) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self.stop_beating()
        try:
            with contextlib.suppress(asyncio.TimeoutError, OSError):
                async with timeout(_GOODBYE_SECONDS):
                    if self._sender:
                        await self._sender
                    await self._websocket.close()
        finally:
            self._abort()
