"""This process's standard streams, as a remote command and a server use them."""

import contextlib
import io
import os
import queue
import select
import sys
import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any

from ...common.system.output import OutputQueue
from ...common.text import SHOW_BYTES

_MOST_PIECES = 16
_STALL_SECONDS = 0.2
_LAST_OUTPUT_SECONDS = 2.0


def standard_input() -> io.FileIO | bytes:
    """Unbuffered, so that its reader holds no lock at exit. A background job that read its terminal would stop."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32" or not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp():
            os.read(0, 0)  # fails under nohup, which leaves it open only for writing
            return io.FileIO(0, closefd=False)
    return b""


class Outlet:
    """Writes on a thread, so that a reader that stalls delays no signal or time-out, and keeps no device."""

    def __init__(self, descriptor: int, on_broken: Callable[[], None]) -> None:
        self.failure: OSError | None = None
        self._pieces = queue.SimpleQueue[bytes | None]()
        self._progress = threading.Condition()
        self._writer = threading.Thread(target=self._write_all, args=(descriptor, on_broken), daemon=True)
        self._writer.start()

    @property
    def is_full(self) -> bool:
        """Waits a moment, since a reader that is merely behind will soon have made room."""
        with self._progress:
            return not self._progress.wait_for(lambda: self._pieces.qsize() <= _MOST_PIECES, _STALL_SECONDS)

    def write(self, data: bytes) -> None:
        self._pieces.put(data)

    def flush(self) -> None:
        pass

    def close(self, timeout: float | None) -> None:
        self._pieces.put(None)
        self._writer.join(timeout)

    def _write_all(self, descriptor: int, on_broken: Callable[[], None]) -> None:
        for piece in iter(self._pieces.get, None):
            try:
                write_all(descriptor, piece)
            except OSError as error:
                self.failure = None if isinstance(error, BrokenPipeError) else error
                on_broken()
            with self._progress:
                self._progress.notify_all()


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


class _NeverWaiting(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.queue = OutputQueue(self._deliver)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.queue.put("", bytes(data))
        return len(data)

    def _deliver(self, _stream: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            write_all(self._descriptor, data)


@contextlib.contextmanager
def output_that_never_waits() -> Generator[None]:
    """For a server, whose heartbeats must go on although nobody reads its standard output or error."""
    files: list[Any] = [_NeverWaiting(1), _NeverWaiting(2)]
    stdout, stderr = (io.TextIOWrapper(file, errors=SHOW_BYTES, write_through=True) for file in files)
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            yield
    finally:
        futures.wait([file.queue.close() for file in files], _LAST_OUTPUT_SECONDS)


class Labelled:
    """Passes on whole lines, each after a label."""

    def __init__(self, label: str, outlet: Outlet) -> None:
        self._label, self._outlet, self._rest = f"[{label}] ".encode(), outlet, b""

    @property
    def is_full(self) -> bool:
        return self._outlet.is_full

    def write(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        self._outlet.write(b"".join(self._label + line + b"\n" for line in lines))

    def flush(self) -> None:
        if len(self._rest) > io.DEFAULT_BUFFER_SIZE:
            self.close()

    def close(self) -> None:
        if self._rest:
            self.write(b"\n")
