"""Starts the commands of streams. They are the template's children, so its sweep finds them and all that they start."""

import contextlib
import fcntl
import os
import socket
import termios
from collections.abc import Callable
from pathlib import Path

from ...common.errors import FleetError
from ...common.system import processes
from ...common.system.programs import CannotRunError, explain_exit, start_program
from ...common.wire.control import NATIVE, Failure
from ...common.wire.schema import Message
from ...common.wire.streams import Opened
from .. import ipc
from ..session import context
from ..session.builtins.files import folder_to_run_in
from .isolation import NoIsolation


class Programs:
    def __init__(self, launches_fd: int, isolation: NoIsolation) -> None:
        self._isolation = isolation
        self.launches = socket.socket(fileno=launches_fd)
        self.launches.set_inheritable(False)
        self.launches.setblocking(False)
        self._running: dict[int, tuple[socket.socket, Callable[[int], str | None]]] = {}  # with `explain_exit`
        # By the descriptor of its socket: a command, and the end of its input that is kept until that socket's end.
        self._open_inputs: dict[int, tuple[int, int]] = {}

    @property
    def watched(self) -> list[int]:
        return [self.launches.fileno(), *self._open_inputs]

    def serve(self, descriptor: int) -> None:
        """Deal with one of `watched` that is readable."""
        if descriptor not in self._open_inputs:
            return self._launch_next()
        try:
            os.write(descriptor, b"")  # which fails only if the supervisor has closed both directions
        except OSError:
            return self._close_input(descriptor, is_true_end=False)
        return self._close_input(descriptor, is_true_end=True)

    def _close_input(self, descriptor: int, *, is_true_end: bool) -> None:
        """Let a command see the end of its input. If the supervisor has gone instead, the command dies first."""
        if found := self._open_inputs.pop(descriptor, None):
            if not is_true_end:
                processes.kill_group(found[0])
            os.close(found[1])

    def _launch_next(self) -> None:
        _, descriptors, _, _ = socket.recv_fds(self.launches, 1, 5)
        try:
            for each in descriptors:
                os.set_inheritable(each, False)
            if len(descriptors) >= 4:  # or this process has none to spare
                self._isolation.give(descriptors[1:4])
                with self._isolation.inside():
                    self._launch(socket.socket(fileno=descriptors.pop(0)), *descriptors)
        finally:
            for each in descriptors:
                os.close(each)

    def note_exit(self, pid: int, returncode: int) -> None:
        if running := self._running.pop(pid, None):
            reports, explain = running
            self._close_input(reports.fileno(), is_true_end=True)
            with self._isolation.inside():
                _finish(reports, ipc.Finished(returncode, explain(returncode) or ""))

    def forget_all(self) -> None:
        """Drop all commands, for a sweep. A launch that is still waiting must not reach the next lease."""
        with contextlib.suppress(BlockingIOError):
            while self.launches.recv(1):
                pass
        for descriptor in list(self._open_inputs):
            self._close_input(descriptor, is_true_end=False)
        while self._running:
            self._running.popitem()[1][0].close()

    def close_in_fork(self) -> None:
        self.launches.close()
        for reports, _ in self._running.values():
            reports.close()
        for _, kept in self._open_inputs.values():
            os.close(kept)

    def _launch(self, reports: socket.socket, stdin: int, stdout: int, stderr: int, feed: int | None = None) -> None:
        try:
            launch = ipc.read(reports.fileno(), ipc.Launch)
            folder = _folder_for(launch)
            args = [os.fsdecode(each) for each in launch.command.args]
            variables = *launch.environment, b"PWD=" + bytes(folder), *launch.command.env
            environment = dict(os.fsdecode(each).split("=", 1) for each in variables)
            process = start_program(
                args,
                folder,
                environment,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=self._set_up_for(launch),
            )
        except CannotRunError as error:
            return _finish(reports, Opened(failure=str(error)), ipc.Finished(error.code, str(error)))
        except Exception as error:
            return _finish(reports, Failure.of(error if isinstance(error, FleetError) else FleetError(str(error))))
        process.returncode = 0  # or `subprocess` would collect it before the template's own loop does
        self._running[process.pid] = reports, lambda code: explain_exit(args[0], folder, environment, code)
        if feed is not None:
            self._open_inputs[reports.fileno()] = process.pid, os.dup(feed)
        with contextlib.suppress(OSError):
            ipc.report(reports, Opened(process.pid))
        return None

    def _set_up_for(self, launch: ipc.Launch) -> Callable[[], None] | None:
        """Returns what the child does before its exec. With None, it can be started without copying this process."""

        def set_up() -> None:
            self._isolation.stay_inside()
            if launch.command.terminal:  # job control and Ctrl-C work only on a controlling terminal
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        return set_up if launch.command.terminal or self._isolation.holder else None


def _folder_for(launch: ipc.Launch) -> Path:
    command = launch.command
    root = Path(os.fsdecode(command.surroundings.folder)) if command.surroundings else None
    if root and not command.inherits:  # a client of release 0.2.0 has looked the folder up itself
        return root
    context.lease = ipc.Begin(launch.folder, launch.temporary, NATIVE)
    return folder_to_run_in(command.cwd, root)


def _finish(reports: socket.socket, *messages: Message) -> None:
    with reports, contextlib.suppress(OSError):
        for message in messages:
            ipc.report(reports, message)
