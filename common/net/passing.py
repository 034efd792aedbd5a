"""The relay's fast path. It joins two plain sockets by callbacks, which cost less for each piece than `splice`."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from .. import limits
from ..tasks import settle

_buffer = memoryview(bytearray(limits.MIB))  # for all connections, since fresh memory is slow to receive into


async def pass_between(one: socket.socket, other: socket.socket, count: Callable[[int], None]) -> None:
    """Carry bytes both ways. Once one direction has ended, the other has a while for its last words."""
    directions = _Direction(one, other, count), _Direction(other, one, count)
    endings = [each.ended for each in directions]
    try:
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(endings, timeout=limits.HANDSHAKE_SECONDS)
    finally:
        for each in directions:
            each.stop()


class _Direction:
    """Nothing is read until the last piece is written, so memory is constant."""

    def __init__(self, source: socket.socket, sink: socket.socket, count: Callable[[int], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended = self._loop.create_future()
        self._source = source
        self._sink = sink
        self._count = count
        self._loop.add_reader(source, self._read)

    def stop(self) -> None:
        self._loop.remove_reader(self._source)
        self._loop.remove_writer(self._sink)

    def _read(self) -> None:
        try:
            size = self._source.recv_into(_buffer)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        self._count(size)
        if not size:
            self.stop()
            with contextlib.suppress(OSError):
                self._sink.shutdown(socket.SHUT_WR)
            settle(self.ended, None)
        elif rest := self._send(_buffer[:size]):
            self.stop()
            self._loop.add_writer(self._sink, self._write_rest, memoryview(bytes(rest)))

    def _write_rest(self, data: memoryview) -> None:
        self.stop()
        if rest := self._send(data):
            self._loop.add_writer(self._sink, self._write_rest, rest)
        else:
            self._loop.add_reader(self._source, self._read)

    def _send(self, data: memoryview) -> memoryview:
        """Returns what is left. A sink that has gone takes everything, since the other direction reports that."""
        try:
            return data[self._sink.send(data) :]
        except BlockingIOError:
            return data
        except OSError:
            return data[:0]
