"""The worker's cache as a session user reaches it, through worker/supervisor/process/cache_service.py."""

import contextlib
import os
import socket
from collections.abc import Generator, Iterable
from typing import BinaryIO

from ...common import limits
from ...common.errors import LimitError
from ...common.wire.values import Buffer


class RemoteCache:
    """The cache as a session reaches it through the supervisor.

    It has the methods of `Cache` that sessions use, and is its own `Addition`.
    """

    def __init__(self, descriptor: int, limit: int) -> None:
        self._requests = socket.socket(fileno=descriptor)
        self._requests.set_inheritable(False)
        self._limit = limit
        self._sizes: dict[str, int] = {}  # of the entries that are being added, and fit

    def open(self, digest: str) -> BinaryIO | None:
        with self._ask(digest) as answer:
            descriptors = socket.recv_fds(answer, limits.KIB, 1)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return open(descriptors[0], "rb") if descriptors else None

    @contextlib.contextmanager
    def adding(self, sizes: dict[str, int]) -> Generator["RemoteCache"]:
        room, self._sizes = self._limit, {}
        for digest, size in sizes.items():
            if size <= room:
                room -= size
                self._sizes[digest] = size
        yield self

    def store(self, digest: str, chunks: Iterable[Buffer]) -> None:
        if digest not in self._sizes:
            return
        with self._ask(f"{digest} {self._sizes[digest]}") as sock, contextlib.suppress(ConnectionError):
            with contextlib.suppress(ConnectionError):  # the cache has no room for it, or has failed
                for chunk in chunks:
                    sock.sendall(chunk)
                sock.shutdown(socket.SHUT_WR)
            if failure := sock.recv(limits.KIB):
                raise LimitError(failure.decode())

    def _ask(self, request: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [request.encode()], [theirs.fileno()])
        return ours
