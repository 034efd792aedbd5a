"""Starts the commands of streams. They are the template's children, so its sweep finds them and all that they start."""

import contextlib
import fcntl
import os
import socket
import termios
from collections.abc import Callable
from pathlib import Path

from ...common.errors import FleetError
from ...common.system.programs import CannotRunError, explain_exit, start_program
from ...common.wire.control import NATIVE, Failure
from ...common.wire.framing import HEADER
from ...common.wire.schema import Message
from ...common.wire.streams import Opened
from .. import ipc
from ..session import context
from ..session.builtins.commands import folder_to_run_in
from .isolation import NoIsolation


class Programs:
    def __init__(self, launches_fd: int, isolation: NoIsolation) -> None:
        self._isolation = isolation
        self.launches = socket.socket(fileno=launches_fd)
        self.launches.set_inheritable(False)
        self.launches.setblocking(False)
        self._running: dict[int, tuple[socket.socket, Callable[[int], str | None]]] = {}  # with `explain_exit`

    def launch_next(self) -> None:
        _, descriptors, _, _ = socket.recv_fds(self.launches, 1, 4)
        try:
            for each in descriptors:
                os.set_inheritable(each, False)
            if len(descriptors) == 4:  # or this process has none to spare
                self._isolation.give(descriptors[1:])
                with self._isolation.inside():
                    self._launch(socket.socket(fileno=descriptors.pop(0)), *descriptors)
        finally:
            for each in descriptors:
                os.close(each)

    def note_exit(self, pid: int, returncode: int) -> None:
        if running := self._running.pop(pid, None):
            reports, explain = running
            with self._isolation.inside():
                _finish(reports, ipc.Finished(returncode, explain(returncode) or ""))

    def forget_all(self) -> None:
        """Before a sweep. A launch that is still waiting must not reach the next lease."""
        with contextlib.suppress(BlockingIOError):
            while self.launches.recv(1):
                pass
        while self._running:
            self._running.popitem()[1][0].close()

    def close_in_fork(self) -> None:
        self.launches.close()
        for reports, _ in self._running.values():
            reports.close()

    def _launch(self, reports: socket.socket, stdin: int, stdout: int, stderr: int) -> None:
        try:
            launch = _read_launch(reports)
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
        with contextlib.suppress(OSError):
            ipc.report(reports, Opened(process.pid))
        return None

    def _set_up_for(self, launch: ipc.Launch) -> Callable[[], None] | None:
        """What the child does before its exec. With nothing, it can be started without copying this process."""

        def set_up() -> None:
            self._isolation.stay_inside()
            if launch.command.terminal:  # job control and Ctrl-C work only on a controlling terminal
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        return set_up if launch.command.terminal or self._isolation.holder else None


def _read_launch(reports: socket.socket) -> ipc.Launch:
    with reports.makefile("rb") as file:
        launch = ipc.PROTOCOL.decode(file.read(HEADER.unpack(file.read(HEADER.size))[1]))
    assert isinstance(launch, ipc.Launch)
    return launch


def _folder_for(launch: ipc.Launch) -> Path:
    if surroundings := launch.command.surroundings:
        return Path(os.fsdecode(surroundings.folder))
    context.lease = ipc.Begin(launch.folder, launch.temporary, NATIVE)
    return folder_to_run_in(launch.command.cwd)


def _finish(reports: socket.socket, *messages: Message) -> None:
    with reports, contextlib.suppress(OSError):
        for message in messages:
            ipc.report(reports, message)
