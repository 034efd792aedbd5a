"""Running a program on the device, to its end."""

import contextlib
import io
import os
import subprocess
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent import futures
from dataclasses import dataclass
from typing import IO, Any, Protocol, TypedDict

from ....common.errors import CommandTimeoutError, ConfigError, RefusedError
from ....common.text import SHOW_BYTES
from ....common.units import checked_seconds
from ....common.wire.features import STREAMS
from ....common.wire.jobs import Command
from ....common.wire.streams import BYTES, ERROR_BYTES, BorrowConsole, CommandEnded, Terminal
from ...transport.calls import Caller, Calls, Operation, current_operation
from ..board.direct_stream import DirectStream
from ..files.transfers import HostPath
from . import compat
from .input import Input, Source, source_of
from .stream import CommandStream

Arguments = Iterable[HostPath | bytes]

_GRACE_SECONDS = 2.0


class Signalled(Protocol):
    def send_signal(self, name: str) -> None: ...
    def resize(self, terminal: Terminal) -> None: ...


@dataclass
class Wiring:
    """What a command is connected to. A sink that `is_full` holds it back. `on_start` is given the command."""

    source: Source
    stdout: Any
    stderr: Any
    merges_output: bool = False
    terminal: Terminal | None = None
    inherits: bool = False  # what earlier calls have changed, as a child of the session process would
    then_downloads: bool = False
    on_start: Callable[[Signalled], object] = lambda _: None


class RunOptions(TypedDict, total=False):
    """docs/reference/commands.md describes each."""

    env: Mapping[str, str] | None
    cwd: str
    timeout: float | None
    input: Input
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None
    text: bool
    check: bool
    take_console: bool


def command_for(args: Arguments, env: Mapping[str, str] | None, timeout: float | None, cwd: str = "") -> Command:
    if isinstance(args, str | bytes | os.PathLike):
        raise ConfigError(
            f"a command is a list of arguments, and no shell reads it; for one, use ['sh', '-c', {args!r}]"
        )
    words = [os.fsdecode(each) if isinstance(each, bytes | os.PathLike) else str(each) for each in args]
    command = Command(words, {name: str(value) for name, value in (env or {}).items()}, None, cwd)
    command.timeout = checked_seconds("timeout", timeout)
    command.check()
    return command


def run(
    calls: Calls,
    args: Arguments,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str = "",
    timeout: float | None = None,
    input: Input = None,
    stdout: IO[bytes] | None = None,
    stderr: IO[bytes] | None = None,
    text: bool = False,
    check: bool = False,
    take_console: bool = False,
) -> "subprocess.CompletedProcess[Any]":
    command = command_for(args, env, timeout, cwd)
    wiring = Wiring(source_of(input), _sink(stdout), _sink(stderr), merges_output=bool(stdout and stdout is stderr))
    wiring.inherits = True
    with borrowed_console(calls) if take_console else contextlib.nullcontext():
        ended = run_wired(calls, command, wiring)
    for given, sink in (stdout, wiring.stdout), (stderr, wiring.stderr):
        if calls.on_captured and not given:
            calls.on_captured(sink.getvalue())
    output = {
        "stdout": None if stdout else _contents(wiring.stdout, text),
        "stderr": None if stderr else _contents(wiring.stderr, text),
    }
    if ended.timed_out:
        raise timeout_error(command, calls.worker, **output)
    result = subprocess.CompletedProcess(command.args, ended.returncode, **output)
    if check:
        result.check_returncode()
    return result


@contextlib.contextmanager
def borrowed_console(calls: Calls) -> Generator[None]:
    """Have the worker close its serial port while the block runs, so that a command can use it.

    The worker has the port open again when this ends, so it misses nothing of what follows.
    """
    if calls.companion:
        advice = "use `fleetrpc run --take-console`, which runs there, or lease the companion itself"
        raise RefusedError(f"its console is on its companion {calls.companion.worker}; {advice}", worker=calls.worker)
    borrowing = DirectStream.open(calls, BorrowConsole())
    try:
        yield
    finally:
        borrowing.finish()


def timeout_error(command: Command, worker: str, **output: Any) -> CommandTimeoutError:
    why = f"the command passed its limit of {command.timeout:g} s (--timeout, or timeout=) and was killed"
    return CommandTimeoutError(why, worker=worker, **output)


def run_wired(calls: Caller, command: Command, wiring: Wiring) -> CommandEnded:
    if not (isinstance(calls, Calls) and (wiring.terminal or STREAMS in calls.features)):
        polled = compat.PolledCommand(calls, command)
        wiring.on_start(polled)
        return polled.run(wiring.source, {"stdout": wiring.stdout, "stderr": wiring.stderr}, _GRACE_SECONDS)
    request = command.as_request()
    request.terminal = wiring.terminal
    request.merges_output = wiring.merges_output
    request.then_downloads = wiring.then_downloads
    if wiring.inherits:
        calls.await_turn()
        compat.ask_to_inherit(calls, request)
    if wiring.then_downloads:  # once the lease has run out of time, it would be too late
        calls.live_lease().data.begin_opening()
    operation = current_operation.get() or Operation()
    with contextlib.closing(CommandStream(calls, request, "a terminal")) as running:
        operation.on_stop = lambda: running.send_signal("SIGINT", _GRACE_SECONDS)
        try:
            if operation.stop:
                raise operation.stop
            wiring.on_start(running)
            running.feed(wiring.source)
            _deliver(running, {BYTES: wiring.stdout, ERROR_BYTES: wiring.stderr})
        except KeyboardInterrupt:
            running.send_signal("SIGINT", _GRACE_SECONDS)
            futures.wait([running.ending], 2 * _GRACE_SECONDS)
            raise
        finally:
            operation.on_stop = None
        if operation.stop:
            raise operation.stop
        return running.ending.result()


def _deliver(running: CommandStream, sinks: dict[int, Any]) -> None:
    for kind, data in running.output():
        sink = sinks[kind]
        if data:
            sink.write(data)
            sink.flush()
        while not running.ending.done() and getattr(sink, "is_full", False):  # which waits a moment
            pass


def _sink(given: Any) -> Any:
    if isinstance(given, io.StringIO) or not (given is None or hasattr(given, "write")):
        raise ConfigError("stdout and stderr take a binary file; without one, the output is captured")
    return getattr(given, "buffer", given) or io.BytesIO()


def _contents(sink: Any, text: bool) -> Any:
    return sink.getvalue().decode(errors=SHOW_BYTES) if text else sink.getvalue()
