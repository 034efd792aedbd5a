"""The tracker's picture of the fleet, which every listener reads and changes.

Workers report their whole state, and the picture follows: a worker is the authority on its lease. A lease is kept,
marked unconfirmed, while its worker is out of touch, and is settled by what the worker says when it returns.
Every change to a worker ends in `_refresh`, which brings counts and offers into line.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence

from ..common import limits
from ..common.errors import LimitError, NotFoundError, RefusedError, StorageError
from ..common.wire.control import Decline, Drained, Granted, LeaseEnd, OfferForRepair, PastLease, Profile, Revoke, State
from ..common.wire.holding import Expel, Held, LeaseAge
from ..common.wire.states import Outcome, WorkerState
from .scheduling.admission import Limits
from .scheduling.changes import Changes
from .scheduling.queue import Queue, Waiter
from .scheduling.records import Drain, HeldRecord, LeaseRecord, WorkerConnection, WorkerRecord, traits_of
from .scheduling.scheduler import Scheduler, Selector
from .scheduling.worker_counts import WorkerCounts
from .storage.history import History
from .storage.revocations import Revocations
from .storage.worker_store import WorkerStore

log = logging.getLogger("fleetrpc")

# Longer than the longest pause between a waiting client's attempts to reconnect.
RESTART_PAUSE_SECONDS = 2.0
_LEAST_ABSENCE_SECONDS = 5.0  # over the longest pause between a worker's attempts to reconnect
_RETURN_SECONDS = 60.0  # after a restart, for a worker to confirm a lease whose client the tracker no longer knows


class Fleet:
    def __init__(
        self,
        worker_store: WorkerStore,
        history: History,
        revocations: Revocations,
        limits_of: Callable[[str], Limits],
        *,
        heartbeat: float,
        restarted: bool,
    ) -> None:
        # How long an offline worker is waited for, before its job or its ephemeral entry is given up.
        self.absence_seconds = max(limits.MISSED_BEATS * heartbeat, _LEAST_ABSENCE_SECONDS)
        self.absence_after_restart = max(self.absence_seconds, _RETURN_SECONDS)
        self.workers: dict[str, WorkerRecord] = {}
        self.leases: dict[str, LeaseRecord] = {}
        self.worker_counts = WorkerCounts()
        self.on_lease: list[Callable[[LeaseRecord], None]] = []  # told when a lease begins and when it ends
        self.on_join: list[Callable[[WorkerRecord], None]] = []
        self.on_worker: list[Callable[[WorkerRecord], None]] = []  # told of every report and change
        self.on_state: list[Callable[[WorkerRecord], None]] = []  # told when a worker's state is another
        self.limits_of = limits_of
        self._worker_store = worker_store
        self._history = history
        self._revocations = revocations
        self._leases_by_user: dict[str, dict[str, LeaseRecord]] = {}
        self._changes = Changes()
        self._scheduler = Scheduler(self._most_devices, paused=restarted)
        self.queue = Queue(self._scheduler, self.worker_counts, self._changes, self._grant, self._leases_of, limits_of)
        self.queue.on_waiter.append(self._request_changed)
        if restarted:
            asyncio.get_running_loop().call_later(RESTART_PAUSE_SECONDS, self._resume_matching)

    def restore(self, workers: list[WorkerRecord], unconfirmed: list[LeaseRecord]) -> None:
        """Take up what was stored before a restart. `unconfirmed` has the oldest lease first."""
        self.workers.update((worker.name, worker) for worker in workers)
        with self._changes:
            for lease in reversed(unconfirmed):
                worker = self.workers.get(lease.worker)
                if worker and worker.reports_leases and not worker.lease and lease.id not in self.leases:
                    self._begin_lease(worker, lease)
                    self._count_lease(lease)
                    asyncio.get_running_loop().call_later(_RETURN_SECONDS, self.give_up, lease.id)
                else:
                    lease.end(Outcome.UNKNOWN, "the tracker was not running when it ended")
                    self._history.save(lease)
            for worker in workers:
                self._refresh(worker)
                if worker.is_ephemeral:
                    self._await_return(worker, self.absence_after_restart)

    def worker(self, name: str) -> WorkerRecord:
        if name not in self.workers:
            raise NotFoundError(f"there is no worker named {name!r}; `fleetrpc status` lists them")
        return self.workers[name]

    def lease(self, lease_id: str) -> LeaseRecord:
        if lease_id not in self.leases:
            raise NotFoundError(f"there is no current lease {lease_id!r}; `fleetrpc status` lists them")
        return self.leases[lease_id]

    def is_wanted(self, lease_id: str, user: str, rank: int, own_ids: str) -> bool:
        """Whether the user should give this lease back, for another request or for a drain."""
        if not (lease := self.leases.get(lease_id)) or lease.user != user:
            return False
        worker = self.workers[lease.worker]
        return bool(worker.drain) or self._scheduler.is_wanted(worker.traits, user, rank, own_ids)

    def give_up(self, lease_id: str, *, even_if_held: bool = False) -> None:
        """Its holder is done with it. If its worker is out of touch, it no longer counts among their devices."""
        if (lease := self.leases.get(lease_id)) and (even_if_held or lease.remaining is None):
            lease.is_given_up = True
            self._count_lease(lease)

    # What workers say.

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
        worker = self.workers.get(profile.name) or WorkerRecord(profile, time.time())
        if former := worker.connection:
            self.leave(worker, former, "it was replaced by a new connection")
            former.cut("it was replaced by a new connection")
        self.workers[profile.name] = worker
        with self._changes:
            self._settle(worker, past_leases)
            if profile.run != worker.profile.run and worker.lease and worker.lease.id != state.lease:
                self._end_lease(worker, Outcome.LOST, "the worker was restarted")
            worker.profile = profile
            worker.traits = traits_of(profile)
            worker.connection = connection
            worker.transient = transient
            worker.joined = time.time()
            worker.certificate = certificate
            worker.is_reachable = None
            self._worker_store.save(worker)
            is_offer = state.state == WorkerState.FREE or bool(state.ticket)  # the latter for a repair
            if is_offer and state.lease == worker.spent:  # it never heard of the grant
                connection.send(Decline(state.lease))
            self.report(worker, state)
            if worker.lease and worker.lease.held:
                connection.send(LeaseAge(worker.lease.id, worker.lease.age))
            self._tell_drain(worker)
            self._changes.tell(self.on_join, worker)
        return worker

    def report(self, worker: WorkerRecord, state: State) -> None:
        if state.state == WorkerState.QUARANTINED and state.reason != worker.report.reason:
            log.warning("worker %s is quarantined: %s", worker.name, state.reason)
        worker.report = state
        worker.last_seen = time.time()
        worker.telemetry = state.telemetry or worker.telemetry
        with self._changes:
            if worker.lease and worker.lease.id != state.lease:
                self._end_as_reported(worker, worker.lease, state.last)
            if worker.lease:
                self._confirm(worker.lease)
            elif state.state == WorkerState.BUSY and state.lease and state.lease not in self.leases:
                self._adopt_lease(worker, state)
            if worker.lease and state.held:
                self._note_held(worker.lease, state.held)
            self._refresh(worker)
            if worker.lease:
                self._send_revocation(worker.lease)
                self._count_lease(worker.lease)

    def leave(self, worker: WorkerRecord, connection: WorkerConnection, why: str) -> None:
        """Does nothing if the worker has a newer connection."""
        if worker.connection is not connection:
            return
        with self._changes:
            worker.connection = None
            worker.report = State(WorkerState.OFFLINE, why)
            if worker.lease and worker.reports_leases:
                worker.lease.unconfirmed_since = worker.lease.started + worker.lease.age
                self._history.save(worker.lease)
            else:
                self._end_lease(worker, Outcome.LOST, f"the tracker lost the worker: {why}")
            self._worker_store.save(worker)
            self._refresh(worker)
            if worker.lease:
                self._count_lease(worker.lease)
            if worker.is_ephemeral:
                self._await_return(worker, self.absence_seconds)
            elif worker.transient and not worker.drain:
                self._remove(worker)

    def _await_return(self, worker: WorkerRecord, seconds: float) -> None:
        """An ephemeral worker is forgotten. If that would lose a lease or a drain, it first gets time to come back."""

        def delete_if_away(joined: float | None) -> None:
            if self.workers.get(worker.name) is worker and worker.joined == joined:
                self._delete(worker)

        if worker.lease or worker.drain:
            asyncio.get_running_loop().call_later(seconds, delete_if_away, worker.joined)
        else:
            self._delete(worker)

    # What operators want.

    async def drain(self, name: str, drain: Drain | None) -> WorkerRecord:
        """Take a worker out of service, or put it back. Returns once that is on disk."""
        worker = self.worker(name)
        with self._changes:
            worker.drain = drain
            self._tell_drain(worker)
            self._refresh(worker)
        try:
            await self._worker_store.commit(worker)
        except (LimitError, StorageError) as error:
            error.message = f"it is done, but a restart of the tracker may undo it: {error.message}"
            raise
        return worker

    async def revoke(self, lease: LeaseRecord, reason: str, *, is_release: bool = False) -> None:
        self._revocations.revoke_lease(lease.id, reason, is_release=is_release)
        self._send_revocation(lease)
        self.give_up(lease.id, even_if_held=True)
        await self._revocations.wait_until_stored()

    async def revoke_all_of(self, user: str, reason: str) -> None:
        """Also those leases of which the tracker will hear only later."""
        self._revocations.revoke_user(user, reason)
        for lease in self.leases.values():
            if lease.held and user in lease.held.shared_with:  # or a later token of that name would get in
                lease.held.shared_with.remove(user)
                self._history.save(lease)
            self._send_revocation(lease)
        await self._revocations.wait_until_stored()

    async def expire_revocations(self, before: float) -> None:
        """Not those that may concern a current lease, whose worker can be away for longer than the retention."""
        await self._revocations.expire(min([before, *(lease.started for lease in self.leases.values())]))

    async def forget(self, name: str) -> None:
        worker = self.worker(name)
        if worker.connection:
            raise RefusedError(f"worker {name} is online; stop it first, or use `fleetrpc drain`")
        self._delete(worker)
        await self._worker_store.wait_until_stored()

    def _delete(self, worker: WorkerRecord) -> None:
        """Remove it, and also what is stored of it."""
        self._remove(worker)
        self._worker_store.delete(worker.name)

    def _remove(self, worker: WorkerRecord) -> None:
        with self._changes:
            self._end_lease(worker, Outcome.LOST, "the worker did not come back, and was forgotten")
            del self.workers[worker.name]
            self.worker_counts.remove(worker.name)
            self._worker_store.states.forget(worker.name)

    def _send_revocation(self, lease: LeaseRecord) -> None:
        """It is sent again with each of the worker's reports, until one shows that the lease has ended."""
        if not (connection := self.workers[lease.worker].connection):
            return
        if order := self._revocations.order_for(lease):
            connection.send(order)
        for attached in lease.held.attached if lease.held else ():
            if reason := self._revocations.reason_for_user(attached.user, time.time() - attached.seconds):
                connection.send(Expel(lease.id, attached.user, reason))

    def _tell_drain(self, worker: WorkerRecord) -> None:
        if worker.connection:
            worker.connection.send(Drained(worker.drain is not None))
        self._enforce_deadline(worker)

    def _enforce_deadline(self, worker: WorkerRecord) -> None:
        drain = worker.drain
        if not (drain and drain.deadline and worker.lease and worker.connection):
            return
        if worker.lease.waited is not None and worker.lease.started > (drain.since or math.inf):  # by force
            return
        if drain.deadline > time.time():
            asyncio.get_running_loop().call_later(drain.deadline - time.time(), self._enforce_deadline, worker)
        else:
            reason = f"{drain.by} drained the worker and the deadline passed: {drain.reason}"
            worker.connection.send(Revoke(worker.lease.id, reason))

    # Offers and leases.

    def _resume_matching(self) -> None:
        self.queue.carry_out(self._scheduler.resume())

    def _refresh(self, worker: WorkerRecord) -> None:
        if (offer := worker.on_offer) != self._scheduler.free.get(worker.name):
            self._scheduler.withdraw(worker.name)
            self.queue.carry_out(self._scheduler.offer(offer) if offer else [])
        self._ask_for_repair(worker)
        self._count(worker)
        self._worker_store.states.note(worker)
        self._changes.tell(self.on_worker, worker)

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

    def _grant(self, waiter: Waiter, names: list[str]) -> None:
        workers = [self.workers[name] for name in names]
        user = waiter.request.user
        for worker in workers:
            lease = LeaseRecord(worker.report.lease, worker.name, worker.profile.key, user, time.time(), waiter.waited)
            lease.ticket = worker.report.ticket
            lease.tags = waiter.tags
            lease.is_counted = True
            self._begin_lease(worker, lease)
            self._count(worker)
            if worker.connection:
                worker.connection.send(Granted(lease.id, user, lease.tags))
        self._changes.tell([waiter.granted], workers)

    def _leases_of(self, user: str, selector: Selector | None) -> list[str]:
        own = self._leases_by_user.get(user, {}).values()
        held = ((self.workers[lease.worker], lease) for lease in own if lease.is_counted)
        return [
            lease.id for worker, lease in held if not selector or (worker.connection and selector.fits(worker.traits))
        ]

    def _most_devices(self, user: str) -> float:
        most = self.limits_of(user).max_devices
        return math.inf if most is None else most

    def _count_lease(self, lease: LeaseRecord) -> None:
        """A dead worker must not use up a user's --max-devices for good."""
        counts = not (lease.ended or (lease.unconfirmed_since and (lease.is_given_up or lease.remaining == 0)))
        if counts and lease.unconfirmed_since and lease.remaining:
            asyncio.get_running_loop().call_later(lease.remaining, self._count_lease, lease)
        if counts != lease.is_counted:
            lease.is_counted = counts
            self.queue.carry_out((self._scheduler.hold if counts else self._scheduler.release)(lease.user))

    def _adopt_lease(self, worker: WorkerRecord, state: State) -> None:
        """One that this tracker did not grant, or did not store before it was killed."""
        started = time.time() - state.held_for
        self._begin_lease(worker, LeaseRecord(state.lease, worker.name, worker.profile.key, state.holder, started))
        self._enforce_deadline(worker)

    def _begin_lease(self, worker: WorkerRecord, lease: LeaseRecord) -> None:
        worker.lease = self.leases[lease.id] = lease
        worker.spent = lease.id
        self._leases_by_user.setdefault(lease.user, {})[lease.worker] = lease
        self._history.save(lease)
        self._changes.tell(self.on_lease, lease)

    def _confirm(self, lease: LeaseRecord) -> None:
        if lease.unconfirmed_since is not None:
            lease.unconfirmed_since = None
            self._history.save(lease)

    def _note_held(self, lease: LeaseRecord, held: Held) -> None:
        before = lease.held
        lease.held = HeldRecord(held.length, before.shared_with if before else [], held.attached)
        if not before or before.length != held.length:
            self._history.save(lease)

    def _settle(self, worker: WorkerRecord, past_leases: Sequence[PastLease]) -> None:
        for past in past_leases:
            if worker.lease and worker.lease.id == past.end.lease:
                self._end_as_reported(worker, worker.lease, past.end)
            else:
                self._history.fill_in(worker, past)

    def _end_as_reported(self, worker: WorkerRecord, lease: LeaseRecord, last: LeaseEnd | None) -> None:
        if last and last.lease == lease.id:
            lease.failure = last.failure
            self._end_lease(worker, last.outcome, last.detail, last.held_for)
        elif lease.unconfirmed_since is not None and last:
            self._end_lease(worker, Outcome.UNKNOWN, "it ended while the worker was out of touch")
        else:
            self._end_lease(worker, Outcome.UNCLAIMED, "")

    def _end_lease(self, worker: WorkerRecord, outcome: Outcome, detail: str, held_for: float | None = None) -> None:
        if lease := worker.lease:
            worker.lease = None
            worker.last_lease = lease
            self.leases.pop(lease.id, None)
            del self._leases_by_user[lease.user][lease.worker]
            if not self._leases_by_user[lease.user]:
                del self._leases_by_user[lease.user]
            lease.end(outcome, detail, held_for)
            self._history.save(lease)
            self._changes.tell(self.on_lease, lease)
            self._count_lease(lease)
