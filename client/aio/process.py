"""A program on the device, for asyncio."""

import asyncio
import contextlib
import socket
import subprocess
from typing import IO

from ...common.backports import Self
from ...common.errors import FleetError
from ...common.wire.streams import BYTES, ERROR_BYTES
from ..operations.commands import popen
from ..operations.commands.input import read_and_close
from ..operations.commands.pipes import CutShort
from ..operations.commands.popen import PopenOptions
from ..operations.commands.running import Arguments
from ..transport.calls import Calls
from .bridge import Closing

_INPUT = 0  # beside the kinds of output


class RemoteProcess(popen.ProcessBase, Closing):
    """A running program, as `asyncio.subprocess` has it. Leaving its block waits for it, or on an error kills it.

    Attributes:
        args, pid: Its arguments, and its process id on the device.
        stdin, stdout, stderr: An asyncio stream of bytes for each that was `subprocess.PIPE`, and otherwise None.
    """

    stdin: asyncio.StreamWriter | None = None
    stdout: asyncio.StreamReader | None = None
    stderr: asyncio.StreamReader | None = None
    _pipes: list[asyncio.StreamWriter]

    @classmethod
    async def _start(cls, calls: Calls, args: Arguments, options: PopenOptions) -> Self:
        def make_pipe(kind: int, mode: str = "wb") -> IO[bytes]:
            ends[kind], theirs = socket.socketpair()  # which, unlike a pipe, every event loop can watch
            with theirs:
                return theirs.makefile("wb") if mode == "wb" else theirs.makefile("rb")

        if options.get("text") or "bufsize" in options:
            raise TypeError("asyncio's streams carry bytes, so its popen has no `text` or `bufsize`")
        ends: dict[int, socket.socket] = {}
        cut_short: CutShort = {}
        self = await asyncio.to_thread(cls, calls, args, options, make_pipe, cut_short)
        if options.get("stdin") == subprocess.PIPE:
            self._running.feed(read_and_close(make_pipe(_INPUT, "rb")))
        streams = {kind: await _open(sock, _Output(kind, cut_short)) for kind, sock in ends.items()}
        self._pipes = [writer for _, writer in streams.values()]
        self.stdin = streams[_INPUT][1] if _INPUT in streams else None
        self.stdout, self.stderr = (streams[kind][0] if kind in streams else None for kind in (BYTES, ERROR_BYTES))
        return self

    async def __aexit__(self, *error: object) -> None:
        if not any(error):
            return await self.close()
        self.kill()
        with contextlib.suppress(FleetError):
            await self.close()
        return None

    async def close(self) -> None:
        """Close its pipes, and wait for it."""
        for pipe in self._pipes:
            pipe.close()
        await self.wait()

    async def wait(self) -> int:
        """Wait until it has ended, and give its exit code."""
        return (await asyncio.gather(*map(asyncio.wrap_future, self._needed_for_wait())))[0].returncode

    async def communicate(self, input: bytes | None = None) -> tuple[bytes | None, bytes | None]:
        """Send `input`, read its standard output and error to their ends, wait for it, and give the two."""

        async def read(reader: asyncio.StreamReader | None) -> bytes | None:
            return reader and await reader.read()

        if self.stdin:
            self.stdin.write(input or b"")
            self.stdin.close()
        elif input:
            raise ValueError("input needs stdin=subprocess.PIPE")
        stdout, stderr = await asyncio.gather(read(self.stdout), read(self.stderr))
        await asyncio.wrap_future(self._delivery)
        await self.close()
        return stdout, stderr


class _Output(asyncio.StreamReader):
    """A reader of a command's output. It raises an error at the end if the output was cut short."""

    def __init__(self, kind: int, cut_short: CutShort) -> None:
        super().__init__()
        self._kind = kind
        self._cut_short = cut_short

    def feed_eof(self) -> None:
        if self._kind in self._cut_short:
            self.set_exception(self._cut_short[self._kind])
        super().feed_eof()


async def _open(sock: socket.socket, reader: asyncio.StreamReader) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    loop = asyncio.get_running_loop()
    transport, protocol = await loop.create_connection(lambda: asyncio.StreamReaderProtocol(reader), sock=sock)
    return reader, asyncio.StreamWriter(transport, protocol, reader, loop)


start_process = RemoteProcess._start  # pyright: ignore[reportPrivateUsage]
