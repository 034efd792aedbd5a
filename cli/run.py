"""`fleetrpc run`."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from ..client import CommandTimeoutError, FleetError, commands, connect_tracker, files
from ..client.calls import Calls
from ..common.files.confinement import check_relative
from ..common.files.transfer import Listing
from .exit_codes import exit_code, shell_code
from .leasing import calls_of, leased, matching_workers
from .options import COMMAND_SETTINGS, command_argument, job_options, request_options

_INTERRUPTS_TO_ABANDON = 3


@dataclass
class _Task:
    command: tuple[str, ...]
    env: dict[str, str]
    timeout: float | None
    uploads: Listing
    downloads: list[str]
    cache: bool
    running: dict[Calls, list[int]] = field(default_factory=dict[Calls, list[int]])  # with signals yet to be sent

    def carry_out(self, calls: Calls, to: Path, alone: bool, **streams: Any) -> int:
        files.upload(calls, self.uploads, self.cache, alone)
        try:
            signals = self.running[calls] = []
            result = commands.run(calls, self.command, signals, env=self.env, timeout=self.timeout, **streams)
        except CommandTimeoutError as error:
            result = error
        finally:
            del self.running[calls]
        for pattern in files.download_matching(calls, self.downloads, to, alone) if self.downloads else ():
            click.echo(f"fleetrpc: no file on {calls.lease.worker} matches {pattern!r}", err=True)
        if isinstance(result, CommandTimeoutError):
            raise result
        return shell_code(result.returncode)

    def pass_signals_on(self) -> None:
        """While a command runs, signals are its own to obey. Only the third is this process's."""
        received: list[int] = []

        def pass_on(number: int, _frame: object) -> None:
            received.append(number)
            if not self.running or len(received) >= _INTERRUPTS_TO_ABANDON:
                raise KeyboardInterrupt
            for signals in list(self.running.values()):
                signals.append(number)

        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, pass_on)


@click.command(context_settings=COMMAND_SETTINGS)
@request_options
@job_options
@command_argument
def run(
    command: tuple[str, ...],
    uploads: tuple[files.Upload, ...],
    downloads: tuple[str, ...],
    env: dict[str, str],
    timeout: float | None,
    cache: bool,
    everywhere: bool,
    **request: Any,
) -> None:
    """Run COMMAND on a device, as if it ran here. No shell reads its arguments.

    The exit code is the command's. 124 is a time-out, and 200 and above are faults of the fleet.
    """
    commands.command_for(command, env, timeout)  # mistakes show before the wait
    for pattern in downloads:
        check_relative(pattern)
    task = _Task(command, env, timeout, files.list_uploads(uploads), list(downloads), cache)
    task.pass_signals_on()
    if everywhere:
        sys.exit(_run_everywhere(task, request))
    with leased(**request) as calls:
        code = task.carry_out(calls, Path(), True, input=_input(), stdout=sys.stdout.buffer, stderr=sys.stderr.buffer)
    sys.exit(code)


def _input() -> io.FileIO | bytes:
    """Unbuffered, so that its reader holds no lock at exit. A background job that read its terminal would stop."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32" or not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp():
            return io.FileIO(0, closefd=False)
    return b""


def _run_everywhere(task: _Task, request: dict[str, Any]) -> int:
    """Gives the highest exit code."""
    stopping, sessions = threading.Event(), list[Calls]()

    def run_on(name: str) -> int:
        try:
            with tracker.request(name=name, **request) as session, _labelled(name) as streams:
                sessions.append(calls_of(session))
                folder = Path(quote(name, safe="@:#+ ").replace("..", "%2E%2E"))
                code = 0 if stopping.is_set() else task.carry_out(calls_of(session), folder, False, **streams)
        except (FleetError, OSError) as error:
            click.echo(
                f"fleetrpc: {error}" if getattr(error, "worker", None) else f"fleetrpc: {name}: {error}", err=True
            )
            return exit_code(error)
        if code:
            click.echo(f"fleetrpc: {name}: exit code {code}", err=True)
        return code

    with connect_tracker(request.pop("tracker")) as tracker:
        names = matching_workers(tracker, request)
        del request["name"]
        with ThreadPoolExecutor(len(names)) as threads:
            try:
                return max(threads.map(run_on, names))
            finally:
                stopping.set()
                tracker.close()
                for calls in sessions:
                    calls.release()


class _Lines:
    """Writes whole lines, each after a label."""

    _lock = threading.Lock()

    def __init__(self, label: str, write: Callable[[bytes], object]) -> None:
        self._label, self._write, self._rest = f"[{label}] ".encode(), write, b""

    def write(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        with self._lock:
            self._write(b"".join(self._label + line + b"\n" for line in lines))

    def flush(self) -> None:
        if len(self._rest) > io.DEFAULT_BUFFER_SIZE:
            self.close()

    def close(self) -> None:
        if self._rest:
            self.write(b"\n")


@contextlib.contextmanager
def _labelled(name: str) -> Generator[dict[str, _Lines]]:
    stdout = _Lines(name, lambda data: click.echo(data, nl=False))
    stderr = _Lines(name, lambda data: click.echo(data, nl=False, err=True))
    with contextlib.closing(stdout), contextlib.closing(stderr):
        yield {"stdout": stdout, "stderr": stderr}
