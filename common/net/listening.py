"""Accepting connections, and keeping strangers from using up the server.

A connection is a stranger until its owner calls `trust`. Strangers have a time limit. When there are
too many, the oldest goes, so that a crowd of silent ones cannot keep a real peer out.
"""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from .. import limits
from ..errors import ConfigError
from ..tasks import Tasks
from .addresses import LOOPBACK, Address, address_of
from .sockets import explain
from .tcp import configure, hang_up

log = logging.getLogger("fleetrpc")
Handler = Callable[[socket.socket, Address], Coroutine[Any, Any, None]]

_BACKLOG = 16384  # the kernel lowers this to its own limit
_ACCEPTS_AT_ONCE = 32


def bind(host: str, ports: range) -> socket.socket:
    """Listen on the first free port of `ports`."""
    if host == "::" and not socket.has_dualstack_ipv6():  # everywhere, on a machine without IPv6
        host = "0.0.0.0"
    problem = OSError(errno.EINVAL, "no port")
    for port in ports:
        try:
            choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            family, *_, where = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
            return socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
        except OSError as error:
            problem = error
    advice = (
        "stop what uses it or choose another --port" if problem.errno == errno.EADDRINUSE else "check --host and --port"
    )
    raise ConfigError(f"cannot listen on {Address(host, ports.start)}: {explain(problem)}; {advice}")


def bind_for_forwarding(host: str, port: int) -> list[socket.socket]:
    """Listen at `host`, and also at `::1` if `localhost` is to lead there. Another program could otherwise have it."""
    while True:
        with contextlib.ExitStack() as undo:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            servers = [undo.enter_context(socket.create_server((host, port), family=family, backlog=_BACKLOG))]
            bound_host, bound_port = servers[0].getsockname()[:2]
            try:
                if bound_host in (LOOPBACK, "0.0.0.0"):
                    servers.append(socket.create_server(("::1", bound_port), family=socket.AF_INET6, backlog=_BACKLOG))
            except OSError as error:  # any other cause is a machine without IPv6
                if error.errno == errno.EADDRINUSE and port:
                    raise OSError(f"another program listens on [::1]:{port}") from None
                if error.errno == errno.EADDRINUSE:
                    continue
            undo.pop_all()
            return servers


class Listener:
    """Gives each connection to `handler`, which then owns it, unless it raises."""

    def __init__(self, handler: Handler, most_strangers: int) -> None:
        self.address: Address | None = None
        self._handler = handler
        self._most_strangers = most_strangers
        self._server: socket.socket | None = None
        self._strangers: dict[int, tuple[socket.socket, asyncio.TimerHandle]] = {}
        self._tasks = Tasks()

    def listen(self, host: str, ports: range) -> Address:
        """Start listening, or move to another address."""
        self._stop_listening()
        return self.adopt(bind(host, ports))

    def adopt(self, server: socket.socket) -> Address:
        """Accept from a socket that is listening already."""
        self._server = server
        server.setblocking(False)
        self._watch()
        self.address = Address(*server.getsockname()[:2])
        return self.address

    def admit(self, sock: socket.socket, peer: Address) -> None:
        self.trust(sock.fileno())  # forgets a closed stranger that had the same descriptor
        if len(self._strangers) >= self._most_strangers:
            self._expel(next(iter(self._strangers)))
        timer = asyncio.get_running_loop().call_later(limits.HANDSHAKE_SECONDS, self._expel, sock.fileno())
        self._strangers[sock.fileno()] = sock, timer
        self._tasks.start(self._serve(sock, peer))

    def trust(self, descriptor: int) -> None:
        if stranger := self._strangers.pop(descriptor, None):
            stranger[1].cancel()

    async def close(self) -> None:
        self._stop_listening()
        await self._tasks.close()
        for descriptor in list(self._strangers):
            self._expel(descriptor)

    def _watch(self) -> None:
        if self._server:
            asyncio.get_running_loop().add_reader(self._server, self._accept, self._server)

    def _stop_listening(self) -> None:
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server)
            self._server.close()
            self._server = None

    def _accept(self, server: socket.socket) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, peer = server.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                log.warning("cannot accept connections: %s; raise the open-file limit (ulimit -n)", explain(error))
                if self._strangers:
                    self._expel(next(iter(self._strangers)))
                asyncio.get_running_loop().remove_reader(server)
                asyncio.get_running_loop().call_later(0.5, self._watch)
                return
            self.admit(sock, address_of(peer))

    async def _serve(self, sock: socket.socket, peer: Address) -> None:
        try:
            configure(sock)
            await self._handler(sock, peer)
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError):
                raise

    def _expel(self, descriptor: int) -> None:
        hang_up(self._strangers[descriptor][0])
        self.trust(descriptor)
