"""What fleetrpc sends in binary WebSocket messages: control messages, and the bytes of a relayed connection."""

import asyncio
import contextlib
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from ..backports import timeout
from ..wire.protocols import TRACKER_PROTOCOL
from .link import Link
from .pumping import End, SocketEnd, splice

_GOODBYE_SECONDS = 1.0


class WebSocket(ABC):
    """Either end of one. Every failure is an OSError."""

    @abstractmethod
    async def read(self) -> bytes:
        """Returns the next message. It is empty once the WebSocket has closed, or has brought text."""

    @abstractmethod
    async def write(self, data: bytes, /) -> None: ...

    @abstractmethod
    async def pong(self) -> None: ...

    @abstractmethod
    async def say_goodbye(self) -> None:
        """Send the closing frame, and wait for the peer's."""

    @abstractmethod
    def abort(self) -> None: ...

    async def close(self, seconds: float) -> None:
        """Give the peer this long to read what was sent and to answer the closing frame, and then abort."""
        try:
            with contextlib.suppress(asyncio.TimeoutError, OSError):
                async with timeout(seconds):
                    await self.say_goodbye()
        finally:
            self.abort()


async def relay(
    one: socket.socket | WebSocket,
    other: socket.socket | WebSocket,
    count: Callable[[int], None] = lambda _: None,
    keep_alive: float = 5.0,
) -> None:
    """Carry bytes both ways, until those of either side end. A WebSocket gets a frame every `keep_alive` seconds."""
    beats = [asyncio.create_task(_beat(each, keep_alive)) for each in (one, other) if isinstance(each, WebSocket)]
    try:
        await splice(end_of(one), end_of(other), count)
    finally:
        for beat in beats:
            beat.cancel()


def end_of(connection: socket.socket | WebSocket) -> End:
    return connection if isinstance(connection, WebSocket) else SocketEnd(connection)


async def _beat(websocket: WebSocket, seconds: float) -> None:
    """Keep NATs and proxies from forgetting a connection. Unlike a ping, a pong asks nothing of a busy peer."""
    with contextlib.suppress(OSError):
        while True:
            await asyncio.sleep(seconds)
            await websocket.pong()


class WebSocketLink(Link):
    def __init__(self, websocket: WebSocket) -> None:
        super().__init__(TRACKER_PROTOCOL)
        self._websocket = websocket
        self._waiting: deque[bytes] = deque()
        self._unsent = 0
        self._sender: asyncio.Task[None] | None = None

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
                await self._websocket.write(body)
        self._sender = None

    async def _read(self) -> bytes | None:
        try:
            return await self._websocket.read() or None
        except OSError:
            return None

    def _abort(self) -> None:
        self._websocket.abort()

    async def close(self) -> None:
        self.stop_beating()
        try:
            if self._sender:
                await asyncio.wait([self._sender], timeout=_GOODBYE_SECONDS)
            await self._websocket.close(_GOODBYE_SECONDS)
        finally:
            self._abort()
