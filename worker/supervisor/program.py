"""The one engine for commands: `run`, `popen`, `exec`, terminals and jobs.

The template starts each command, so that its sweep finds all that the command starts. The supervisor has the other ends
of the command's pipes or its terminal, and keeps its time limit.
"""

import asyncio
import contextlib
import fcntl
import functools
import io
import os
import signal
import socket
import struct
import sys
import termios
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...common import limits
from ...common.errors import CommandTimeoutError, FleetError, SessionCrashedError
from ...common.net.link import SocketLink
from ...common.net.nonblocking import NonBlocking
from ...common.net.stream import PIECE_BYTES
from ...common.system import processes
from ...common.tasks import Tasks
from ...common.wire.streams import BYTES, ERROR_BYTES, Opened, RunCommand, SignalCommand, Terminal
from .. import ipc
from ..host.namespaces import pid_inside
from .attaching.attachments import Attachments
from .process.session_process import SessionProcess
from .process.template_link import TemplateLink

Writer = Callable[[int, bytes], Awaitable[None]]

_LINGER_SECONDS = 1.0  # for the rest of a pipeline; a daemon may keep the pipes open for good
_END_AGAIN_SECONDS = 0.5
_STOPPING_SECONDS = 0.05  # for SIGSTOP to take effect
_SHELLS_SIGNAL_CODES = 128  # a shell exits with this plus the signal by which its program died
_ANSWER_SECONDS = 2.0  # for the template, once a command's time is up
_IUTF8 = 0o40000  # which `termios` lacks before Python 3.13
_END_OF_INPUT = b"\x04"  # Ctrl-D, since a terminal cannot be half closed


