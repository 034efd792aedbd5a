"""A lease's way to the board's console and switches: for its holder's streams, and for its programs on this host."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from ....common import limits
from ....common.errors import FleetError, ProtocolError, RefusedError
from ....common.net.stream import StreamConnection
from ....common.tasks import Tasks, in_daemon_thread, repeat
from ....common.wire.control import Failure
from ....common.wire.schema import Message
from ....common.wire.streams import BYTES, NO_MORE_BYTES, BorrowConsole, OpenConsole, Opened, RunAction, SwitchPower
from ...settings import WorkerSettings
from ..lease.terms import Lease
from .console import Console
from .power import Switches
from .rfc2217 import Rfc2217

_LINES_SECONDS = 0.1  # between looks at the lines that the board sets
_CONNECTIONS = 64  # of programs, which the supervisor's other work must not run out of descriptors for


class BoardAccess:
    def __init__(self, settings: WorkerSettings, switches: Switches, lease: Lease) -> None:
        self.console = Console(settings.console, settings.baud) if settings.console else None
        self._baud = settings.baud
        self._switches = switches
        self._lease = lease
        self._tasks = Tasks()

    def accept_programs(self, server: socket.socket) -> None:
        """Take streams on a Unix socket, which only the lease's programs can reach."""

        async def accept() -> None:
            with server:
                while True:
                    await room.acquire()
                    self._tasks.start(serve((await asyncio.get_running_loop().sock_accept(server))[0]))

        async def serve(sock: socket.socket) -> None:
            with contextlib.closing(StreamConnection(sock)) as stream, contextlib.suppress(OSError):
                try:
                    await self.serve(stream, await stream.receive_message())
                except FleetError as error:
                    await stream.send_message(Failure.of(error))
                finally:
                    room.release()

        room = asyncio.Semaphore(_CONNECTIONS)
        server.setblocking(False)
        self._tasks.start(accept())

    async def close(self) -> None:
        await self._tasks.close()
        if self.console:
            await self.console.end()

    async def serve(self, stream: StreamConnection, request: Message) -> None:
        match request:
            case SwitchPower():
                await stream.send_message(Opened(failure=await self._switches.switch(request.action, self._lease)))
            case RunAction():
                await stream.send_message(Opened(failure=await self._switches.act(request.name, self._lease)))
            case OpenConsole() if self.console:
                await self._carry(stream, request, self.console)
            case BorrowConsole() if self.console:
                async with self.console.lent():
                    await stream.send_message(Opened())
                    await stream.receive()
                await stream.send(NO_MORE_BYTES)
            case OpenConsole() | BorrowConsole():
                raise RefusedError("it has no --console")
            case _:
                raise ProtocolError("this worker has no such kind of stream")

    async def _carry(self, stream: StreamConnection, request: OpenConsole, console: Console) -> None:
        """Carry the console both ways, until the client has no more to send."""

        async def send(data: bytes) -> None:
            async with sending_frame:
                with contextlib.suppress(OSError):  # the reader notices
                    await stream.send(BYTES, data)

        async def send_output() -> None:
            async for piece in output:
                await send(Rfc2217.escape(piece) if request.is_rfc2217 else piece)

        output, sending_frame = console.follow(history=request.history), asyncio.Lock()
        await stream.send_message(Opened(failure=console.trouble))
        if request.last_bytes is not None:
            await send(console.last(min(request.last_bytes, limits.MIB)))
            return await stream.send(NO_MORE_BYTES)
        tasks = Tasks()
        try:
            write = self._speak_rfc2217(console, send, tasks) if request.is_rfc2217 else console.write
            tasks.start(send_output())
            with contextlib.suppress(OSError):
                while (received := await stream.receive())[0] == BYTES:
                    await write(received[1])
                async with sending_frame:
                    await stream.send(NO_MORE_BYTES)
        finally:
            tasks.cancel()
        return None

    def _speak_rfc2217(
        self, console: Console, send: Callable[[bytes], Awaitable[None]], tasks: Tasks
    ) -> Callable[[bytes], Awaitable[None]]:
        """Returns the function that takes the client's bytes."""

        async def send_answers() -> None:
            while True:
                await send(await answers.get())

        async def receive(data: bytes) -> None:
            try:
                await in_daemon_thread(lambda: protocol.receive(data))
            except Exception as error:  # the protocol has no way to refuse a change of a line, or nonsense
                raise ConnectionError(error) from None

        loop, answers = asyncio.get_running_loop(), asyncio.Queue[bytes]()
        protocol = Rfc2217(console.port, self._baud, lambda data: loop.call_soon_threadsafe(answers.put_nowait, data))
        tasks.start(send_answers())
        tasks.start(repeat(lambda: in_daemon_thread(protocol.report_lines), lambda: _LINES_SECONDS))
        return receive
