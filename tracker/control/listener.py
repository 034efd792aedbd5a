"""The listener for fleetrpc's own workers and clients."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import random
import time
import weakref
from collections.abc import Awaitable, Callable

from aiohttp import web

from ...common import limits
from ...common.backports import timeout
from ...common.errors import FleetError, LimitError, ProtocolError, RefusedError
from ...common.net.websocket import WebSocketLink
from ...common.wire import control, features
from ...common.wire.control import Cancel, Decline, Failure, Grant, Hello, Queued, State, Waiting, Welcome
from ...common.wire.environments import EnvironmentUsed
from ...common.wire.holding import Done
from ...common.wire.states import WorkerState
from ..auth.access import CALLER, Access, TokenHolder
from ..auth.certificates import mint
from ..fleet import Fleet
from ..leases.records import LeaseRecord
from ..scheduling.queue import Waiter, on_one_host, rank_of, selector_of
from ..scheduling.scheduler import QueuedRequest
from ..storage.state_history import TRACKER_STOPPED
from .accepting import accept_websocket
from .orders import Orders
from .stamps import SignedStamps

log = logging.getLogger("fleetrpc")

_LONGEST_PROBE_SECONDS = 3.0


class ControlListener:
    def __init__(
        self, fleet: Fleet, orders: Orders, access: Access, stamps: SignedStamps, heartbeat: float, *, tls: bool
    ) -> None:
        self._fleet = fleet
        self._orders = orders
        self._access = access
        self._stamps = stamps
        self._tls = tls
        self._heartbeat = heartbeat
        self._links: set[WebSocketLink] = set()

    async def worker(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, self._serve_worker)

    async def client(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, self._serve_client)

    def close(self) -> None:
        for link in self._links:
            link.cut(TRACKER_STOPPED)

    async def _serve(
        self, request: web.Request, serve: Callable[[WebSocketLink, Hello, TokenHolder], Awaitable[None]]
    ) -> web.StreamResponse:
        websocket = await accept_websocket(request)
        link = WebSocketLink(websocket)
        self._links.add(link)
        try:
            async with timeout(limits.HANDSHAKE_SECONDS):
                hello = await link.expect(Hello)
            control.check_version(hello.version)
            await serve(link, hello, request[CALLER])
        except FleetError as error:
            log.warning("refused %s: %s", request.remote, error)
            link.send(Failure.of(error))
        except (ConnectionError, asyncio.TimeoutError):
            pass
        finally:
            self._links.discard(link)
            await link.close()
        return websocket.response

    def _welcome(self, link: WebSocketLink, identity: control.Identity | None = None, user: str | None = None) -> None:
        link.send(Welcome(control.VERSION, self._heartbeat, list(features.OF_TRACKERS), identity, user))
        link.keep_alive(self._heartbeat, phase=random.random())  # or a fleet that joined at once would beat at once

    async def _serve_worker(self, link: WebSocketLink, hello: Hello, caller: TokenHolder) -> None:
        if not (hello.profile and hello.state):
            raise ProtocolError("a worker's hello needs a profile and a state")
        hello.profile.check()
        self._check_may_offer(caller, hello.profile)
        await self._check_name_is_free(hello.profile)
        identity = mint() if self._tls else None
        self._welcome(link, identity)
        certificate = identity and identity.fingerprint
        past_leases = hello.past_leases or ()
        worker = self._fleet.join(hello.profile, hello.state, link, past_leases=past_leases, certificate=certificate)
        worker.token = caller.name
        if notice := self._access.notice_for(caller.name):
            link.send(notice)
        log.info("worker %s joined with key %s", worker.name, worker.profile.key)
        try:
            while True:
                message = await link.receive()
                if isinstance(message, State) and worker.connection is link:
                    self._fleet.report(worker, message)
                elif isinstance(message, EnvironmentUsed) and worker.connection is link:
                    self._fleet.note_environment(worker, message)
                elif isinstance(message, Done | Failure):
                    self._orders.answered(link, message)
        finally:
            self._orders.connection_lost(link)
            why = worker.report.reason if worker.report.state == WorkerState.OFFLINE else link.why_closed
            log.info("worker %s left: %s", worker.name, why)
            self._fleet.leave(worker, link, why)

    def _check_may_offer(self, caller: TokenHolder, profile: control.Profile) -> None:
        caller.check_may_use(profile.key)
        if companion := self._fleet.workers.get(profile.companion or ""):
            caller.check_may_use(companion.profile.key)
        if (other := self._fleet.workers.get(profile.name)) and not caller.limits.allows(other.profile.key):
            why = caller.limits.why_not(caller.name, other.profile.key)
            raise RefusedError(f"the name {profile.name!r} is another key's: {why}; choose another --name")

    async def _check_name_is_free(self, profile: control.Profile) -> None:
        """Refuse the name if another worker with it answers. A connection alone proves nothing, since a board
        that lost its power leaves one behind.
        """
        other = self._fleet.workers.get(profile.name)
        if not (other and other.connection) or other.profile.run == profile.run:
            return
        before = other.report
        other.connection.send(control.Probe())
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(min(limits.MISSED_BEATS * self._heartbeat, _LONGEST_PROBE_SECONDS)):
                while other.report is before:  # noqa: ASYNC110 - too rare to earn an event on every report
                    await asyncio.sleep(0.02)
        if other.report is not before and other.connection:
            where = ", ".join(other.profile.addresses) or "no address"
            raise RefusedError(f"a live worker is already named {profile.name!r} ({where}); choose another --name")

    async def _serve_client(self, link: WebSocketLink, hello: Hello, caller: TokenHolder) -> None:
        user = caller.user(hello.user)
        client = _Client(self._fleet, self._stamps, link, caller, user)
        self._welcome(link, user=user)
        try:
            while True:
                match await link.receive():
                    case control.Request() as request:
                        client.ask(request)
                    case Cancel(request=request_id):
                        client.cancel(request_id)
                    case control.AskWanted() as question:
                        client.tell_wanted(question)
                    case Decline(lease=lease_id):
                        client.decline(lease_id)
                    case _:
                        pass
        finally:
            client.give_up_everything()


class _Client:
    """One connection's requests, and the leases that it was granted."""

    def __init__(self, fleet: Fleet, stamps: SignedStamps, link: WebSocketLink, caller: TokenHolder, user: str) -> None:
        self._fleet = fleet
        self._stamps = stamps
        self._caller = caller
        self._link = link
        self._user = user
        self._waiters: dict[str, Waiter] = {}
        self._leases = weakref.WeakValueDictionary[str, LeaseRecord]()  # the fleet drops a lease at its end

    def ask(self, message: control.Request) -> None:
        try:
            self._enqueue(message)
        except FleetError as error:
            self._refuse(message.id, error)

    def _refuse(self, request_id: str, error: FleetError) -> None:
        self._waiters.pop(request_id, None)
        self._link.send(Failure.of(error, request_id))

    def _enqueue(self, message: control.Request) -> None:
        control.check_name("a request's id", message.id)
        control.check_tags(message.tags or {})
        control.check_same_host(message.same_host)
        self._caller.check_may_ask(message.selectors)
        if len(self._waiters) >= limits.REQUESTS_PER_CONNECTION:
            raise LimitError(f"this connection is at its limit of {limits.REQUESTS_PER_CONNECTION} waiting requests")
        if not 0 < len(message.selectors) <= limits.DEVICES_PER_REQUEST:
            raise LimitError(f"a request is for 1 to {limits.DEVICES_PER_REQUEST} devices")
        queue = self._fleet.queue
        request_id = f"{self._user}/{message.id}"
        earlier_stamp = self._stamps.read(message.stamp, request_id, self._caller.name)
        stamp = earlier_stamp or queue.new_stamp()
        signed_stamp = self._stamps.sign(stamp, request_id)
        selectors = tuple(map(selector_of, message.selectors))
        request = QueuedRequest(rank_of(message.priority), stamp, request_id, self._user, selectors)
        request = on_one_host(request, message.same_host)

        def granted(names: list[str]) -> None:
            workers = [self._fleet.workers[name] for name in names]
            del self._waiters[message.id]
            offers: list[control.Offer] = []
            for worker in workers:
                assert worker.lease
                self._leases[worker.lease.id] = worker.lease
                offers.append(self._fleet.offer_for(worker, worker.lease, worker.report.ticket))
            self._link.send(Grant(message.id, signed_stamp, offers))

        def moved(place: Waiting) -> None:
            self._link.send(dataclasses.replace(place, request=message.id))

        def expired(place: Waiting) -> None:
            del self._waiters[message.id]
            moved(place)

        self.cancel(message.id)
        arrived = time.monotonic() - (max(0, time.time() - stamp / 1e6) if earlier_stamp else 0)
        refused = functools.partial(self._refuse, message.id)
        self._waiters[message.id] = Waiter(
            request,
            granted,
            refused,
            expired,
            moved if message.watch else None,
            arrived,
            message.tags,
            message.duration,
            bool(message.can_run_on_part),
        )
        queue.add(self._waiters[message.id], message.timeout, message.avoid)
        if message.id in self._waiters:
            self._link.send(Queued(message.id, signed_stamp))

    def cancel(self, request_id: str) -> None:
        if waiter := self._waiters.pop(request_id, None):
            self._fleet.queue.cancel(waiter)

    def tell_wanted(self, question: control.AskWanted) -> None:
        rank, own_ids = rank_of(question.priority), f"{self._user}/{question.holder}"
        wanted = [each for each in question.leases if self._fleet.is_wanted(each, self._user, rank, own_ids)]
        self._link.send(control.WantedLeases(question.holder, wanted))

    def decline(self, lease_id: str) -> None:
        lease = self._leases.pop(lease_id, None)
        if lease and not lease.ended:
            self._fleet.give_up(lease_id)
            if connection := self._fleet.workers[lease.worker].connection:
                connection.send(Decline(lease_id))

    def give_up_everything(self) -> None:
        for request_id in list(self._waiters):
            self.cancel(request_id)
        for lease_id in list(self._leases):
            self.decline(lease_id)
