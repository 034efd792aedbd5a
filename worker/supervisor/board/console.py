"""What a board's console has printed during one lease. Each lease has its own, so no holder sees another's."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import Future

from ....common import limits
from ....common.errors import RefusedError
from ....common.net.stream import PIECE_BYTES
from ....common.tasks import in_daemon_thread, on_daemon_thread
from ...host.serial_port import SerialPort

_OPEN_SECONDS = 5.0
_CLOSE_SECONDS = 5.0


class Console:
    def __init__(self, url: str, baud: int) -> None:
        loop = asyncio.get_running_loop()
        self.port = SerialPort(url, baud, lambda data: loop.call_soon_threadsafe(self._add, data))
        self._is_lent = self._has_ended = False
        self._reading: Future[None] | None = None
        self._kept = bytearray()
        self._dropped = 0  # bytes before those that are kept
        self._has_grown = asyncio.Event()

    @property
    def trouble(self) -> str:
        return "its console is lent to a command (--take-console)" if self._is_lent else self.port.trouble

    async def open(self) -> None:
        self._reading = on_daemon_thread(self.port.reading())
        await asyncio.to_thread(self.port.was_tried.wait, _OPEN_SECONDS)

    async def close(self) -> None:
        self.port.stop()
        if self._reading:
            await asyncio.wait([asyncio.wrap_future(self._reading)], timeout=_CLOSE_SECONDS)

    @contextlib.asynccontextmanager
    async def lent(self) -> AsyncGenerator[None]:
        """Leave the port to another program. Opening it again puts its settings back."""
        if self._is_lent:
            raise RefusedError("its console is lent to another command already")
        self._is_lent = True
        try:
            await self.close()
            yield
        finally:
            self._is_lent = False
            if not self._has_ended:
                await self.open()

    async def end(self) -> None:
        self._has_ended = True
        await self.close()

    def note(self, text: str) -> None:
        self._add(_as_note(text))

    def last(self, count: int) -> bytes:
        return bytes(self._kept[max(0, len(self._kept) - count) :])

    async def write(self, data: bytes) -> None:
        await in_daemon_thread(lambda: self.port.write(data))

    def follow(self, *, history: bool) -> AsyncIterator[bytes]:
        return self._follow(0 if history else self._dropped + len(self._kept))

    async def _follow(self, position: int) -> AsyncIterator[bytes]:
        while True:
            if (missed := self._dropped - position) > 0:
                position += missed
                yield _as_note(f"{missed} bytes of the console dropped")
            elif piece := bytes(self._kept[position - self._dropped : position - self._dropped + PIECE_BYTES]):
                position += len(piece)
                yield piece
            else:
                await self._has_grown.wait()

    def _add(self, data: bytes) -> None:
        self._kept += data
        excess = max(0, len(self._kept) - limits.CONSOLE_BYTES)
        del self._kept[:excess]
        self._dropped += excess
        self._has_grown.set()
        self._has_grown = asyncio.Event()


def _as_note(text: str) -> bytes:
    return f"\r\n[fleetrpc: {text}]\r\n".encode()
