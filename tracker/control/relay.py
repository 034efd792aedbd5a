"""Sessions with workers that can only dial out. Both ends dial in here, and the bytes pass through unread."""

import asyncio
import contextlib
import hmac
import logging
import resource
import socket
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator

from aiohttp import web

from ...common import limits
from ...common.backports import timeout
from ...common.errors import FleetError, LimitError, RefusedError
from ...common.net.addresses import address_of
from ...common.net.passing import pass_between
from ...common.net.sockets import read_exactly, read_message, write_message
from ...common.net.tcp import keep_alive
from ...common.net.websocket import WebSocket, end_of, relay
from ...common.settings.credentials import new_secret, proof
from ...common.tasks import settle
from ...common.wire.control import DialBack
from ...common.wire.lease import Proceed
from ...common.wire.relay import MAGIC, JoinRelay, RelayChallenge
from ..auth.access import CALLER
from ..fleet import Fleet
from ..leases.records import LeaseRecord, WorkerRecord
from .accepting import accept_websocket

log = logging.getLogger("fleetrpc")

_Arrival = socket.socket | WebSocket

_DESCRIPTORS_FOR_EACH_CONNECTION = 8  # it takes two, so one user gets a quarter of them


class Relay:
    """`trust` is told of each plain connection that has shown its right."""

    def __init__(
        self, fleet: Fleet, count: Callable[[int], None], heartbeat: float, trust: Callable[[int], None]
    ) -> None:
        self._heartbeat = heartbeat
        self.count = count
        self._fleet = fleet
        self._trust = trust
        self._expected: dict[str, tuple[asyncio.Future[_Arrival], asyncio.Event]] = {}
        self._open_by_user = Counter[str]()
        self._most_for_a_user = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_FOR_EACH_CONNECTION

    async def client(self, request: web.Request) -> web.StreamResponse:
        lease = self._fleet.lease(request.match_info["lease"])
        request[CALLER].check_may_attach(self._fleet.rules.whole_of(lease))
        with self._counted(lease.user):
            await self._join_to(lease, websocket := await accept_websocket(request))
        return websocket.response

    async def worker(self, request: web.Request) -> web.StreamResponse:
        arrival, over = self._take_expected(request.match_info["id"])
        settle(arrival, websocket := await accept_websocket(request))
        await over.wait()
        return websocket.response

    async def serve_plain(self, sock: socket.socket) -> None:
        """Relay a plain connection.

        A refusal only closes the connection. Its peer then tries a WebSocket, and is told why.
        """
        with sock, contextlib.suppress(FleetError):
            await read_exactly(sock, len(MAGIC))
            await write_message(sock, RelayChallenge(nonce := new_secret(), str(address_of(sock.getsockname()))))
            joining = await read_message(sock, JoinRelay)
            if joining.call:
                arrival, over = self._take_expected(joining.call)
                await self._admit(sock)
                settle(arrival, sock)
                await over.wait()
            elif hmac.compare_digest(joining.proof, proof(self._fleet.relay_key(joining.lease), nonce)):
                lease = self._fleet.lease(joining.lease)
                with self._counted(lease.user):
                    await self._admit(sock)
                    await self._join_to(lease, sock)

    async def join_tvm(self, client: socket.socket, worker: WorkerRecord, opening: bytes) -> None:
        """Relay a TVM client, from which `opening` was already read. It has no TLS, so the worker opens a WebSocket."""
        async with self._dialled_back(worker, may_be_plain=False) as server:
            await end_of(server).write(opening)
            await relay(client, server, self.count, self._heartbeat)

    async def _join_to(self, lease: LeaseRecord, client: _Arrival) -> None:
        try:
            async with self._dialled_back(self._fleet.worker(lease.worker), may_be_plain=True) as worker:
                if isinstance(client, socket.socket) and isinstance(worker, socket.socket):
                    await pass_between(client, worker, self.count)
                else:
                    await relay(client, worker, self.count, self._heartbeat)
        except RefusedError as error:
            log.warning("cannot relay lease %s: %s", lease.id, error)

    @contextlib.asynccontextmanager
    async def _dialled_back(self, worker: WorkerRecord, *, may_be_plain: bool) -> AsyncGenerator[_Arrival]:
        call = new_secret()
        arrival, over = self._expected[call] = asyncio.Future[_Arrival](), asyncio.Event()
        try:
            if worker.connection:
                worker.connection.send(DialBack(call, may_be_plain or None))
            try:
                async with timeout(limits.CLAIM_SECONDS):
                    end = await arrival
            except asyncio.TimeoutError:
                raise RefusedError(f"worker {worker.name} did not dial back") from None
            yield end
        finally:
            self._expected.pop(call, None)
            over.set()

    def _take_expected(self, call: str) -> tuple[asyncio.Future[_Arrival], asyncio.Event]:
        if not (expected := self._expected.pop(call, None)):
            raise RefusedError("nobody is waiting for that connection")
        return expected

    async def _admit(self, sock: socket.socket) -> None:
        self._trust(sock.fileno())
        keep_alive(sock, limits.HANDSHAKE_SECONDS)
        await write_message(sock, Proceed())

    @contextlib.contextmanager
    def _counted(self, user: str) -> Generator[None]:
        if self._open_by_user[user] >= self._most_for_a_user:
            raise LimitError(
                f"the leases of {user} have {self._most_for_a_user} connections through the relay, which is the most; "
                "close some, or raise the tracker's open-file limit (ulimit -n)"
            )
        self._open_by_user[user] += 1
        try:
            yield
        finally:
            self._open_by_user -= Counter([user])
