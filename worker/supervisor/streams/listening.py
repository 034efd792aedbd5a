"""Listens on the device for a client, which takes each connection over on a stream of its own."""

import asyncio
import contextlib
import itertools
import os
import secrets
import socket

from ....common import limits
from ....common.errors import ConfigError, RefusedError
from ....common.net.addresses import LOOPBACK
from ....common.net.listening import bind_for_forwarding
from ....common.net.pumping import bridge
from ....common.net.sockets import explain
from ....common.net.stream import StreamConnection
from ....common.net.tcp import configure, reset_on_close
from ....common.tasks import Tasks
from ....common.wire.streams import Accept, Incoming, Listen, Listening, Opened
from ...storage.work_dir import WorkDir
from ..attaching.attachment import Attachment

_ANNOUNCED_AT_ONCE = 32  # the others wait in the kernel's queue
_FIRST_ORDINARY_PORT = 1024
_numbers = itertools.count(1)


async def serve_listen(stream: StreamConnection, request: Listen, work_dir: WorkDir, attachment: Attachment) -> None:
    async def accept_from(server: socket.socket) -> None:
        server.setblocking(False)
        while True:
            await room.acquire()
            announcing.start(announce((await loop.sock_accept(server))[0]))

    async def announce(sock: socket.socket) -> None:
        number, taken = next(_numbers), loop.create_future()
        attachment.incoming[number] = sock, taken
        try:
            with contextlib.suppress(OSError):
                async with sending:
                    await stream.send_message(Incoming(number))
                await asyncio.wait([taken], timeout=limits.STALL_SECONDS)
        finally:
            room.release()
            if attachment.incoming.pop(number, None):
                reset_on_close(sock)
                sock.close()

    loop, announcing = asyncio.get_running_loop(), Tasks()
    room, sending = asyncio.Semaphore(_ANNOUNCED_AT_ONCE), asyncio.Lock()
    try:
        with contextlib.ExitStack() as closing:
            servers, listening = _listen(request, work_dir, closing)
            await stream.send_message(Opened())
            await stream.send_message(listening)
            waits = [asyncio.create_task(each) for each in (stream.receive(), *map(accept_from, servers))]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in waits:
                    each.cancel()
                await asyncio.gather(*waits, return_exceptions=True)
        await announcing.wait()
    finally:
        announcing.cancel()


async def serve_accept(stream: StreamConnection, request: Accept, attachment: Attachment) -> None:
    if not (waiting := attachment.incoming.pop(request.number, None)):
        raise RefusedError("a connection from the device waited too long for this host, and was reset")
    sock, taken = waiting
    taken.set_result(None)
    with sock, contextlib.suppress(OSError):
        configure(sock)
        await stream.send_message(Opened())
        await bridge(stream, sock)


def _listen(request: Listen, work_dir: WorkDir, closing: contextlib.ExitStack) -> tuple[list[socket.socket], Listening]:
    if request.port is None:
        server, path = work_dir.listen_for_programs(f"socket-{secrets.token_hex(4)}")
        closing.enter_context(server)
        closing.callback(_remove, server.getsockname())
        return [server], Listening(path=path)
    if work_dir.session_user and 0 < request.port < _FIRST_ORDINARY_PORT:  # the supervisor is root
        raise ConfigError(f"the lease's user may not listen on port {request.port}; choose one from 1024 on")
    try:
        servers = [closing.enter_context(each) for each in bind_for_forwarding(LOOPBACK, request.port)]
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on port {request.port} of the device: {explain(error)}") from None
    return servers, Listening(servers[0].getsockname()[1])


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
