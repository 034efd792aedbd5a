"""One SSH connection: its sessions, its forwarded ports and its agent."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import asyncssh
from asyncssh.constants import DISC_BY_APPLICATION, OPEN_CONNECT_FAILED

from ...client import Session
from ...client.internal import Calls, DeviceListener, calls_of, open_stream
from ...common.errors import FleetError, RefusedError
from ...common.net.addresses import LOOPBACK, is_loopback
from ...common.net.stream import StreamConnection
from ...common.tasks import Tasks
from ...common.wire.features import LISTENING, STREAMS
from ...common.wire.streams import ConnectPort, Listen, Listening
from .channels import ChannelEnd, carry
from .session import CommandChannel

log = logging.getLogger("fleetrpc")

_LAST_WORDS_SECONDS = 1.0  # for sessions to say why they end


async def serve(sock: socket.socket, attaching: Future[Session]) -> None:
    """Serve one client until it leaves, or the attachment ends."""
    server = _Server(attaching)
    try:
        with contextlib.suppress(asyncssh.Error, OSError):  # the client has left, or has been told why not
            connection = await asyncssh.run_server(
                sock,
                config=None,
                server_factory=lambda: server,
                server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],  # pyright: ignore[reportUnknownMemberType]
                encryption_algs=["aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr"],
                server_version="OpenSSH_compatible_fleetrpc",  # ssh tells only such a server that its output is closed
                encoding=None,
                line_editor=False,
                gss_host=None,
                max_sessions=None,
                login_timeout=0,  # attaching has its own limit
            )
            await connection.wait_closed()
    finally:
        await server.close()


class _Server(asyncssh.SSHServer):
    _connection: asyncssh.SSHServerConnection
    _calls: Calls

    def __init__(self, attaching: Future[Session]) -> None:
        self._attaching = attaching
        self._tasks, self._sessions = Tasks(), Tasks()
        self._listeners: list[DeviceListener] = []
        self._watch: asyncio.Task[None] | None = None
        self._agent: asyncio.Task[Listening] | None = None

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])
        await self._tasks.close()
        await self._sessions.close()
        for listener in self._listeners:
            await listener.close()

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    async def begin_auth(self, username: str) -> bool:
        """Wait for the attachment, and let ssh in without asking for anything.

        The token is the only credential, so the user's name does not matter.
        """
        try:
            self._calls = calls_of(await asyncio.shield(asyncio.wrap_future(self._attaching)))
        except FleetError as error:
            raise _disconnection(error) from None
        self._watch = self._connection.create_task(self._end_with_attachment())
        return False

    def session_requested(self) -> CommandChannel:
        return CommandChannel(self._calls, self._sessions, self._agent_socket)

    async def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        async def carry_and_close() -> None:
            with contextlib.closing(stream):
                await carry(end, stream, self._calls)

        try:
            self._calls.require(STREAMS, "forwarding a port")
            stream = await open_stream(self._calls, ConnectPort(dest_host, dest_port))
        except FleetError as error:
            log.warning("%s", error)  # ssh, at the block's LogLevel, would not show it
            raise asyncssh.ChannelOpenError(OPEN_CONNECT_FAILED, str(error)) from None
        end = ChannelEnd()
        self._tasks.start(carry_and_close())
        return end

    async def server_requested(self, listen_host: str, listen_port: int) -> asyncssh.SSHListener | bool:
        async def open_channel(end: ChannelEnd) -> None:
            await self._connection.create_connection(lambda: end, listen_host, listening.port or 0, LOOPBACK)

        try:
            if not is_loopback(listen_host):
                raise RefusedError(f"only the device's loopback can be forwarded from, and not {listen_host or '*'}")
            listener, listening = await self._listen(Listen(listen_port), open_channel)
        except FleetError as error:
            log.warning("%s", error)
            return False
        return _Forwarding(listening.port or 0, lambda: self._tasks.start(listener.stop_listening()))

    def unix_connection_requested(self, dest_path: str) -> bool:
        log.warning("the Unix socket %s cannot be forwarded; use a TCP port", dest_path)
        return False

    def unix_server_requested(self, listen_path: str) -> bool:
        return self.unix_connection_requested(listen_path)

    async def _agent_socket(self) -> str:
        async def open_channel(end: ChannelEnd) -> None:
            connection: Any = self._connection
            await connection.create_agent_connection(lambda: end)

        async def listen() -> Listening:
            return (await self._listen(Listen(), open_channel))[1]

        self._agent = self._agent or asyncio.create_task(listen())
        return (await self._agent).path or ""

    async def _listen(
        self, request: Listen, open_channel: Callable[[ChannelEnd], Awaitable[None]]
    ) -> tuple[DeviceListener, Listening]:
        async def carry_to_client(stream: StreamConnection) -> None:
            with contextlib.suppress(asyncssh.ChannelOpenError):  # of which ssh tells its user
                await open_channel(end := ChannelEnd())
                await carry(end, stream, self._calls)

        self._calls.require(LISTENING, "forwarding an agent or a port from the device")
        self._listeners.append(listener := DeviceListener(self._calls, request, carry_to_client))
        return listener, await listener.start()

    async def _end_with_attachment(self) -> None:
        lease = self._calls.lease
        await asyncio.wait([asyncio.wrap_future(lease.finished)])
        await asyncio.wait([self._tasks.start(self._sessions.wait())], timeout=_LAST_WORDS_SECONDS)
        raise _disconnection(await lease.streams.cause_of(ConnectionError()))


def _disconnection(error: FleetError) -> asyncssh.DisconnectError:
    """Raised in a task of the connection, it disconnects without first closing channels, which ssh takes for success.

    ssh shows its text also where it hides a ProxyCommand's own output, as it does with ControlPersist.
    """
    return asyncssh.DisconnectError(DISC_BY_APPLICATION, f"fleetrpc: {error}")


class _Forwarding(asyncssh.SSHListener):
    def __init__(self, port: int, stop: Callable[[], object]) -> None:
        super().__init__()
        self._port = port
        self._stop = stop

    def get_port(self) -> int:
        return self._port

    def close(self) -> None:
        self._stop()
