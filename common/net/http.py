"""HTTP/1.1 connections to one server. h11 keeps the protocol, and this file adds waiting, time limits and reuse.

A whole HTTP client would do the same, but importing one takes a third of a short command's time.
"""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterable

import h11

from .. import limits
from ..backports import timeout
from ..errors import SessionClosedError, UnreachableError
from .addresses import Address
from .dialling import dial
from .sockets import explain
from .stream import PIECE_BYTES

_CONNECT_SECONDS = 5.0
_SILENCE_SECONDS = 30.0
_IDLE_SECONDS = 15.0  # less than servers and proxies wait before they close a connection
_REPEATABLE_METHODS = {b"GET", b"PUT", b"DELETE"}

Head = h11.Response | h11.InformationalResponse


class StalledError(Exception):
    """The server has stopped taking a request's body."""


class HttpConnection:
    """Its failures are ConnectionErrors and time-outs, so that callers can tell them from those of their own files."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.CLIENT)

    @property
    def local_host(self) -> str:
        return self._writer.get_extra_info("sockname", ("",))[0]

    @property
    def is_open(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    @property
    def read_ahead(self) -> bytes:
        """What came after the answer that changed the protocol."""
        return self._http.trailing_data[0]

    async def ask(self, request: h11.Request, body: Iterable[bytes]) -> Head:
        """Send a request, and return the head of its answer. A refusal may come before the whole body has been sent."""
        sending, answer = asyncio.create_task(self._send(request, body)), asyncio.create_task(self._receive_head())
        try:
            await asyncio.wait([sending, answer], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
            async with timeout(_SILENCE_SECONDS):
                return await answer
        finally:
            for task in sending, answer:
                if task.done() and not task.cancelled():
                    task.exception()  # or asyncio would log it as unseen
                task.cancel()

    async def body(self) -> AsyncIterator[bytes]:
        """Yields the pieces of the answer's body. One that is cut short raises."""
        while True:
            async with timeout(_SILENCE_SECONDS):
                event = await self._receive()
            if not isinstance(event, h11.Data):
                return
            yield event.data

    def prepare_for_next(self) -> bool:
        """Returns whether the connection can take another request."""
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
            return True
        return False

    async def read(self) -> bytes:
        try:
            return await self._reader.read(PIECE_BYTES)
        except OSError as error:
            raise ConnectionError(explain(error)) from None

    def write(self, data: bytes) -> None:
        if data and not self._writer.is_closing():
            self._writer.write(data)

    async def drain(self) -> None:
        await self._writer.drain()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def _send(self, request: h11.Request, body: Iterable[bytes]) -> None:
        unsent = self._http.send(request)  # which goes in one packet with a short body
        for piece in body:
            self.write(unsent + self._http.send(h11.Data(piece)))
            unsent = b""
            try:
                async with timeout(limits.STALL_SECONDS):
                    await self.drain()
            except asyncio.TimeoutError:
                raise StalledError from None
            except OSError:
                return  # the reader reports the loss
            await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
        self.write(unsent + self._http.send(h11.EndOfMessage()))

    async def _receive_head(self) -> Head:
        while True:
            event = await self._receive()
            if isinstance(event, h11.Response) or (
                isinstance(event, h11.InformationalResponse) and event.status_code == 101
            ):
                return event

    async def _receive(self) -> object:
        has_ended = False
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                data = await self.read()
                has_ended = not data
                self._http.receive_data(data)
        except h11.RemoteProtocolError:
            raise ConnectionError("it closed the connection" if has_ended else "its answer is not HTTP") from None
        return event


class ConnectionPool:
    def __init__(self, address: Address, context: ssl.SSLContext | None) -> None:
        self._address = address
        self._context = context
        self._is_closed = False
        self._all: set[HttpConnection] = set()
        self.idle: dict[HttpConnection, asyncio.TimerHandle] = {}  # each with the timer that closes it

    async def connect(self) -> HttpConnection:
        """Returns a new connection, which stays the caller's until it is discarded or the pool closes."""
        self._check_open()
        try:
            sock = await dial([self._address], _CONNECT_SECONDS)
        except UnreachableError as error:
            raise ConnectionError(error.message) from None
        name = self._address.host.rstrip(".") if self._context else None
        try:
            async with timeout(_CONNECT_SECONDS):
                streams = await asyncio.open_connection(
                    sock=sock, ssl=self._context, server_hostname=name, limit=PIECE_BYTES
                )
        except (ssl.SSLError, asyncio.TimeoutError):
            raise
        except OSError as error:
            raise ConnectionError(explain(error)) from None
        self._all.add(connection := HttpConnection(*streams))
        if self._is_closed:
            self.discard(connection)
        self._check_open()
        return connection

    @contextlib.asynccontextmanager
    async def exchange(
        self, request: h11.Request, body: Iterable[bytes]
    ) -> AsyncGenerator[tuple[Head, AsyncIterator[bytes]]]:
        """Yields the head and the body of a request's answer. `body` must be able to start again."""
        kept = self._take_idle()
        connection = kept or await self.connect()
        try:
            try:
                head = await connection.ask(request, body)
            except ConnectionError:
                if not (kept and request.method in _REPEATABLE_METHODS):
                    raise
                self.discard(connection)  # the server may have closed it just as the request went out
                connection = await self.connect()
                head = await connection.ask(request, body)
            yield head, connection.body()
        finally:
            if connection.prepare_for_next() and not self._is_closed:
                self.idle[connection] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.discard, connection)
            else:
                self.discard(connection)

    def discard(self, connection: HttpConnection) -> None:
        if timer := self.idle.pop(connection, None):
            timer.cancel()
        if connection in self._all:
            self._all.remove(connection)
            connection.abort()

    async def close(self) -> None:
        self._is_closed = True
        for connection in list(self._all):
            self.discard(connection)
        await asyncio.sleep(0)  # asyncio closes their sockets in its next turn

    def _take_idle(self) -> HttpConnection | None:
        while self.idle:
            connection, timer = self.idle.popitem()
            timer.cancel()
            if connection.is_open:
                return connection
            self.discard(connection)
        return None

    def _check_open(self) -> None:
        if self._is_closed:
            raise SessionClosedError("the connection to the tracker is closed; connect again")
