"""The pipes of a program on the device, as files of this process."""

import io
from typing import Any

from ....common.net.stream import PIECE_BYTES
from ....common.wire.streams import BYTES, NO_MORE_BYTES
from .stream import CommandStream

CutShort = dict[int, Exception]  # by kind of output: why its pipe ends before all of it has come


class OutputPipe(io.RawIOBase):
    """The reading end of a pipe with a command's output. It raises at the end if the output was cut short."""

    def __init__(self, descriptor: int, kind: int, cut_short: CutShort) -> None:
        self._file = io.FileIO(descriptor)
        self._kind = kind
        self._cut_short = cut_short

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int | None:
        count = self._file.readinto(buffer)
        if count == 0 and self._kind in self._cut_short:
            raise self._cut_short[self._kind]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class InputPipe(io.RawIOBase):
    def __init__(self, running: CommandStream) -> None:
        self._running = running

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), PIECE_BYTES):
            if not self._running.send(BYTES, bytes(view[start : start + PIECE_BYTES])):
                raise BrokenPipeError("the program has ended")
        return len(view)

    def close(self) -> None:
        if not self.closed:
            self._running.send(NO_MORE_BYTES)
        super().close()
