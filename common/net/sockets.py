"""Small operations on bare sockets, for the moments before a connection has an owner."""

import asyncio
import os
import socket

from .. import limits
from ..wire.control import M, expect
from ..wire.framing import HEADER, message_size
from ..wire.protocols import LEASE_PROTOCOL
from ..wire.schema import Message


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
    while True:
        try:
            return sock.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            await readable(sock)


async def readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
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
    return expect(LEASE_PROTOCOL.decode(await read_exactly(sock, size)), kind)


async def write_message(sock: socket.socket, message: Message) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, LEASE_PROTOCOL.framed(message))
