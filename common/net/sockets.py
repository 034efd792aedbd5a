"""Small operations on bare sockets, for the moments before a connection has an owner."""

import asyncio
import contextlib
import os
import socket

from .. import limits
from ..wire.control import M, expect
from ..wire.framing import HEADER, message_size
from ..wire.schema import Message, decode, framed


def configure(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def keep_alive(sock: socket.socket, interval: float) -> None:
    """Have the kernel probe a silent peer. This also keeps NAT boxes from forgetting the connection."""
    if sock.family not in (socket.AF_INET, socket.AF_INET6):
        return
    seconds = max(1, round(interval))
    with contextlib.suppress(OSError):  # the peer may have gone already
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", seconds), ("TCP_KEEPINTVL", seconds), ("TCP_KEEPCNT", 5)):
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def hang_up(sock: socket.socket) -> None:
    """End the connection for every thread and process that has it, and wake those that wait on it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def explain(error: BaseException) -> str:
    """An error's cause in a few words."""
    if isinstance(error, asyncio.TimeoutError):
        return "no answer"
    if isinstance(error, socket.gaierror):
        return str(error.strerror)
    if isinstance(error, OSError) and type(error).__module__ != "ssl" and error.errno:
        return os.strerror(error.errno)
    return str(error) or type(error).__name__


async def first_byte(sock: socket.socket) -> bytes:
    """The first byte, left unread. Empty if the peer hung up."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            return sock.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            readable = asyncio.Event()
            loop.add_reader(sock, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(sock)


async def read_exactly(sock: socket.socket, size: int) -> bytes:
    """Never reads ahead, so the socket can be handed on afterwards."""
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(sock, size - len(data))
        if not more:
            raise ConnectionError("the connection was closed")
        data += more
    return data


async def read_message(sock: socket.socket, kind: type[M]) -> M:
    size = message_size(await read_exactly(sock, HEADER.size), limits.GREETING_BYTES)
    return expect(decode(await read_exactly(sock, size)), kind)


async def write_message(sock: socket.socket, message: Message) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, framed(message))
