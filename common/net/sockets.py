"""Small operations on bare sockets, for the moments before a connection has an owner."""

import asyncio
import os
import socket

from .. import limits
from ..wire.control import M, expect
from ..wire.schema import Message
from .stream import StreamConnection


def explain(error: BaseException) -> str:
    """Returns an error's cause in a few words."""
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
    return await StreamConnection(sock).read_exactly(size)


async def read_message(sock: socket.socket, kind: type[M]) -> M:
    return expect(await StreamConnection(sock).receive_message(limits.GREETING_BYTES), kind)


async def write_message(sock: socket.socket, message: Message) -> None:
    await StreamConnection(sock).send_message(message)
