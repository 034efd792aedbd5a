"""The job of TVM's proxy: TVM sessions that pass through the tracker.

A server started with --through-proxy dials in and becomes a worker with no address. A client dials in with
the ticket of its grant, or with a plain key, for which it then waits in the queue.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from ...common import limits
from ...common.errors import FleetError
from ...common.net.addresses import Address, parse_address
from ...common.net.dialling import dial
from ...common.net.pumping import SocketEnd, splice
from ...common.net.sockets import first_byte
from ...common.net.tcp import hang_up
from ...common.settings.credentials import new_secret
from ...common.tasks import settle
from ...common.wire import tvm
from ...common.wire.control import Decline, Granted, LeaseEnd, State
from ...common.wire.schema import Message
from ...common.wire.states import Outcome, WorkerState
from ..control.relay import Relay
from ..fleet import Fleet
from ..leases.records import LeaseRecord, WorkerRecord
from ..scheduling.queue import Waiter
from .requests import request_for
from .servers import offer, tvm_profile, unused_name


class Proxy:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self._fleet = fleet
        self._relay = relay
        self._granted: dict[str, WorkerRecord] = {}  # by ticket, until it is shown
        fleet.on_lease.append(self._note)

    def expects(self, greeting: tvm.Greeting) -> bool:
        return greeting.role == "client" and greeting.key in self._granted

    async def serve(self, sock: socket.socket, peer: Address, greeting: tvm.Greeting) -> None:
        if greeting.role == "server":
            return await _DialledIn(self._fleet, sock, greeting).serve(peer, self._relay.count)
        try:
            ticket = greeting.key if self.expects(greeting) else await self._wait_for(greeting.key, sock, peer)
            if worker := self._granted.pop(ticket, None):
                await self._join(sock, worker, greeting._replace(key=ticket))
        except FleetError:
            await asyncio.get_running_loop().sock_sendall(sock, tvm.NO_MATCH)
            raise
        return None

    def _note(self, lease: LeaseRecord) -> None:
        if lease.ended:
            self._granted.pop(lease.ticket, None)
        elif lease.ticket:
            self._granted[lease.ticket] = self._fleet.workers[lease.worker]

    async def _wait_for(self, key: str, sock: socket.socket, peer: Address) -> str:
        ticket = asyncio.Future[str]()
        request = request_for(self._fleet, key, peer.host)
        waiter = Waiter(
            request, lambda names: settle(ticket, self._fleet.workers[names[0]].report.ticket), ticket.set_exception
        )
        self._fleet.queue.add(waiter)
        try:
            await _unless_it_hangs_up(sock, ticket)
            return ticket.result()
        finally:
            self._fleet.queue.cancel(waiter)

    async def _join(self, client: socket.socket, worker: WorkerRecord, greeting: tvm.Greeting) -> None:
        if isinstance(worker.connection, _DialledIn):
            return await worker.connection.join(client, greeting)
        if worker.can_dial_back:
            return await self._relay.join_tvm(client, worker, greeting.encode())
        with await dial([parse_address(each, 0) for each in worker.profile.addresses], limits.CLAIM_SECONDS) as server:
            await asyncio.get_running_loop().sock_sendall(server, greeting.encode())
            return await splice(SocketEnd(client), SocketEnd(server), self._relay.count)


class _DialledIn:
    """A TVM server's connection, good for one session. We make its offers for it."""

    def __init__(self, fleet: Fleet, sock: socket.socket, greeting: tvm.Greeting) -> None:
        self._fleet = fleet
        self._socket = sock
        self._greeting = greeting
        self._client = asyncio.Future[tuple[socket.socket, tvm.Greeting]]()
        self._over = asyncio.Event()

    async def serve(self, peer: Address, count: Callable[[int], None]) -> None:
        key, loop = self._greeting.key, asyncio.get_running_loop()
        profile = tvm_profile(unused_name(self._fleet, f"{key}@{peer.host}"), key, [])
        self._name = profile.name
        worker = self._fleet.join(profile, offer(new_secret()), self, transient=True)
        try:
            await _unless_it_hangs_up(self._socket, self._client)
            client, greeting = self._client.result()
            await loop.sock_sendall(self._socket, greeting.encode())
            await loop.sock_sendall(client, self._greeting.encode())
            await splice(SocketEnd(client), SocketEnd(self._socket), count)
            ended = worker.lease and LeaseEnd(worker.lease.id, Outcome.ENDED, "the session's connection was closed")
            self._fleet.report(worker, State(WorkerState.OFFLINE, last=ended))
        finally:
            self._over.set()
            self._fleet.leave(worker, self, "the connection was closed")

    async def join(self, client: socket.socket, greeting: tvm.Greeting) -> None:
        settle(self._client, (client, greeting))
        await self._over.wait()

    def send(self, message: Message) -> None:
        if isinstance(message, Granted | Decline):
            seconds = limits.CLAIM_SECONDS if isinstance(message, Granted) else 0
            asyncio.get_running_loop().call_later(seconds, self._offer_again, message.lease)

    def cut(self, why: str) -> None:
        hang_up(self._socket)

    def _offer_again(self, lease_id: str) -> None:
        if lease_id in self._fleet.leases and not self._client.done():
            self._fleet.report(self._fleet.workers[self._name], offer(new_secret()))


async def _unless_it_hangs_up(sock: socket.socket, future: asyncio.Future[Any]) -> None:
    """Wait for the future, but raise if the peer leaves. It is silent until it is paired, so any input means that."""
    watching = asyncio.create_task(first_byte(sock))
    try:
        await asyncio.wait([future, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        await asyncio.gather(watching, return_exceptions=True)
    if not future.done():
        raise ConnectionError("it left before it had a partner")
