"""This process's standard streams, as a remote command and a server use them."""

import contextlib
import io
import math
import os
import select
import sys
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any

from ...common import limits
from ...common.system.output import OutputQueue
from ...common.text import SHOW_BYTES

_MOST_WAITING_BYTES = limits.MIB
_STALL_SECONDS = 0.2
_LAST_OUTPUT_SECONDS = 2.0


def standard_input() -> io.FileIO | bytes:
    """Unbuffered, so that its reader holds no lock at exit. A background job that read its terminal would stop."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32" or not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp():
            os.read(0, 0)  # fails under nohup, which leaves it open only for writing
            return io.FileIO(0, closefd=False)
    return b""


def is_output_one_file() -> bool:
    """Whether standard output and error go to the same place, where their order shows."""
    with contextlib.suppress(OSError):
        return os.path.sameopenfile(1, 2) and bool(os.fstat(1).st_ino)  # on Windows, pipes have no number
    return False


class Screen:
    """Writes at once, for a terminal's echo, in which every delay shows."""

    def write(self, data: bytes) -> None:
        _write_all(1, data)

    def flush(self) -> None:
        pass


class Outlet:
    """Writes on a thread, so that a reader that stalls delays no signal or time-out, and keeps no device."""

    def __init__(self, descriptor: int, on_broken: Callable[[], None]) -> None:
        self.failure: OSError | None = None
        self.written = 0
        self._descriptor = descriptor
        self._on_broken = on_broken
        self._queue = OutputQueue(self._deliver, most_bytes=math.inf)  # its caller holds back while it `is_full`

    @property
    def is_full(self) -> bool:
        """Waits a moment, since a reader that is merely behind will soon have made room."""
        return not self._queue.wait_for_room(_MOST_WAITING_BYTES, _STALL_SECONDS)

    def write(self, data: bytes) -> None:
        self.written += len(data)
        self._queue.put("", data)

    def flush(self) -> None:
        pass

    def close(self, timeout: float | None) -> None:
        futures.wait([self._queue.close()], timeout)

    def _deliver(self, _stream: str, data: bytes) -> None:
        try:
            _write_all(self._descriptor, data)
        except OSError as error:
            self.failure = None if isinstance(error, BrokenPipeError) else error
            self._on_broken()


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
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
            _write_all(self._descriptor, data)


@contextlib.contextmanager
def output_that_never_waits() -> Generator[None]:
    """Replace standard output and error with files whose writes never block.

    A server needs this, since its heartbeats must go on even if nobody reads its output.
    """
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
        self._label = f"[{label}] ".encode()
        self._outlet = outlet
        self._rest = b""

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
