"""Control messages as binary WebSocket messages."""

import asyncio
import contextlib
import socket
import struct
from collections import deque
from typing import TYPE_CHECKING, Any

from aiohttp import ClientWebSocketResponse, WSMsgType

from ..backports import timeout
from ..wire.protocols import TRACKER_PROTOCOL
from .link import Link

if TYPE_CHECKING:
    from aiohttp.web import WebSocketResponse

_GOODBYE_SECONDS = 1.0
_BINARY_FRAME = 0x82  # RFC 6455, section 5.2


class WebSocketLink(Link):
    def __init__(self, websocket: "ClientWebSocketResponse | WebSocketResponse") -> None:
        super().__init__(TRACKER_PROTOCOL)
        self._websocket = websocket
        self._socket: Any = websocket.get_extra_info("socket")
        self._outbox: deque[bytes] = deque()
        self._unsent = 0
        self._sender: asyncio.Task[None] | None = None

    @property
    def local_host(self) -> str:
        return self._websocket.get_extra_info("sockname", ("",))[0]

    @property
    def unsent(self) -> int:
        return self._unsent

    def _write(self, body: bytes) -> None:
        self._outbox.append(body)
        self._unsent += len(body)
        self._sender = self._sender or asyncio.create_task(self._send_outbox())

    async def _send_outbox(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports the loss
            while self._outbox:
                body = self._outbox.popleft()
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


class AcceptedLink(WebSocketLink):
    """A server's frames need no mask, so they go straight to the transport, which saves a task for each."""

    def __init__(self, websocket: "WebSocketResponse", transport: asyncio.Transport) -> None:
        super().__init__(websocket)
        self._transport = transport

    @property
    def unsent(self) -> int:
        return 0 if self._transport.is_closing() else self._transport.get_write_buffer_size()

    def _write(self, body: bytes) -> None:
        size = len(body)
        if size < 126:
            header = bytes((_BINARY_FRAME, size))
        else:
            header = (
                struct.pack(">BBH", _BINARY_FRAME, 126, size)
                if size < 2**16
                else struct.pack(">BBQ", _BINARY_FRAME, 127, size)
            )
        if not self._transport.is_closing():
            self._transport.write(header + body)
