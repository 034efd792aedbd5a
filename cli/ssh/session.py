"""An SSH session: a shell, a command or SFTP, as a command of the lease."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import asyncssh
from asyncssh.constants import EXTENDED_DATA_STDERR

from ...client.internal import Calls
from ...common.errors import FleetError
from ...common.net.pumping import StreamEnd, pump_and_end
from ...common.net.stream import StreamConnection
from ...common.tasks import Tasks
from ...common.wire.features import SFTP, STREAMS
from ...common.wire.streams import BYTES, NO_MORE_BYTES, CommandEnded, Resize, RunCommand, SignalCommand, Terminal
from ..leasing.task import USERS_SHELL
from .channels import ChannelEnd

_FAILED = 255  # as ssh exits for a fault that is not the command's
_HANG_UP_SECONDS = 0.5


class CommandChannel(ChannelEnd, asyncssh.SSHServerSession[bytes]):
    """An SSH channel that runs a command, a shell or a subsystem on the device.

    `agent_socket` gives the path on the device at which the client's agent is reached.
    """

    def __init__(self, calls: Calls, tasks: Tasks, agent_socket: Callable[[], Awaitable[str]]) -> None:
        super().__init__()
        self._calls = calls
        self._tasks = tasks
        self._agent_socket = agent_socket
        self._id, self._ending = calls.lease.streams.new_command()
        self._is_running = self._is_output_closed = False
        self._early: list[Resize | SignalCommand] = []  # orders for a command that the worker does not know yet

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        # asyncssh finds a request's handler by this name, and has none of its own for it.
        chan._process_eow_at_openssh_dot_com_request = self._note_closed_output

    def _note_closed_output(self, _packet: object) -> bool:
        self._is_output_closed = True
        return True

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def session_started(self) -> None:
        self._tasks.start(self._serve())

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._order(Resize(self._id, Terminal(height, width)))

    def signal_received(self, signal: str) -> None:
        self._order(SignalCommand(self._id, f"SIG{signal}"))

    def _order(self, order: Resize | SignalCommand) -> None:
        if self._is_running:
            self._calls.lease.send(order)
        else:
            self._early.append(order)

    async def _serve(self) -> None:
        try:
            stream, _ = await self._calls.lease.streams.open(await self._request())
            with contextlib.closing(stream):
                self._is_running = True
                for order in self._early:
                    self._order(order)
                ended = await self._follow(stream)
        except FleetError as error:
            with contextlib.suppress(OSError):
                line_end = "\r\n" if self.channel.get_terminal_type() is not None else "\n"
                self.channel.write_stderr(f"fleetrpc: {error}{line_end}".encode(errors="replace"))
            return self.channel.exit(_FAILED)
        if ended and ended.signal:
            return self.channel.exit_with_signal(ended.signal.removeprefix("SIG"))
        return self.channel.exit(ended.returncode if ended else _FAILED)

    async def _request(self) -> RunCommand:
        channel: Any = self.channel
        self._calls.require(STREAMS, "ssh")
        variables: dict[bytes, bytes] = dict(channel.get_environment_bytes())
        request = RunCommand(self._id, [b"sh", b"-c", USERS_SHELL.encode(), b"sh"], ends_with_program=False)
        if channel.get_subsystem():
            self._calls.require(SFTP, "sftp, and scp without -O")
            request.is_sftp = True
        elif (command := channel.get_command()) is not None:
            request.args += [b"-c", command.encode()]
        if (kind := channel.get_terminal_type()) is not None:
            columns, rows, *_ = channel.get_terminal_size()
            request.terminal, request.ends_with_program = Terminal(rows, columns), True
            variables[b"TERM"] = kind.encode()
        if channel.get_agent_path():
            variables[b"SSH_AUTH_SOCK"] = (await self._agent_socket()).encode()
        request.env = [name + b"=" + value for name, value in variables.items()]
        return request

    async def _follow(self, stream: StreamConnection) -> CommandEnded | None:
        """Returns the command's end once all of its output has been passed on, or None if the client has left."""

        async def feed() -> None:
            with contextlib.suppress(OSError):
                await pump_and_end(self, StreamEnd(stream))

        feeding, delivering = asyncio.create_task(feed()), asyncio.create_task(self._deliver(stream))
        leaving = asyncio.create_task(self.is_lost.wait())
        try:
            await asyncio.wait([leaving, delivering], return_when=asyncio.FIRST_COMPLETED)
            return delivering.result() if delivering.done() else None
        finally:
            for task in feeding, delivering, leaving:
                task.cancel()
            if not self._ending.done():  # the worker does not see the stream close while it waits to write input
                self._order(SignalCommand(self._id, "SIGHUP", _HANG_UP_SECONDS))

    async def _deliver(self, stream: StreamConnection) -> CommandEnded:
        try:
            while (received := await stream.receive())[0] != NO_MORE_BYTES:
                if self._is_output_closed and received[0] == BYTES and received[1]:
                    self._order(SignalCommand(self._id, "SIGPIPE"))
                    continue
                with contextlib.suppress(BrokenPipeError):  # the client has left, which `_follow` notices
                    await self.write(received[1], None if received[0] == BYTES else EXTENDED_DATA_STDERR)
                await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
        except OSError as error:
            cause = await self._calls.lease.streams.cause_of(error)
            raise (self._ending.exception() if self._ending.done() else None) or cause from None
        return await asyncio.wrap_future(self._ending)  # no EOF before it, on which ssh would close without the code
