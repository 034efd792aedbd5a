"""The end of a WebSocket that clients and workers have. The core of `websockets` keeps the protocol."""

import asyncio
from collections import deque
from collections.abc import Callable

from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side, State

from .. import limits
from .http import HttpConnection
from .websocket import WebSocket


class DialledWebSocket(WebSocket):
    """`connection` has just been upgraded, and `discard` closes it."""

    def __init__(self, connection: HttpConnection, discard: Callable[[HttpConnection], None]) -> None:
        self.local_host = connection.local_host
        self._connection = connection
        self._discard = discard
        self._protocol = Protocol(Side.CLIENT, max_size=limits.CONTROL_MESSAGE_BYTES)
        self._messages = deque[bytes]()
        self._fragments: list[bytes | bytearray | memoryview] = []
        self._reading = asyncio.Lock()  # since `say_goodbye` reads too
        self._take(connection.read_ahead)

    async def read(self) -> bytes:
        async with self._reading:
            while not self._messages:
                if not (data := await self._connection.read()):
                    return b""
                self._take(data)
            return self._messages[0] and self._messages.popleft()  # the end stays, for the next reader

    async def write(self, data: bytes) -> None:
        self._check_open()
        self._protocol.send_binary(data)
        self._flush()
        await self._connection.drain()

    async def pong(self) -> None:
        self._check_open()
        self._protocol.send_pong(b"")
        self._flush()

    async def say_goodbye(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(1000)
            self._flush()
        while await self.read():
            pass

    def abort(self) -> None:
        self._discard(self._connection)

    def _take(self, data: bytes) -> None:
        self._protocol.receive_data(data)
        self._flush()  # the answers to pings and to a closing frame
        for frame in self._protocol.events_received():
            assert isinstance(frame, Frame)
            if frame.opcode in (Opcode.BINARY, Opcode.CONT):
                self._fragments.append(frame.data)
                if frame.fin:
                    self._messages.append(b"".join(self._fragments))
                    self._fragments.clear()
            elif frame.opcode in (Opcode.TEXT, Opcode.CLOSE):
                self._messages.append(b"")
        if self._protocol.parser_exc:
            self._messages.append(b"")

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._connection.write(data)

    def _check_open(self) -> None:
        if self._protocol.state is not State.OPEN:
            raise ConnectionError("the WebSocket is closed")
