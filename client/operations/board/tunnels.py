"""Ports on this host that lead to a port of the device, or to its console."""

import asyncio
import contextlib
import functools
import logging
import socket
import sys
from concurrent.futures import Future, InvalidStateError

from ....common.backports import Self
from ....common.errors import ConfigError, FleetError
from ....common.net.addresses import Address
from ....common.net.listening import Listener, bind_for_forwarding
from ....common.net.pumping import bridge
from ....common.net.sockets import explain
from ....common.net.tcp import reset_on_close
from ....common.wire.features import SERIAL_CONTROL
from ....common.wire.streams import ConnectPort, OpenConsole
from ...transport import background
from ...transport.calls import Calls
from .opening import calls_for, open_stream

log = logging.getLogger("fleetrpc")

_FLUSH_SECONDS = 0.2  # pyserial discards what has arrived when it opens a port


def connection_to(host: str, port: int) -> ConnectPort:
    if not (type(port) is int and 0 < port < 65536):
        raise ConfigError(f"a port must be a number from 1 to 65535, not {port!r}")
    return ConnectPort(host, port)


def listen(host: str, port: int) -> list[socket.socket]:
    try:
        return bind_for_forwarding(host, port)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {Address(host, port)} on this host: {explain(error)}") from None


class TunnelBase:
    """It takes over `servers`, which are listening."""

    def __init__(self, calls: Calls, request: ConnectPort | OpenConsole, servers: list[socket.socket]) -> None:
        self.host, self.port = servers[0].getsockname()[:2]
        self.url = f"socket://{Address(self.host, self.port)}"
        try:
            self._calls = calls_for(calls, request)
        except BaseException:
            for server in servers:
                server.close()
            raise
        self._session = calls  # this reference keeps the lease from being released
        self._request = request
        self._stopping = Future[None]()
        self._servings = [background.submit(self._serve(server, request)) for server in servers]
        calls.on_end.add(self._stop)

    def __repr__(self) -> str:
        return f"<Tunnel from {Address(self.host, self.port)} to {self._calls.worker}>"

    @functools.cached_property
    def rfc2217_url(self) -> str:
        """Of a console: another URL for pyserial, which also carries the speed, DTR, RTS and break."""
        if not isinstance(self._request, OpenConsole):
            raise AttributeError("only a console has an rfc2217_url")
        request = OpenConsole(history=False, is_rfc2217=True)
        self._calls.require(SERIAL_CONTROL, "controlling the serial port")
        servers = listen(self.host, 0)
        url = f"rfc2217://{Address(*servers[0].getsockname()[:2])}"
        self._servings += [background.submit(self._serve(server, request)) for server in servers]
        return url

    def _stop(self) -> None:
        self._session.on_end.discard(self._stop)
        with contextlib.suppress(InvalidStateError):
            self._stopping.set_result(None)

    async def _serve(self, server: socket.socket, request: ConnectPort | OpenConsole) -> None:
        async def carry(sock: socket.socket, _peer: Address) -> None:
            listener.trust(sock.fileno())
            await self._carry(sock, request)

        listener = Listener(carry, sys.maxsize)
        listener.adopt(server)
        try:
            await asyncio.wrap_future(self._stopping)
        finally:
            await listener.close()

    async def _carry(self, sock: socket.socket, request: ConnectPort | OpenConsole) -> None:
        try:
            stream = await open_stream(self._calls, request)
        except FleetError as error:
            log.warning("%s", error)
            reset_on_close(sock)
            return sock.close()
        with contextlib.closing(stream):
            if isinstance(request, OpenConsole) and not request.is_rfc2217:
                await asyncio.sleep(_FLUSH_SECONDS)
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
        for serving in self._servings:
            background.await_end(serving)
