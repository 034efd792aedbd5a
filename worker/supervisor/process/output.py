"""What the template and its sessions print."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable

from ....common import limits
from ....common.text import SHOW_BYTES
from ...host.pipes import has_unread_bytes

_PIPE_BYTES = limits.MIB  # as much as a pipe can be made to hold


class OutputPipes:
    """Two pipes that outlive every session. `sink` gets each piece, and `tail` keeps the end."""

    def __init__(self, before_reading: Callable[[], None]) -> None:
        self._before_reading = before_reading
        self.sink: Callable[[str, bytes], None] = self.show
        self.pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self._tail = b""
        for stream, (reader, _) in self.pipes.items():
            os.set_blocking(reader, False)
            asyncio.get_running_loop().add_reader(reader, self._read, stream)

    @staticmethod
    def show(_stream: str, data: bytes) -> None:
        """Outside a lease, output is the preloads', and belongs to whoever started the worker."""
        sys.stderr.buffer.write(data)

    def flush(self) -> None:
        """Give the sink what has been printed so far."""
        for stream in self.pipes:
            self._read(stream)

    def take_tail(self) -> str:
        self.flush()
        tail = self._tail
        self._tail = b""
        return tail.decode(errors=SHOW_BYTES)

    def close(self) -> None:
        for reader, writer in self.pipes.values():
            asyncio.get_running_loop().remove_reader(reader)
            os.close(reader)
            os.close(writer)

    def _read(self, stream: str) -> None:
        if has_unread_bytes(self.pipes[stream][0]):
            self._before_reading()
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.pipes[stream][0], _PIPE_BYTES)
            self._tail = (self._tail + data)[-limits.OUTPUT_TAIL_BYTES :]
            self.sink(stream, data)
