"""A TVM peer's connection to the tracker, which carries JSON with a count before it."""

import asyncio
import json
import socket
from collections.abc import Callable
from typing import Any, cast

from ...common import limits
from ...common.errors import FleetError, ProtocolError
from ...common.net.tcp import acknowledge_now
from ...common.tasks import settle
from ...common.wire import tvm

# Small, so that a peer that never pauses cannot have the loop to itself.
_READ_BUFFER = memoryview(bytearray(4 * limits.KIB))
# The C++ and Java servers search the raw text for their key, so nothing may be escaped needlessly.
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class Connection(asyncio.BufferedProtocol):
    """`answer` is given each message's code and arguments. What it gives back is sent, unless that is `None`."""

    def __init__(self, sock: socket.socket, answer: Callable[[Any, list[Any]], Any]) -> None:
        self._socket = sock
        self._answer = answer
        self._unread = bytearray()
        self._ended = asyncio.Future[FleetError | None]()

    async def run(self) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, self._socket)
        try:
            if error := await self._ended:
                raise error
        finally:
            self._transport.abort()

    def send(self, message: Any) -> None:
        if not self._transport.is_closing():
            self._transport.write(tvm.counted(_to_json(message)))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._transport.write(tvm.TRACKER_MAGIC)

    def connection_lost(self, exc: Exception | None) -> None:
        settle(self._ended, None)

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()
        asyncio.get_running_loop().call_soon(self.buffer_updated, 0)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._unread += _READ_BUFFER[:nbytes]
        try:
            while self._transport.is_reading() and self._unread and (message := self._next_message()):
                if (answer := self._answer(*message)) is not None:
                    self.send(answer)
        except FleetError as error:
            settle(self._ended, error)
            self._transport.close()

    def _next_message(self) -> tuple[Any, list[Any]] | None:
        unread, start = self._unread, tvm.INTEGER.size
        if len(unread) < start or len(unread) < (end := start + tvm.count_in(unread, limits.CONTROL_MESSAGE_BYTES)):
            return acknowledge_now(self._socket)
        text = unread[start:end]
        del unread[:end]
        try:
            code, *arguments = json.loads(text.decode())
        except (ValueError, TypeError, RecursionError):
            raise ProtocolError("its message is not a JSON list in UTF-8") from None
        return code, arguments
