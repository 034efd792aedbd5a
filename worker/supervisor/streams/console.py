"""Carries the console over a stream."""

import asyncio
import contextlib

from ....common.errors import RefusedError
from ....common.net.stream import StreamConnection
from ....common.wire.streams import BYTES, NO_MORE_BYTES, OpenConsole, Opened
from ..board.console import Console


async def serve_console(stream: StreamConnection, request: OpenConsole, console: Console | None) -> None:
    """Carry the console both ways, until the client has no more to send."""

    async def send_output() -> None:
        with contextlib.suppress(OSError):
            async for piece in output:
                async with sending_frame:
                    await stream.send(BYTES, piece)

    if not console:
        raise RefusedError("it has no --console")
    output, sending_frame = console.follow(history=request.history), asyncio.Lock()
    await stream.send_message(Opened(failure=console.trouble))
    sending = asyncio.create_task(send_output())
    try:
        with contextlib.suppress(OSError):
            while (received := await stream.receive())[0] == BYTES:
                await console.write(received[1])
            async with sending_frame:
                await stream.send(NO_MORE_BYTES)
    finally:
        sending.cancel()
