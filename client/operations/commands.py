"""Running a program on the device."""

import contextlib
import io
import os
import queue
import select
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, TypedDict

from ...common import limits
from ...common.errors import CommandTimeoutError, ConfigError
from ...common.system.programs import signal_name
from ...common.text import SHOW_BYTES
from ...common.units import checked_seconds
from ...common.wire.jobs import Command
from ...common.wire.schema import to_plain
from ...common.wire.values import Buffer
from ..transport.calls import Caller
from .files import HostPath

Arguments = Iterable[HostPath | bytes]
Input = Buffer | str | IO[bytes] | IO[str] | None

_PIECE_BYTES = 64 * limits.KIB  # what a pipe holds
_GRACE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 0.05


class RunOptions(TypedDict, total=False):
    """docs/jobs.md describes each."""

    env: Mapping[str, str] | None
    cwd: str
    timeout: float | None
    input: Input
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None
    text: bool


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
    calls: Caller,
    args: Arguments,
    signals: list[int],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str = "",
    timeout: float | None = None,
    input: Input = None,
    stdout: IO[bytes] | None = None,
    stderr: IO[bytes] | None = None,
    text: bool = False,
    on_killed: Callable[[str], object] | None = None,
) -> "subprocess.CompletedProcess[Any]":
    """Numbers put into `signals` while it runs are sent to the command. A sink that `is_full` holds it back.

    `on_killed` is told the name of a signal that ended the command.
    """
    command = command_for(args, env, timeout, cwd)
    sinks = {"stdout": _sink(stdout), "stderr": _sink(stderr)}
    with contextlib.closing(_Input(input)) as source:
        try:
            process = calls.call("fleetrpc.run", to_plain(command))
        except (KeyboardInterrupt, InterruptedError):
            calls.clean_up("fleetrpc.echo")  # tells the worker that its handle was dropped, which stops it
            raise
        try:
            last = _pump(calls, process, source, sinks, signals)
        except BaseException:
            calls.clean_up("fleetrpc.call_method", process, "stop", _GRACE_SECONDS)
            raise
    captured = {"stdout": None if stdout else sinks["stdout"], "stderr": None if stderr else sinks["stderr"]}
    output = {name: _contents(sink, text) for name, sink in captured.items()}
    if last["timed_out"]:
        why = f"the command passed its limit of {command.timeout:g} s (--timeout, or timeout=) and was killed"
        raise CommandTimeoutError(why, worker=calls.worker, **output)
    if on_killed and last["returncode"] < 0:
        on_killed(last.get("signal") or signal_name(-last["returncode"]))
    return subprocess.CompletedProcess(command.args, last["returncode"], **output)


def _pump(calls: Caller, process: Any, source: "_Input", sinks: dict[str, Any], signals: list[int]) -> dict[str, Any]:
    """In a shared session the waiting is done here, since a call that waited would keep the others out."""
    unsent, pause = b"", 0.0
    while True:
        unsent, sending = unsent or source.take(), signals[:]
        del signals[: len(sending)]
        wants_output = not any(getattr(sink, "is_full", False) for sink in sinks.values())
        order = unsent, source.ended, sending, wants_output, not calls.is_shared
        status = calls.call("fleetrpc.call_method", process, "exchange", *order)
        unsent = unsent[status["accepted"] :]
        for name, sink in sinks.items():
            if status[name]:
                sink.write(status[name])
                sink.flush()
        if status["returncode"] is not None:
            return status
        if calls.is_shared:
            is_quiet = not (status["stdout"] or status["stderr"] or status["accepted"])
            time.sleep(pause := min(2 * pause + 0.001, _LONGEST_PAUSE_SECONDS) if is_quiet else 0)


def _sink(given: Any) -> Any:
    if isinstance(given, io.StringIO) or not (given is None or hasattr(given, "write")):
        raise ConfigError("stdout and stderr take a binary file; without one, the output is captured")
    return getattr(given, "buffer", given) or io.BytesIO()


def _contents(sink: Any, text: bool) -> Any:
    return sink and (sink.getvalue().decode(errors=SHOW_BYTES) if text else sink.getvalue())


class _Input:
    """A pipe or a terminal may have nothing to give for hours, so files are read on a thread."""

    def __init__(self, source: Input) -> None:
        self.ended = self._closed = self._flowing = False
        self._pieces = queue.Queue[bytes | Exception](2)
        self._memory = None
        if isinstance(source, str):
            self._memory = io.BytesIO(source.encode())
        elif isinstance(source, Buffer | None):
            self._memory = io.BytesIO(source or b"")
        elif hasattr(source, "read"):
            threading.Thread(target=self._read, args=(source,), name="fleetrpc-input", daemon=True).start()
        else:
            raise ConfigError(f"input takes bytes, text or a file, not {type(source).__name__}")

    def take(self) -> bytes:
        """The next piece, or nothing if there is none yet."""
        if self.ended:
            return b""
        try:  # a source that has just filled a piece is worth a moment's wait
            piece = self._memory.read(_PIECE_BYTES) if self._memory else self._pieces.get(self._flowing, 0.01)
        except queue.Empty:
            self._flowing = False
            return b""
        if isinstance(piece, Exception):
            raise piece
        self.ended = not piece
        self._flowing = True
        return piece

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            while True:
                self._pieces.get_nowait()

    def _read(self, file: Any) -> None:
        read = getattr(file, "read1", file.read)
        try:
            while not self._closed and (piece := read(_PIECE_BYTES)) not in (b"", ""):
                if piece is None:  # a non-blocking file has nothing yet
                    select.select([file], [], [], _LONGEST_PAUSE_SECONDS)
                else:
                    self._pieces.put(piece.encode() if isinstance(piece, str) else piece)
            self._pieces.put(b"")
        except Exception as error:
            self._pieces.put(error)