class Pipe:
    """The supervisor's end of a pipe or a terminal."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._io = NonBlocking(io.FileIO(descriptor))
        self._last_bytes: int | None = None  # that may still be read, once there is no more waiting

    async def read(self) -> bytes:
        """Returns the next bytes, or none at the end, which a terminal shows by an error."""
        with contextlib.suppress(OSError):
            return await self._io.read(self._read_now)
        return b""

    def stop_waiting(self) -> None:
        """Read only as much more as a pipe can hold by now."""
        self._last_bytes = limits.MIB
        self._io.wake_reader()

    async def write(self, data: bytes) -> None:
        """Write it all, but drop what the program no longer takes."""
        with contextlib.suppress(OSError):
            await self._io.write_all(functools.partial(os.write, self.descriptor), data)

    def close(self) -> None:
        self._io.close()

    def _read_now(self) -> bytes:
        if self._last_bytes is None:
            return os.read(self.descriptor, PIECE_BYTES)
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.descriptor, min(PIECE_BYTES, self._last_bytes))
            self._last_bytes -= len(data)
            return data
        return b""


class Program:
    """Call `start`, `pass_output_to`, `wait` and `drain_output` in this order, and in any case `close`."""

    _template: TemplateLink
    _write_output: Writer

    def __init__(self, command: RunCommand) -> None:
        self.command = command
        self._outputs: dict[int, Pipe] = {}  # by the kind of frame that carries each
        self._pumps: list[asyncio.Task[None]] = []
        self.has_timed_out = False
        self.is_ending = False  # it is being stopped, or has exited
        self.guarded_folder: str | None = None  # of which `why_cut_short` speaks
        self._half_written: list[str] | None = None  # there, when it got SIGTERM
        self._was_killed = False
        self._returncode: int | None = None
        self._input: Pipe | None = None
        self._last_input = b""
        self._starting: asyncio.Task[Opened] | None = None
        self._pid = 0
        self._has_exited = False
        self._tasks = Tasks()
        self._closing = contextlib.ExitStack()

    async def start(self, process: SessionProcess, attachments: Attachments) -> Opened:
        def check_lease() -> None:
            if cause := attachments.lease.cause:
                raise FleetError(cause.detail)

        check_lease()
        template = self._template = process.template_for_program()
        with contextlib.ExitStack() as passed:
            ours, theirs = socket.socketpair()
            passed.enter_context(theirs)
            self._reports = await SocketLink.over(ours, ipc.PROTOCOL)
            self._closing.callback(self._reports.close)
            open_terminal = process.view.open_terminal if process.view else os.openpty
            standard = (
                self._make_terminal(*open_terminal(), passed) if self.command.terminal else self._make_pipes(passed)
            )
            await template.pass_for_launch([theirs.fileno(), *standard], check_lease)
        command = self._with_surroundings(process)
        self._reports.send(ipc.Launch(command, _environment(command, process, attachments), *attachments.folders))
        self._starting = asyncio.create_task(self._await_start())
        seconds = self.command.timeout and self.command.timeout + _ANSWER_SECONDS
        if not await template.await_answer(self._starting, seconds):
            raise CommandTimeoutError("the command's time ran out before the worker's template process started it")
        try:
            opened = self._starting.result()
        except ConnectionError:
            raise SessionCrashedError(await self.why_lost()) from None
        if process.is_isolated:
            opened.pid = pid_inside(opened.pid) or opened.pid
        return opened

    async def _await_start(self) -> Opened:
        opened = await self._reports.expect(Opened)
        self._pid = opened.pid
        return opened

    async def wait(self) -> ipc.Finished:
        """Wait for its end. After a time-out, that of all it started too, since a shell dies before its programs."""
        finishing = asyncio.ensure_future(self._reports.expect(ipc.Finished))
        self._closing.callback(finishing.cancel)
        if not await self._template.await_answer(finishing, self.command.timeout):
            self.has_timed_out = True
            await self.terminate()
            await self._template.await_answer(finishing, _ANSWER_SECONDS)
        finished = finishing.result() if finishing.done() else ipc.Finished(-signal.SIGKILL)
        self._has_exited = self.is_ending = True
        self._returncode = finished.returncode
        return finished

    @property
    def why_cut_short(self) -> str | None:
        """Says why it may have left files in `guarded_folder` half written, if it may have."""
        code = self._returncode
        if code is None or self._was_killed:
            return "the command had to be killed"
        if 0 <= code <= _SHELLS_SIGNAL_CODES or self._half_written == []:
            return None
        if self._half_written:
            return f"the command was stopped while it wrote {os.path.basename(self._half_written[0])!r}"
        return None if code > _SHELLS_SIGNAL_CODES + signal.NSIG else "the command died by a signal"

    def pass_output_to(self, write: Writer) -> None:
        """`write` gets the kind of frame and each piece. An empty piece is the end of its kind."""

        async def pump(kind: int, pipe: Pipe) -> None:
            while data := await pipe.read():
                await write(kind, data)
                await asyncio.sleep(0)  # neither call yields while it has work, and heartbeats must run
            await write(kind, b"")

        self._write_output = write
        self._pumps = [self._tasks.start(pump(*each)) for each in self._outputs.items()]

    async def drain_output(self, note: str) -> None:
        """Pass on the rest of the output once the command has exited, and then a note on why it failed."""
        if self.command.ends_with_program:
            await asyncio.wait(self._pumps, timeout=_LINGER_SECONDS)
            for pipe in self._outputs.values():
                pipe.stop_waiting()
        await asyncio.wait(self._pumps)
        if note:
            kind = ERROR_BYTES if ERROR_BYTES in self._outputs else BYTES
            await self._write_output(kind, os.fsencode(f"fleetrpc: {note}\n"))

    async def terminate(self) -> None:
        """Give the command and all that it has started SIGTERM, and SIGKILL after a grace."""

        def end_family() -> None:
            family = functools.partial(processes.family_of, self._pid, self._template.process.pid)
            if self.guarded_folder:  # it stands still from this look until SIGTERM, so that no write begins unseen
                for pid in family():
                    processes.kill(pid, signal.SIGSTOP)
                time.sleep(_STOPPING_SECONDS)
                self._half_written = processes.files_being_written(family(), self.guarded_folder)
            processes.terminate_all(family)
            self._was_killed = any(map(processes.is_running, family()))
            processes.kill_all(family)

        self.is_ending = True
        if self._pid and not self._has_exited:
            await asyncio.to_thread(end_family)

    async def why_lost(self) -> str:
        """Says why the template will never report the command's end."""
        if await self._template.has_died():
            return "the command was killed, because the worker's template process died"
        return "the command was killed, because the session's process was restarted without its programs"

    async def write(self, data: bytes) -> None:
        if self._input and data:
            self._last_input = data[-1:]
            await self._input.write(data)

    async def end_input(self) -> None:
        if self.command.terminal and self._input:
            self._tasks.start(self._type_end_of_input(self._input))
        elif self._input:
            self._input.close()
            self._reports.end_writing()  # on which the template closes its own end of that pipe

    async def _type_end_of_input(self, terminal: Pipe) -> None:
        """Type Ctrl-D. After piped input it is typed again and again, as a pipe would go on giving its end.

        One alone is lost on a program that changes the terminal's mode before it reads, as Python's prompt does.
        """
        is_in_line = self._last_input not in b"\r\n"
        await terminal.write(_END_OF_INPUT * (2 if is_in_line else 1))  # the first then only ends the line
        while self._last_input:
            await asyncio.sleep(_END_AGAIN_SECONDS)
            await terminal.write(_END_OF_INPUT)

    def send_signal(self, order: SignalCommand) -> None:
        if self._pid and (number := signal.Signals.__members__.get(order.name)):
            processes.kill_group(self._pid, number)
        if order.grace is not None:
            self._closing.callback(asyncio.get_running_loop().call_later(order.grace, self._kill).cancel)

    def resize(self, terminal: Terminal) -> None:
        if self._input and self.command.terminal:
            size = struct.pack("4H", terminal.rows & 0xFFFF, terminal.columns & 0xFFFF, 0, 0)
            fcntl.ioctl(self._input.descriptor, termios.TIOCSWINSZ, size)

    def close(self) -> None:
        """Kill the command, or hang its terminal up, which a shell passes on to its jobs."""
        self._tasks.cancel()
        if self._starting and not self._starting.done():  # it cannot be killed until the template has given its pid
            self._starting.add_done_callback(lambda _: self.close())
            return
        if not self.command.terminal:
            self._kill()  # first, or it could take the end of its input for a true one
        self._closing.close()

    def _kill(self) -> None:
        if self._pid and not self._has_exited:
            processes.kill_group(self._pid)

    def _with_surroundings(self, process: SessionProcess) -> RunCommand:
        if self.command.inherits and process.surroundings:
            return replace(self.command, surroundings=process.surroundings)
        return self.command

    def _make_terminal(self, ours: int, theirs: int, passed: contextlib.ExitStack) -> list[int]:
        passed.callback(os.close, theirs)
        self._input = self._outputs[BYTES] = self._keep(ours)
        if sys.platform == "linux":  # so that erasing removes a whole character
            modes = termios.tcgetattr(theirs)
            modes[0] |= _IUTF8
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
        self.resize(self.command.terminal or Terminal(0, 0))
        return [theirs] * 3

    def _make_pipes(self, passed: contextlib.ExitStack) -> list[int]:
        stdin, ours = os.pipe()
        passed.callback(os.close, stdin)
        self._input = self._keep(ours)
        stdout = self._make_output(BYTES, passed)
        stderr = stdout if self.command.merges_output else self._make_output(ERROR_BYTES, passed)
        return [stdin, stdout, stderr, ours]  # the template keeps the last, so that our death is no end of the input

    def _make_output(self, kind: int, passed: contextlib.ExitStack) -> int:
        ours, theirs = os.pipe()
        passed.callback(os.close, theirs)
        self._outputs[kind] = self._keep(ours)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
        return theirs

    def _keep(self, descriptor: int) -> Pipe:
        pipe = Pipe(descriptor)
        self._closing.callback(pipe.close)
        return pipe


def _environment(command: RunCommand, process: SessionProcess, attachments: Attachments) -> list[bytes]:
    temporary = attachments.folders[1]
    own = {"TMUX": "", "TMUX_TMPDIR": temporary}  # or tmux would join a server from outside the lease
    if command.surroundings:
        inherited = command.surroundings.environment
    else:
        inherited = process.abilities.environment
        own["TMPDIR"] = temporary
        if threads := attachments.lease.threads:
            own |= dict.fromkeys(ipc.THREAD_VARIABLES, str(threads))
        own |= attachments.lease.env or {}
    return [*inherited, *(os.fsencode(f"{name}={value}") for name, value in own.items())]
