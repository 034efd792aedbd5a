"""The cache, for a session whose user may not enter its folder. worker/session/remote_cache.py is the other end.

Each request is one message, which brings a socket of its own for the answer, so an interrupted one spoils no other.
"""

import contextlib
import functools
import socket
from collections.abc import Callable, Iterator

from ....common import limits
from ....common.errors import FleetError
from ....common.tasks import on_daemon_thread
from ...storage.cache import Cache


def serve_cache(cache: Callable[[], Cache]) -> socket.socket:
    """Start the service, and return the session's end of it. It stops when that is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    on_daemon_thread(functools.partial(_serve, ours, cache))
    return theirs


def _serve(requests: socket.socket, cache: Callable[[], Cache]) -> None:
    with requests:
        while descriptors := (received := socket.recv_fds(requests, limits.KIB, 1))[1]:
            with socket.socket(fileno=descriptors[0]) as sock, contextlib.suppress(OSError, ValueError):
                _answer(sock, cache(), *received[0].decode().split()[:2])


def _answer(sock: socket.socket, cache: Cache, digest: str, size: str = "") -> None:
    """Store an entry if a size is given, and otherwise hand it out. Any text in the answer is a failure."""
    try:
        if size:
            with cache.adding({digest: abs(int(size))}) as addition:
                addition.store(digest, _received(sock, int(size)))
        elif entry := cache.open(digest):
            with entry:
                socket.send_fds(sock, [b"f"], [entry.fileno()])
    except FleetError as error:
        sock.sendall(error.message.encode())


def _received(sock: socket.socket, size: int) -> Iterator[bytes]:
    while size > 0 and (chunk := sock.recv(min(size, limits.MIB))):
        size -= len(chunk)
        yield chunk
