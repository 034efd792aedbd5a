"""A program on the device that runs beside the session's calls, as `subprocess.Popen` has it."""

import codecs
import contextlib
import functools
import io
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import IO, Any, TypedDict

from ....common.backports import Self, Unpack
from ....common.errors import ConfigError, FleetError, MissingFileError, RefusedError
from ....common.system.programs import NOT_FOUND, signal_name
from ....common.tasks import on_daemon_thread
from ....common.text import SHOW_BYTES
from ....common.wire.streams import BYTES, ERROR_BYTES, Terminal
from ...transport.calls import Calls
from .input import read_and_close
from .pipes import CutShort, InputPipe, OutputPipe
from .running import Arguments, command_for
from .stream import CommandStream

Redirection = int | IO[Any] | None


class PopenOptions(TypedDict, total=False):
    """`Session.popen` describes each."""

    stdin: Redirection
    stdout: Redirection
    stderr: Redirection
    env: Mapping[str, str] | None
    cwd: str
    text: bool
    bufsize: int
    tty: bool


class ProcessBase:
    """`make_pipe` gives the end of a new pipe to which output of that kind is to be written."""

    def __init__(
        self,
        calls: Calls,
        args: Arguments,
        options: PopenOptions,
        make_pipe: Callable[[int], IO[bytes]],
        cut_short: CutShort,
    ) -> None:
        if unknown := options.keys() - PopenOptions.__annotations__.keys():
            raise TypeError(f"popen has no option {min(unknown)!r}")
        command = command_for(args, options.get("env"), None, options.get("cwd", ""))
        wanted = {BYTES: options.get("stdout"), ERROR_BYTES: options.get("stderr")}
        if options.get("tty"):
            command.env.setdefault("TERM", os.environ.get("TERM") or "xterm")
        request = command.as_request()
        request.terminal = Terminal(24, 80) if options.get("tty") else None
        request.merges_output = wanted[ERROR_BYTES] == subprocess.STDOUT
        if request.merges_output:
            del wanted[ERROR_BYTES]
        request.ends_with_program = subprocess.PIPE not in wanted.values()
        copies = contextlib.ExitStack()  # which also close when they are dropped
        writers = {kind: _writer_for(given, kind, copies) for kind, given in wanted.items() if given != subprocess.PIPE}
        stdin = options.get("stdin")
        source = (
            None
            if stdin in (None, subprocess.PIPE, subprocess.DEVNULL)
            else read_and_close(_own_copy(stdin, "rb"), stdin)
        )

        self._running = running = CommandStream(calls, request, "popen")
        if failure := running.opened.failure:
            with contextlib.closing(running):
                is_missing = running.ending.result().returncode == NOT_FOUND
            raise (MissingFileError if is_missing else RefusedError)(failure, worker=calls.worker)
        self.args = command.args
        self.pid = running.opened.pid
        pipes = {kind: make_pipe(kind) for kind in wanted.keys() - writers.keys()}
        self._has_pipes = bool(pipes)
        self._delivery = on_daemon_thread(functools.partial(_deliver, running, writers, pipes, cut_short, copies))
        if stdin != subprocess.PIPE:
            running.feed(source)

    @property
    def returncode(self) -> int | None:
        """Its exit code, or None while it runs. It is negative if a signal ended it."""
        ending = self._running.ending
        return ending.result().returncode if ending.done() and not ending.exception() else None

    def poll(self) -> int | None:
        """Give `returncode`. Raises the cause if the lease or the connection ended before the program did."""
        return self._running.ending.result().returncode if self._running.ending.done() else None

    def send_signal(self, number: int) -> None:
        """Send the signal of this number to the program and its process group, unless it has ended."""
        if not self._running.ending.done():
            self._running.send_signal(signal_name(number))

    def terminate(self) -> None:
        """Send it SIGTERM."""
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Send it SIGKILL."""
        if not self._running.ending.done():
            self._running.send_signal("SIGKILL")

    def resize(self, rows: int, columns: int) -> None:
        """Give its terminal, if it has one, this many rows and columns."""
        self._running.resize(Terminal(rows, columns))

    def _needed_for_wait(self) -> list[futures.Future[Any]]:
        """Output that goes to files is complete when `wait` returns. What goes to pipes waits for its reader."""
        return [self._running.ending] if self._has_pipes else [self._running.ending, self._delivery]


class RemoteProcess(ProcessBase):
    """A running program, which `Session.popen` gives. Leaving its `with` block waits for it, or on an error kills it.

    Attributes:
        args, pid: Its arguments, and its process id on the device.
        stdin, stdout, stderr: A file for each that was `subprocess.PIPE`, and otherwise None.
    """

    stdin: IO[Any] | None = None
    stdout: IO[Any] | None = None
    stderr: IO[Any] | None = None

    def __init__(self, calls: Calls, args: Arguments, **options: Unpack[PopenOptions]) -> None:
        def make_pipe(kind: int) -> IO[bytes]:
            reader, writer = os.pipe()
            readers[kind] = as_asked(OutputPipe(reader, kind, cut_short), io.BufferedReader)
            return open(writer, "wb")

        def as_asked(raw: Any, buffered: Callable[[Any], Any]) -> Any:
            if options.get("text"):
                return io.TextIOWrapper(buffered(raw), "utf-8", SHOW_BYTES, line_buffering=True)
            return raw if options.get("bufsize") == 0 else buffered(raw)

        readers: dict[int, IO[Any]] = {}
        cut_short: CutShort = {}
        super().__init__(calls, args, options, make_pipe, cut_short)
        has_stdin = options.get("stdin") == subprocess.PIPE
        self.stdin = as_asked(InputPipe(self._running), io.BufferedWriter) if has_stdin else None
        self.stdout = readers.get(BYTES)
        self.stderr = readers.get(ERROR_BYTES)
        self._exchange: list[futures.Future[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            self.kill()
        with contextlib.suppress(FleetError) if error else contextlib.nullcontext():
            self.close()

    def close(self) -> None:
        """Close its pipes, and wait for it."""
        if not self._exchange:  # whose threads have them
            for file in filter(None, [self.stdout, self.stderr, self.stdin]):
                with contextlib.suppress(BrokenPipeError):
                    file.close()
        self.wait()

    def wait(self, timeout: float | None = None) -> int:
        """Wait until it has ended, and give its exit code.

        Raises:
            subprocess.TimeoutExpired: It still runs after `timeout` seconds.
        """
        return self._results_of(self._needed_for_wait(), timeout)[0].returncode

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[Any, Any]:
        """Send `input`, read its standard output and error to their ends, wait for it, and give the two.

        Raises:
            subprocess.TimeoutExpired: That took more than `timeout` seconds. Call it again to go on.
        """
        if input and (self._exchange or not self.stdin):
            raise ValueError("input needs stdin=subprocess.PIPE, and can be given only once")
        self._exchange = self._exchange or [
            on_daemon_thread(functools.partial(_read_all, self.stdout)),
            on_daemon_thread(functools.partial(_read_all, self.stderr)),
            on_daemon_thread(functools.partial(_write_all, self.stdin, input)),
        ]
        stdout, stderr, *_ = self._results_of([*self._exchange, self._delivery, self._running.ending], timeout)
        return stdout, stderr

    def _results_of(self, awaited: list[futures.Future[Any]], timeout: float | None) -> list[Any]:
        done, waiting = futures.wait(awaited, timeout, futures.FIRST_EXCEPTION)
        if failure := next(filter(None, (each.exception() for each in done)), None):
            raise failure
        if waiting:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return [each.result() for each in awaited]


def _deliver(
    running: CommandStream,
    writers: dict[int, Callable[[bytes], object]],
    pipes: dict[int, IO[bytes]],
    cut_short: CutShort,
    closing: contextlib.ExitStack,
) -> None:
    with closing:
        closing.callback(running.close)
        for pipe in pipes.values():
            closing.callback(_close, pipe)
        try:
            for kind, data in running.output():
                if kind in writers:
                    writers[kind](data)
                elif not _pass_on(data, pipes[kind]):
                    running.send_signal("SIGPIPE")
            running.ending.result()  # closing would kill one that has only closed its output
        except Exception as error:
            cut_short.update({kind: error for kind, pipe in pipes.items() if not pipe.closed})
            with contextlib.suppress(futures.InvalidStateError):
                running.ending.set_exception(error)
            raise


def _pass_on(data: bytes, pipe: IO[bytes]) -> bool:
    """Returns False if nobody reads it any more."""
    if not data:
        _close(pipe)
    elif not pipe.closed:
        try:
            pipe.write(data)
            pipe.flush()
        except OSError:
            return False
    return True


def _close(pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        pipe.close()


def _writer_for(given: Redirection, kind: int, copies: contextlib.ExitStack) -> Callable[[bytes], object]:
    if given == subprocess.DEVNULL:
        return len
    file: Any = (sys.stdout if kind == BYTES else sys.stderr) if given is None else _own_copy(given, "wb")
    if given is not None and file is not given:
        copies.enter_context(file)
    binary: Any = getattr(file, "buffer", file)
    is_text = issubclass(binary.__class__, io.TextIOBase)
    decoder = codecs.getincrementaldecoder("utf-8")(SHOW_BYTES)  # for a notebook's streams, which take only text

    def write(data: bytes) -> None:
        binary.write(decoder.decode(data, final=not data) if is_text else data)
        binary.flush()

    return write


def _own_copy(given: Any, mode: str) -> Any:
    """Duplicate a descriptor or a plain file, so that its owner may close it, as after `subprocess.Popen`.

    Any other file object is returned as it is.
    """
    untyped = given
    if isinstance(given, int) and given >= 0:
        return open(os.dup(given), mode)
    if not hasattr(given, "read" if mode == "rb" else "write"):
        raise ConfigError(f"a standard stream must be PIPE, DEVNULL, a descriptor or a file, not {given!r}")
    binary = getattr(given, "buffer", given)
    if not isinstance(getattr(binary, "raw", binary), io.FileIO | OutputPipe):
        return given
    untyped.flush()
    return open(os.dup(untyped.fileno()), mode)


def _read_all(file: IO[Any] | None) -> Any:
    with file or contextlib.nullcontext():
        return file and file.read()


def _write_all(file: IO[Any] | None, data: Any) -> None:
    with contextlib.suppress(BrokenPipeError), file or contextlib.nullcontext():
        if file and data:
            file.write(data)
