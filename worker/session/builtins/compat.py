"""What only serves released clients: the surroundings for a command of 0.2.0, and the commands of 0.1.0.

Those run from the session process. Their caller fetches the output, so a slow host holds the program back.
"""

import contextlib
import functools
import os
import select
import signal
import subprocess
import threading
import time
from typing import IO, Any

from ....common import limits
from ....common.system import processes
from ....common.system.programs import (
    CannotRunError,
    environment_as_list,
    explain_exit,
    signal_name,
    start_program,
)
from ....common.wire.jobs import Command
from ....common.wire.schema import from_options
from ...registry import register_global_func
from .files import folder_to_run_in, locate

_WAIT_SECONDS = 0.1
_LINGER_SECONDS = 1.0


class Running:
    def __init__(self, command: Command) -> None:
        self.returncode: int | None = None
        self._terminated = threading.Event()
        self._timer: threading.Timer | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pipes: dict[str, IO[bytes]] = {}
        self._complaint = b""
        self._linger_until = 0.0
        self._program = command.args[0]
        self._folder = locate(command.cwd)
        self._environment = {**os.environ, "PWD": str(self._folder), **command.env}
        try:
            self._start(command)
        except CannotRunError as error:
            self.returncode = error.code
            self._complaint = os.fsencode(f"fleetrpc: {error}\n")

    def __del__(self) -> None:
        self.stop()

    def exchange(
        self, data: bytes, is_last: bool, signals: list[int], wants_output: bool = True, waits: bool = True
    ) -> dict[str, Any]:
        """Give input and signals, and wait briefly for output. `returncode` comes once the output is complete."""
        status: dict[str, Any] = {"stdout": b"", "stderr": self._complaint, "accepted": len(data)}
        if self._process and self.returncode is None:
            for number in signals:
                processes.kill_group(self._process.pid, number)
            if is_last and not data:
                self._close("stdin")
            if waits:
                self._await_activity(
                    self._process, {"stdin": bool(data), "stdout": wants_output, "stderr": wants_output}
                )
            has_exited = self._has_exited(self._process)  # before the reads, which then hold all that it wrote
            if wants_output or has_exited:
                status |= {"stdout": self._read("stdout"), "stderr": self._read("stderr")}
            status["accepted"] = self._write(data)
            if has_exited and self._is_output_complete():
                self.returncode = self._process.wait()
                if cause := explain_exit(self._program, self._folder, self._environment, self.returncode):
                    status["stderr"] += os.fsencode(f"fleetrpc: {cause}\n")
        return {
            **status,
            "returncode": self.returncode,
            "timed_out": self._terminated.is_set(),
            "signal": self.fatal_signal,
        }

    @property
    def fatal_signal(self) -> str | None:
        """The name of the signal that killed it. Numbers differ between systems."""
        return signal_name(-self.returncode) if self.returncode and self.returncode < 0 else None

    def stop(self, grace: float = 0) -> None:
        """Kill it and its group. With `grace`, it first gets that long to handle SIGINT."""
        if self._timer:
            self._timer.cancel()
        if self._process and self._process.poll() is None:
            if grace:
                processes.kill_group(self._process.pid, signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(grace)
            processes.kill_group(self._process.pid)
            self._process.wait()

    def _start(self, command: Command) -> None:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = process = start_program(
            command.args, self._folder, self._environment, bufsize=0, start_new_session=True, **pipes
        )
        self._pipes = {name: getattr(process, name) for name in pipes}
        for each in self._pipes.values():
            os.set_blocking(each.fileno(), False)
        if command.timeout:
            self._terminate_after(command.timeout, process)

    def _terminate_after(self, seconds: float, process: "subprocess.Popen[bytes]") -> None:
        """Terminate a process after `seconds`. A thread does it, since the session may be in another call by then."""
        self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _terminate, [process, self._terminated])
        self._timer.start()

    def _has_exited(self, process: "subprocess.Popen[bytes]") -> bool:
        """A shell dies of SIGTERM at once, while the program that it started may still be saving its work."""
        is_in_grace = self._terminated.is_set() and self._timer and self._timer.is_alive()
        return process.poll() is not None and not is_in_grace

    def _is_output_complete(self) -> bool:
        """True once the output pipes have closed, or have been waited on for long enough.

        The rest of a pipeline may still be writing, but a daemon may keep the pipes open for good.
        """
        self._linger_until = self._linger_until or time.monotonic() + _LINGER_SECONDS
        return not self._pipes.keys() - {"stdin"} or time.monotonic() > self._linger_until

    def _await_activity(self, process: "subprocess.Popen[bytes]", wanted: dict[str, bool]) -> None:
        watched = [name for name in self._pipes if wanted[name]]
        poller = select.poll()
        for name in watched:
            poller.register(self._pipes[name], select.POLLOUT if name == "stdin" else select.POLLIN)
        if watched:
            poller.poll(_WAIT_SECONDS * 1000)
        elif self._timer and self._terminated.is_set():
            self._timer.join(_WAIT_SECONDS)
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_WAIT_SECONDS)

    def _read(self, name: str) -> bytes:
        with contextlib.suppress(KeyError, BlockingIOError):
            if data := os.read(self._pipes[name].fileno(), limits.MIB):  # as much as a pipe can hold
                return data
            self._close(name)
        return b""

    def _write(self, data: bytes) -> int:
        try:
            return os.write(self._pipes["stdin"].fileno(), data) if data else 0
        except BlockingIOError:
            return 0
        except (KeyError, BrokenPipeError):
            return len(data)

    def _close(self, name: str) -> None:
        if pipe := self._pipes.pop(name, None):
            pipe.close()


def _terminate(process: "subprocess.Popen[bytes]", terminated: threading.Event) -> None:
    family = functools.partial(processes.family_of, process.pid, os.getppid() or 1)  # 0 lies outside the namespace
    if process.poll() is None:
        terminated.set()
        processes.terminate_all(family)
        processes.kill_group(process.pid)
        process.wait()  # first, or its exit code would be collected below
        processes.kill_all(family)


@register_global_func("fleetrpc.surroundings")
def surroundings(cwd: str) -> tuple[bytes, list[bytes]]:
    return os.fsencode(folder_to_run_in(cwd)), environment_as_list()


@register_global_func("fleetrpc.run")
def start(description: dict[str, Any]) -> Running:
    command = from_options(Command, description)
    command.check()
    folder_to_run_in(command.cwd)
    interrupt = signal.signal(signal.SIGINT, lambda _number, _frame: None)  # or a program could start with no owner
    try:
        return Running(command)
    finally:
        signal.signal(signal.SIGINT, interrupt)
