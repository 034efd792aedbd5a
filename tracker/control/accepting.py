"""The tracker's end of a WebSocket."""

import contextlib
import socket
from typing import Any

from aiohttp import WSMsgType, web

from ...common import limits
from ...common.net.websocket import WebSocket


class AcceptedWebSocket(WebSocket):
    """Its handler must return `response`."""

    def __init__(self, response: web.WebSocketResponse) -> None:
        self.response = response
        self._socket: Any = response.get_extra_info("socket")

    async def read(self) -> bytes:
        message = await self.response.receive()
        return message.data if message.type is WSMsgType.BINARY else b""

    async def write(self, data: bytes) -> None:
        await self.response.send_bytes(data)

    async def pong(self) -> None:
        await self.response.pong()

    async def say_goodbye(self) -> None:
        await self.response.close()

    def abort(self) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


async def accept_websocket(request: web.Request) -> AcceptedWebSocket:
    """Accept one. On closing it waits long for its peer, who may be slow to read the end of a relayed stream."""
    response = web.WebSocketResponse(
        compress=False, max_msg_size=limits.CONTROL_MESSAGE_BYTES, timeout=limits.STALLED_READER_SECONDS
    )
    await response.prepare(request)
    return AcceptedWebSocket(response)
