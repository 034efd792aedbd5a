"""The tracker's picture of the fleet, which every listener reads and changes.

It has no rule of its own. It reads the clocks, gives each event to tracker/leases/rules.py, and carries out the effects
that come back: it sends, stores, sets the worker's one timer, and brings the scheduler's offers into line.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..common.errors import LimitError, NotFoundError, RefusedError, StorageError
from ..common.settings.credentials import new_secret, proof
from ..common.wire.control import Offer, OfferForRepair, PastLease, Profile, State
from ..common.wire.environments import EnvironmentUsed
from ..common.wire.schema import Message
from ..common.wire.states import WorkerState
from .leases import rules
from .leases.records import Drain, LeaseRecord, Now, WorkerConnection, WorkerRecord
from .leases.standing_orders import REVOKE_USER, StandingOrder, StandingOrders
from .scheduling.admission import Limits
from .scheduling.changes import Changes
from .scheduling.queue import Queue, Waiter
from .scheduling.scheduler import Scheduler, Selector
from .scheduling.worker_counts import WorkerCounts
from .storage.history import History
from .storage.worker_store import WorkerStore

log = logging.getLogger("fleetrpc")

# Longer than the longest pause between a waiting client's attempts to reconnect.
RESTART_PAUSE_SECONDS = 2.0
NOT_STORED = "it is done, but a restart of the tracker may undo it"
_RELAY_SECRET = new_secret()  # after a restart, a client that has an older key opens a WebSocket


class Fleet:
    """The lists named `on_...` hold listeners, which are called once a change is complete."""

    def __init__(
        self,
        worker_store: WorkerStore,
        history: History,
        orders: StandingOrders,
        limits_of: Callable[[str], Limits],
        *,
        heartbeat: float,
        restarted: bool,
    ) -> None:
        self.rules = rules.FleetRules(orders, limits_of, heartbeat)
        self.workers = self.rules.workers
        self.leases = self.rules.leases
        self.worker_counts = WorkerCounts()
        self.on_lease: list[Callable[[LeaseRecord], None]] = []  # told when a lease begins and when it ends
        self.on_worker: list[Callable[[WorkerRecord], None]] = []  # told of every report and change
        self.on_state: list[Callable[[WorkerRecord], None]] = []  # told when a worker's state is another
        self._limits_of = limits_of
        self._worker_store = worker_store
        self._history = history
        self._timers: dict[str, asyncio.TimerHandle] = {}  # by worker
        self._changes = Changes()
        self._scheduler = Scheduler(self._most_devices, paused=restarted)
        self.queue = Queue(self._scheduler, self.worker_counts, self._changes, self._grant, self._leases_of, limits_of)
        self.queue.on_waiter.append(self._request_changed)
        if restarted:
            asyncio.get_running_loop().call_later(RESTART_PAUSE_SECONDS, self._resume_matching)

    def restore(self, workers: list[WorkerRecord], unended: list[LeaseRecord]) -> None:
        """Take up what was stored before a restart. `unended` has the oldest lease first."""
        leases_on = defaultdict[str, list[LeaseRecord]](list)
        for lease in unended:
            leases_on[lease.worker].append(lease)
        for worker in workers:
            self._apply(worker, self.rules.restored(worker, leases_on.pop(worker.name, []), _now()))
        for lease in unended:
            if lease.worker in leases_on:
                self._history.save(rules.ended_unseen(lease, _now()).lease)

    def worker(self, name: str) -> WorkerRecord:
        if name not in self.workers:
            raise NotFoundError(f"there is no worker named {name!r}; `fleetrpc status` lists them")
        return self.workers[name]

    def lease(self, lease_id: str) -> LeaseRecord:
        if lease_id not in self.leases:
            raise NotFoundError(f"there is no current lease {lease_id!r}; `fleetrpc status` lists them")
        return self.leases[lease_id]

    def is_wanted(self, lease_id: str, user: str, rank: int, own_ids: str) -> bool:
        """Whether the user should give this lease back: for its worker, for their limit, or for another request."""
        if not (lease := self.leases.get(lease_id)) or lease.user != user:
            return False
        names = [lease.worker, *lease.workers_of_parts]
        workers = [self.workers[name] for name in names if name in self.workers]
        if self._scheduler.held[user] > self._most_devices(user):
            return True
        if any(each.drain or each.report.is_stopping for each in workers):
            return True
        return any(self._scheduler.is_wanted(each.traits, user, rank, own_ids) for each in workers)

    def offer_for(self, worker: WorkerRecord, lease: LeaseRecord, ticket: str) -> Offer:
        offer = worker.offer(lease.id, ticket)
        offer.relay_key = self.relay_key(lease.id) if offer.relay else None
        if lease.runs_on != worker.name:
            board = self.workers.get(lease.runs_on)
            offer.board = replace(board.profile, share=None) if board else Profile(lease.runs_on, lease.asked_key)
        return offer

    def relay_key(self, lease_id: str) -> str:
        return proof(_RELAY_SECRET, lease_id).hex()

    # What workers do.

    def join(
        self,
        profile: Profile,
        state: State,
        connection: WorkerConnection,
        *,
        past_leases: Sequence[PastLease] = (),
        transient: bool = False,
        certificate: str | None = None,
    ) -> WorkerRecord:
        """Add a worker, in place of any that has its name."""
        if (former := self.workers.get(profile.name)) and (former_connection := former.connection):
            self.leave(former, former_connection, "it was replaced by a new connection")
            former_connection.cut("it was replaced by a new connection")
        effects = self.rules.joined(profile, state, past_leases, connection, _now())
        worker = self.workers[profile.name]
        worker.transient = transient
        worker.certificate = certificate
        worker.is_reachable = None
        self._worker_store.save(worker)
        self._apply(worker, effects)
        return worker

    def report(self, worker: WorkerRecord, state: State) -> None:
        self._apply(worker, self.rules.reported(worker, state, _now()))

    def note_environment(self, worker: WorkerRecord, used: EnvironmentUsed) -> None:
        self._apply(worker, self.rules.environment_used(worker, used))

    def leave(self, worker: WorkerRecord, connection: WorkerConnection, why: str) -> None:
        """Note that a connection has ended. This does nothing if the worker has a newer one."""
        if worker.connection is connection:
            self._worker_store.save(worker)
            self._apply(worker, self.rules.left(worker, why, _now()))

    # What users and operators do.

    def give_up(self, lease_id: str) -> None:
        """Note that a lease's client is done with it."""
        if lease := self.leases.get(lease_id):
            worker = self.workers[lease.worker]
            with self._changes:
                self._carry_out(worker, self.rules.given_up(lease))

    async def drain(self, name: str, drain: Drain | None) -> WorkerRecord:
        """Take a worker out of service, or put it back. Returns once that is on disk."""
        worker = self.worker(name)
        self._apply(worker, self.rules.drained(worker, drain, _now()))
        try:
            await self._worker_store.commit(worker)
        except (LimitError, StorageError) as error:
            error.message = f"{NOT_STORED}: {error.message}"
            raise
        return worker

    def revoke(self, lease: LeaseRecord, reason: str, *, is_release: bool = False) -> None:
        self._apply(self.workers[lease.worker], self.rules.revoked(lease, reason, _now(), is_release=is_release))

    async def revoke_all_of(self, user: str, reason: str) -> None:
        """End every lease of the user's that has begun by now, also those of which the tracker will hear only later."""
        order = StandingOrder(REVOKE_USER, user, time.time(), reason)
        self.rules.orders.add(order)
        self._history.save_order(order)
        for lease in list(self.leases.values()):
            self._apply(self.workers[lease.worker], self.rules.user_revoked(lease, user, _now()))
        await self._history.try_to_commit()

    def limits_changed(self, user: str) -> None:
        self.queue.limits_changed(user)
        for lease in [each for each in self.leases.values() if user in (each.user, *each.attached_users)]:
            self._apply(self.workers[lease.worker], self.rules.limits_changed(lease, _now()))

    async def forget(self, name: str) -> None:
        worker = self.worker(name)
        if worker.connection:
            raise RefusedError(f"worker {name} is online; stop it first, or use `fleetrpc drain`")
        self._apply(worker, self.rules.forgotten(worker, _now()))
        await self._worker_store.wait_until_stored()

    async def expire_orders(self, before: float) -> None:
        """Delete old orders, but none that may concern a current lease, whose worker can be away for longer."""
        before = min([before, *(lease.started for lease in self.leases.values())])
        await self._history.expire_orders(before)
        self.rules.orders.expire(before)

    # Effects.

    def _apply(self, worker: WorkerRecord, effects: list[rules.Effect]) -> None:
        """Carry out an event's effects, and then bring all else that depends on the workers concerned into line."""
        changed = self.rules.review_parts(worker, _now())
        changed[worker] = effects + changed.get(worker, [])
        with self._changes:
            for each in changed:
                if each.on_offer != self._scheduler.free.get(each.name):
                    self._scheduler.withdraw(each.name)  # first, since a change of counts may serve a request
            for each, own_effects in changed.items():
                self._carry_out(each, own_effects)
            for each in changed:
                self._follow(each)

    def _follow(self, worker: WorkerRecord) -> None:
        self._worker_store.states.note(worker)
        self._changes.tell(self.on_worker, worker)
        if self.workers.get(worker.name) is not worker:
            self._remove(worker)
            return
        if worker.name not in self._scheduler.free and (offer := worker.on_offer):
            self.queue.carry_out(self._scheduler.offer(offer))
        self._ask_for_repair(worker)
        self._count(worker)
        self._set_timer(worker)

    def _carry_out(self, worker: WorkerRecord, effects: list[rules.Effect]) -> None:
        for effect in effects:
            match effect:
                case Message():
                    if worker.connection:
                        worker.connection.send(effect)
                case rules.LeaseChanged(lease, has_begun_or_ended):
                    self._history.save(lease)
                    self._changes.tell(self.on_lease if has_begun_or_ended else (), lease)
                case rules.CountChanged(user, has_one_more):
                    self.queue.carry_out((self._scheduler.hold if has_one_more else self._scheduler.release)(user))
                case rules.LeaseMissed(lease):
                    self._history.fill_in(lease)
                case StandingOrder():
                    self._history.save_order(effect)

    def _remove(self, worker: WorkerRecord) -> None:
        self._count(worker)  # so that listeners see it leave
        self.worker_counts.remove(worker.name)
        self._worker_store.delete(worker.name)
        if timer := self._timers.pop(worker.name, None):
            timer.cancel()

    def _set_timer(self, worker: WorkerRecord) -> None:
        def ring() -> None:
            del self._timers[worker.name]
            self._apply(worker, self.rules.time_passed(worker, _now()))

        if timer := self._timers.pop(worker.name, None):
            timer.cancel()
        if (deadline := self.rules.deadline(worker, _now())) < math.inf:
            self._timers[worker.name] = asyncio.get_running_loop().call_at(deadline, ring)

    # The queue.

    def _grant(self, waiter: Waiter, names: list[str]) -> None:
        workers, leaders = [self.workers[name] for name in names], list[str]()
        terms = waiter.request.user, waiter.waited, waiter.tags, _now()
        for asked in [workers] if waiter.request.is_on_one_host else [[each] for each in workers]:
            granted = self.rules.granted(asked, *terms, can_run_on_part=waiter.can_run_on_part)
            leaders.append(next(iter(granted)).name)
            for worker, effects in granted.items():
                self._carry_out(worker, effects)
                self._count(worker)
                self._set_timer(worker)
        self._changes.tell([waiter.granted], leaders)

    def _resume_matching(self) -> None:
        self.queue.carry_out(self._scheduler.resume())

    def _request_changed(self, waiter: Waiter, is_waiting: bool) -> None:
        if is_waiting and any(selector.force for selector in waiter.request.selectors):
            for worker in self.workers.values():
                self._ask_for_repair(worker)

    def _ask_for_repair(self, worker: WorkerRecord) -> None:
        has_no_offer = worker.report.state == WorkerState.QUARANTINED and not worker.report.lease
        if has_no_offer and worker.connection and self.queue.is_forcing(worker.traits):
            worker.connection.send(OfferForRepair())

    def _count(self, worker: WorkerRecord) -> None:
        if self.worker_counts.count(worker.traits, worker.state):
            self._changes.tell(self.on_state, worker)
            if worker.state == WorkerState.QUARANTINED:
                log.warning("worker %s is quarantined: %s", worker.name, worker.fault)

    def _leases_of(self, user: str, selector: Selector | None) -> list[str]:
        own = ((self.workers[lease.worker], lease) for lease in self.rules.counted.get(user, {}).values())
        return [
            lease.id for worker, lease in own if not selector or (worker.connection and selector.fits(worker.traits))
        ]

    def _most_devices(self, user: str) -> float:
        most = self._limits_of(user).max_devices
        return math.inf if most is None else most


def _now() -> Now:
    return Now(time.time(), time.monotonic())
