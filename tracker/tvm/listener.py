"""TVM's tracker protocol: one answer to each question, and nothing unasked."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ...common import limits
from ...common.errors import FleetError, LimitError
from ...common.net.addresses import Address, parse_address
from ...common.net.dialling import dial
from ...common.net.sockets import read_exactly
from ...common.net.tcp import acknowledge_now, hang_up, keep_alive
from ...common.net.tvm import Network, is_allowed, read_counted
from ...common.tasks import Tasks
from ...common.wire import tvm
from ...common.wire.states import WorkerState
from ..control.relay import Relay
from ..fleet import Fleet
from ..leases.records import WorkerRecord
from ..scheduling.queue import Waiter
from ..scheduling.scheduler import Selector
from .connection import Connection
from .proxy import Proxy
from .requests import SPEAKS_TVM, address_for, request_for
from .servers import TvmServer

log = logging.getLogger("fleetrpc")

_PING, _STOP, _PUT, _REQUEST, _UPDATE_INFO, _SUMMARY, _PENDING_KEYS = range(1, 8)
_SUCCESS, _FAILURE = 0, -1


class TvmListener:
    def __init__(
        self, fleet: Fleet, relay: Relay, networks: Sequence[Network], heartbeat: float, trust: Callable[[int], None]
    ) -> None:
        self._fleet = fleet
        self._networks = networks
        self._heartbeat = heartbeat
        self._trust = trust
        self._proxy = Proxy(fleet, relay)
        self._probes = Tasks()
        self._keys: set[str] = set()  # of all workers that have spoken TVM's protocol, also those that have left
        for worker in fleet.workers.values():
            self._note_key(worker)
        fleet.on_state.append(self._note_key)
        if networks:
            fleet.on_worker.append(self._probe_once)

    async def close(self) -> None:
        await self._probes.close()

    async def serve(self, sock: socket.socket, peer: Address) -> None:
        with sock:
            try:
                await self._serve(sock, peer)
            except FleetError as error:
                log.warning("dropped TVM at %s: %s", peer.host, error)

    async def _serve(self, sock: socket.socket, peer: Address) -> None:
        magic = await read_exactly(sock, tvm.INTEGER.size)
        if magic == tvm.TRACKER_MAGIC and is_allowed(peer.host, self._networks):
            self._settle(sock)
            await _Conversation(self._fleet, self._keys, sock, peer).run()
        elif magic == tvm.SESSION_MAGIC:
            acknowledge_now(sock)
            greeting = tvm.Greeting.parse(await read_counted(sock, limits.GREETING_BYTES))
            if self._proxy.expects(greeting) or is_allowed(peer.host, self._networks):
                self._settle(sock)
                await self._proxy.serve(sock, peer, greeting)
            else:
                await asyncio.get_running_loop().sock_sendall(sock, tvm.NO_MATCH)

    def _settle(self, sock: socket.socket) -> None:
        """Keep a peer's connection. It may be silent for hours, so only the kernel's probes can find it dead."""
        self._trust(sock.fileno())
        keep_alive(sock, self._heartbeat)

    def _note_key(self, worker: WorkerRecord) -> None:
        if tvm.PROTOCOL in worker.profile.protocols:
            self._keys.add(worker.profile.key)

    def _probe_once(self, worker: WorkerRecord) -> None:
        """Try to connect to a worker.

        A TVM client cannot fall back to the relay, so it is sent only to an address that is known to work.
        """

        async def probe() -> None:
            with contextlib.suppress(FleetError):
                (
                    await dial([parse_address(each, 0) for each in worker.profile.addresses], limits.CLAIM_SECONDS)
                ).close()
                worker.is_reachable = True

        if worker.is_reachable is None and worker.can_dial_back and tvm.PROTOCOL in worker.profile.protocols:
            worker.is_reachable = False
            self._probes.start(probe())


class _Conversation:
    def __init__(self, fleet: Fleet, keys: set[str], sock: socket.socket, peer: Address) -> None:
        self._keys = keys
        self._fleet = fleet
        self._socket = sock
        self._peer = peer
        self._server = TvmServer(fleet, peer.host, lambda: hang_up(sock))
        self._waiters: dict[str, Waiter] = {}
        self._connection = Connection(sock, self._answer)

    async def run(self) -> None:
        try:
            await self._connection.run()
        finally:
            for waiter in list(self._waiters.values()):
                self._fleet.queue.cancel(waiter)
            self._server.leave()

    def _answer(self, code: Any, arguments: list[Any]) -> Any:
        match arguments:
            case [str(key), [int(port), str(ticket)], *rest] if code == _PUT:
                self._server.put(key, port, ticket, rest[0] if rest and isinstance(rest[0], str) else None)
            case [str(key), _, int(priority) | float(priority)] if code == _REQUEST:
                return self._request(key, priority)
            case [{"key": str(description)}] if code == _UPDATE_INFO:
                self._server.describe(description)
            case _ if code == _SUMMARY:
                return [_SUCCESS, _summary(self._fleet, self._keys)]
            case _ if code == _PENDING_KEYS:
                return self._server.pending_tickets()
            case _ if code != _PING:  # stopping the tracker is among what is refused
                return _FAILURE
            case _:
                pass
        return _SUCCESS

    def _request(self, key: str, priority: float) -> list[Any] | None:
        request_id = str(self._fleet.queue.new_stamp())

        def granted(names: list[str]) -> None:
            del self._waiters[request_id]
            worker = self._fleet.workers[names[0]]
            address = address_for(worker, self._peer.host) or Address(*self._socket.getsockname()[:2])
            host = address.host.removeprefix("::ffff:")
            ticket = worker.report.ticket
            self._connection.send([_SUCCESS, [host, address.port, ticket]])

        def refused(error: FleetError) -> None:
            del self._waiters[request_id]
            self._connection.send([_FAILURE, error.message])

        try:
            if len(self._waiters) >= limits.REQUESTS_PER_CONNECTION:
                raise LimitError(f"this connection is at its limit of {limits.REQUESTS_PER_CONNECTION} requests")
            self._waiters[request_id] = Waiter(
                request_for(self._fleet, key, self._peer.host, priority), granted, refused
            )
            self._fleet.queue.add(self._waiters[request_id])
        except FleetError as error:
            self._waiters.pop(request_id, None)
            return [_FAILURE, error.message]
        return None


def _summary(fleet: Fleet, keys: set[str]) -> dict[str, Any]:
    pending = fleet.queue.pending_by_key()
    servers = [each for each in fleet.workers.values() if each.connection and tvm.PROTOCOL in each.profile.protocols]
    return {
        "queue_info": {
            key: {
                "free": fleet.worker_counts.states(Selector(key, labels=SPEAKS_TVM))[WorkerState.FREE],
                "pending": pending[key],
            }
            for key in sorted(keys | pending.keys())
        },
        "server_info": [
            {
                "key": "server:" + server.profile.key.replace(":", "_"),  # a second colon breaks TVM's tuner
                "addr": parse_address(server.profile.addresses[0], 0) if server.profile.addresses else ["relayed", 0],
            }
            for server in servers
        ],
    }
