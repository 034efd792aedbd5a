"""The streams of one attachment. They are opened on the background loop, and end when the attachment does."""

import asyncio
import contextlib
import itertools
import socket
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError

from ...common.errors import FleetError, RefusedError, WorkerLostError
from ...common.net.nonblocking import NonBlocking
from ...common.net.sockets import explain
from ...common.net.stream import StreamConnection
from ...common.net.tcp import hang_up
from ...common.wire.control import expect
from ...common.wire.lease import Ended
from ...common.wire.schema import Message
from ...common.wire.streams import CommandEnded, CommandLost, Opened

StreamOpener = Callable[[], Awaitable[socket.socket]]

_OPENING_AT_ONCE = 32  # well under the number of unknown connections that a worker allows
_CAUSE_SECONDS = 2.0  # for the lease channel to say why a stream broke


class Streams:
    def __init__(self, opener: StreamOpener, worker: str) -> None:
        self._opener = opener
        self._worker = worker
        self._sockets = weakref.WeakSet[socket.socket]()
        self._commands = weakref.WeakValueDictionary[int, Future[CommandEnded]]()
        self._numbers = itertools.count(1)
        self._opening = asyncio.Semaphore(_OPENING_AT_ONCE)
        self._ended = asyncio.Future[Ended]()

    async def open(self, request: Message, waiting: type[NonBlocking] = NonBlocking) -> tuple[StreamConnection, Opened]:
        """Open a stream and send its request. `waiting` is how the stream will wait once it is open."""
        try:
            self._check_attached()
            async with self._opening:
                stream = StreamConnection(await self._opener())
        except FleetError as error:
            raise await self.cause_of(error) from None
        try:
            self._sockets.add(stream.socket)
            self._check_attached()
            await stream.send_message(request)
            opened = expect(await stream.receive_message(), Opened)
        except BaseException as error:
            stream.close()
            if isinstance(error, OSError) and not isinstance(error, FleetError):
                raise await self.cause_of(error) from None
            if isinstance(error, RefusedError):  # its ticket is refused once it has ended, which may not be known yet
                await asyncio.wait([self._ended], timeout=_CAUSE_SECONDS)
                self._check_attached()
            if isinstance(error, FleetError):
                error.worker = self._worker
            raise
        return StreamConnection(stream.socket, waiting), opened

    async def cause_of(self, symptom: Exception) -> FleetError:
        """The error for a stream that broke."""
        await asyncio.wait([self._ended], timeout=_CAUSE_SECONDS)
        if self._ended.done():
            return self._ended.result().exception(self._worker)
        why = symptom.message if isinstance(symptom, FleetError) else explain(symptom)
        return WorkerLostError(f"a stream's connection broke: {why}", worker=self._worker)

    def new_command(self) -> tuple[int, Future[CommandEnded]]:
        """Gives its id, and what will hold its end."""
        number = next(self._numbers)
        ending = self._commands[number] = Future[CommandEnded]()
        ending.set_running_or_notify_cancel()  # so that a wait for it can be cancelled alone
        return number, ending

    def command_ended(self, ended: CommandEnded) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):  # its stream has been dropped, or has failed
            self._commands.pop(ended.command).set_result(ended)

    def command_lost(self, lost: CommandLost) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):
            self._commands.pop(lost.command).set_exception(lost.cause.exception(self._worker))

    def cut(self) -> None:
        for sock in list(self._sockets):
            hang_up(sock)

    def end(self, cause: Ended) -> None:
        self._ended.set_result(cause)
        self.cut()
        for ending in list(self._commands.values()):
            with contextlib.suppress(InvalidStateError):
                ending.set_exception(cause.exception(self._worker))

    def _check_attached(self) -> None:
        if self._ended.done():
            raise self._ended.result().exception(self._worker)
