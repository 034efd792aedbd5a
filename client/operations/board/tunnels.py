"""Ports on this host that lead to a port of the device, or to its console."""

import asyncio
import contextlib
import logging
import socket
import sys
from concurrent.futures import Future, InvalidStateError

from ....common.backports import Self
from ....common.errors import ConfigError, FleetError
from ....common.net.addresses import Address
from ....common.net.listening import Listener
from ....common.net.nonblocking import NonBlocking
from ....common.net.sockets import explain
from ....common.net.stream import StreamConnection, bridge
from ....common.net.tcp import reset_on_close
from ....common.tasks import in_daemon_thread
from ....common.wire.features import CONSOLE, STREAMS
from ....common.wire.streams import ConnectPort, OpenConsole
from ...transport import background
from ...transport.calls import Calls

log = logging.getLogger("fleetrpc")

_FLUSH_SECONDS = 0.2  # pyserial discards what has arrived when it opens a port


def connection_to(host: str, port: int) -> ConnectPort:
    if not (type(port) is int and 0 < port < 65536):
        raise ConfigError(f"a port must be a number from 1 to 65535, not {port!r}")
    return ConnectPort(host, port)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {Address(host, port)} on this host: {explain(error)}") from None


async def open_stream(
    calls: Calls, request: ConnectPort | OpenConsole, waiting: type[NonBlocking] = NonBlocking
) -> StreamConnection:
    lease = calls.lease
    if lease.needs_attaching_again:
        lease = await in_daemon_thread(calls.live_lease)
    stream, opened = await lease.streams.open(request, waiting)
    if opened.failure:
        log.warning("worker %s: %s", calls.worker, opened.failure)
    return stream


def check_can_open(calls: Calls, request: ConnectPort | OpenConsole) -> None:
    calls.lease_for_stream(
        *((STREAMS, "forwarding a port") if isinstance(request, ConnectPort) else (CONSOLE, "a console"))
    )


class TunnelBase:
    """It takes over `server`, which is listening."""

    def __init__(self, calls: Calls, request: ConnectPort | OpenConsole, server: socket.socket) -> None:
        self.host, self.port = server.getsockname()[:2]
        self.url = f"socket://{Address(self.host, self.port)}"
        try:
            check_can_open(calls, request)
        except BaseException:
            server.close()
            raise
        self._calls = calls
        self._request = request
        self._stopping = Future[None]()
        self._serving = background.submit(self._serve(server))
        calls.on_end.add(self._stop)

    def __repr__(self) -> str:
        return f"<Tunnel from {Address(self.host, self.port)} to {self._calls.worker}>"

    def _stop(self) -> None:
        self._calls.on_end.discard(self._stop)
        with contextlib.suppress(InvalidStateError):
            self._stopping.set_result(None)

    async def _serve(self, server: socket.socket) -> None:
        listener = Listener(self._carry, sys.maxsize)
        listener.adopt(server)
        self._trust = listener.trust
        try:
            await asyncio.wrap_future(self._stopping)
        finally:
            await listener.close()

    async def _carry(self, sock: socket.socket, _peer: Address) -> None:
        self._trust(sock.fileno())
        if isinstance(self._request, OpenConsole):
            await asyncio.sleep(_FLUSH_SECONDS)
        try:
            stream = await open_stream(self._calls, self._request)
        except FleetError as error:
            log.warning("%s", error)
            reset_on_close(sock)
            return sock.close()
        with contextlib.closing(stream):
            return await bridge(stream, sock)


class Tunnel(TunnelBase):
    """A port on this host that leads to the device, until it or its session is closed. Use it in `with`.

    Attributes:
        host, port: Where it listens.
        url: The same, as pyserial's `serial_for_url` takes it.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening, and end the connections that are open."""
        self._stop()
        background.await_end(self._serving)
