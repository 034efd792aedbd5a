"""The tracker's picture of the fleet, which every listener reads and changes.

It is soft state: workers report their whole state, and the picture follows. A worker is the authority
on its lease. Every change to a worker ends in `_refresh`, which brings counts and offers into line.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from ..common.errors import LimitError, NotFoundError, RefusedError, StorageError
from ..common.wire.control import Decline, Drained, Granted, Profile, Revoke, State
from ..common.wire.states import Outcome, WorkerState
from .scheduling.queue import Queue, Waiter
from .scheduling.records import Drain, LeaseRecord, WorkerConnection, WorkerRecord, traits_of
from .scheduling.scheduler import Scheduler
from .scheduling.worker_counts import WorkerCounts
from .storage.worker_store import WorkerStore

log = logging.getLogger("fleetrpc")

# Longer than the longest pause between a waiting client's attempts to reconnect.
RESTART_PAUSE_SECONDS = 2.0


class Fleet:
    def __init__(self, worker_store: WorkerStore, remembered: list[WorkerRecord], *, restarted: bool) -> None:
        self.workers = {worker.name: worker for worker in remembered}
        self.leases: dict[str, LeaseRecord] = {}
        self.worker_counts = WorkerCounts()
        self.on_lease: list[Callable[[LeaseRecord], None]] = []  # told when a lease begins and when it ends
        self.on_worker: list[Callable[[WorkerRecord], None]] = []  # told of every report and change
        self.on_state: list[Callable[[WorkerRecord], None]] = []  # told when a worker's state is another
        self._worker_store = worker_store
        self._scheduler = Scheduler(paused=restarted)
        self.queue = Queue(self._scheduler, self.worker_counts, self._grant)
        for worker in remembered:
            self._refresh(worker)
        if restarted:
            asyncio.get_running_loop().call_later(RESTART_PAUSE_SECONDS, self._resume_matching)

    def worker(self, name: str) -> WorkerRecord:
        if name not in self.workers:
            raise NotFoundError(f"there is no worker named {name!r}; `fleetrpc status` lists them")
        return self.workers[name]

    def lease(self, lease_id: str) -> LeaseRecord:
        if lease_id not in self.leases:
            raise NotFoundError(f"there is no current lease {lease_id!r}; `fleetrpc status` lists them")
        return self.leases[lease_id]

    def join(
        self,
        profile: Profile,
        state: State,
        connection: WorkerConnection,
        transient: bool = False,
        certificate: str | None = None,
    ) -> WorkerRecord:
        """Add a worker, in place of any that has its name."""
        worker = self.workers.setdefault(profile.name, WorkerRecord(profile, time.time()))
        if former := worker.connection:
            self.leave(worker, former, "it was replaced by a new connection")
            former.cut("it was replaced by a new connection")
        worker.profile, worker.traits = profile, traits_of(profile)
        worker.connection, worker.transient = connection, transient
        worker.joined, worker.certificate, worker.is_reachable = time.time(), certificate, None
        self._worker_store.save(worker)
        self._tell_drain(worker)
        if state.state == WorkerState.FREE and state.lease == worker.spent:  # it never heard of the grant
            connection.send(Decline(state.lease))
        self.report(worker, state)
        return worker

    def report(self, worker: WorkerRecord, state: State) -> None:
        if state.state == WorkerState.QUARANTINED and state.reason != worker.report.reason:
            log.warning("worker %s is quarantined: %s", worker.name, state.reason)
        worker.report, worker.last_seen = state, time.time()
        worker.telemetry = state.telemetry or worker.telemetry
        if worker.lease and worker.lease.id != state.lease:
            known = state.last and state.last.lease == worker.lease.id and state.last
            self._end_lease(worker, *((known.outcome, known.detail) if known else (Outcome.UNCLAIMED, "")))
        if state.state == WorkerState.BUSY and state.lease and not (worker.lease or state.lease in self.leases):
            self._scheduler.hold(state.holder)
            started = time.time() - state.held_for
            self._begin_lease(worker, LeaseRecord(state.lease, worker.name, worker.profile.key, state.holder, started))
            self._enforce_deadline(worker)
        self._refresh(worker)

    def leave(self, worker: WorkerRecord, connection: WorkerConnection, why: str) -> None:
        """Does nothing if the worker has a newer connection."""
        if worker.connection is connection:
            worker.connection, worker.report = None, State(WorkerState.OFFLINE, why)
            self._end_lease(worker, Outcome.LOST, f"the tracker lost the worker: {why}")
            self._worker_store.save(worker)
            self._refresh(worker)
            if worker.transient and not worker.drain:
                self.remove(worker.name)

    async def drain(self, name: str, drain: Drain | None) -> WorkerRecord:
        """Take a worker out of service, or put it back. Returns once that is on disk."""
        worker = self.worker(name)
        worker.drain = drain
        self._tell_drain(worker)
        self._refresh(worker)
        try:
            await self._worker_store.commit(worker)
        except (LimitError, StorageError) as error:
            self._worker_store.save(worker)
            error.message = f"it is done, but a restart of the tracker may undo it: {error.message}"
            raise
        return worker

    def revoke(self, lease: LeaseRecord, reason: str) -> None:
        if connection := self.workers[lease.worker].connection:
            connection.send(Revoke(lease.id, reason))

    async def forget(self, name: str) -> None:
        if self.worker(name).connection:
            raise RefusedError(f"worker {name} is online; stop it first, or use `fleetrpc drain`")
        self.remove(name)
        await self._worker_store.delete(name)

    def remove(self, name: str) -> None:
        del self.workers[name]
        self.worker_counts.remove(name)

    def _tell_drain(self, worker: WorkerRecord) -> None:
        if worker.connection:
            worker.connection.send(Drained(worker.drain is not None))
        if worker.drain and worker.drain.deadline:
            self._enforce_deadline(worker)

    def _enforce_deadline(self, worker: WorkerRecord) -> None:
        drain = worker.drain
        if not (drain and drain.deadline and worker.lease):
            return
        if drain.deadline > time.time():
            asyncio.get_running_loop().call_later(drain.deadline - time.time(), self._enforce_deadline, worker)
        else:
            self.revoke(worker.lease, f"{drain.by} drained the worker and the deadline passed: {drain.reason}")

    def _resume_matching(self) -> None:
        self.queue.carry_out(self._scheduler.resume())

    def _refresh(self, worker: WorkerRecord) -> None:
        state = worker.state
        self._count(worker, state)
        if state != WorkerState.FREE:
            self._scheduler.withdraw(worker.name)
        is_new_offer = state == WorkerState.FREE and worker.name not in self._scheduler.free
        self.queue.carry_out(self._scheduler.offer(worker.traits) if is_new_offer else [])
        for listener in self.on_worker:
            listener(worker)

    def _count(self, worker: WorkerRecord, state: str) -> None:
        if self.worker_counts.count(worker.traits, state):
            for listener in self.on_state:
                listener(worker)

    def _grant(self, waiter: Waiter, names: list[str]) -> None:
        workers = [self.workers[name] for name in names]
        for worker in workers:
            lease = LeaseRecord(
                worker.report.lease, worker.name, worker.profile.key, waiter.request.user, time.time(), waiter.waited
            )
            lease.ticket = worker.report.ticket
            self._begin_lease(worker, lease)
            self._count(worker, WorkerState.BUSY)
            if worker.connection:
                worker.connection.send(Granted(lease.id, lease.user))
        waiter.granted(workers)

    def _begin_lease(self, worker: WorkerRecord, lease: LeaseRecord) -> None:
        worker.lease = self.leases[lease.id] = lease
        worker.spent = lease.id
        self._announce(lease)

    def _end_lease(self, worker: WorkerRecord, outcome: Outcome, detail: str) -> None:
        if lease := worker.lease:
            worker.lease, worker.last_lease = None, lease
            self.leases.pop(lease.id, None)
            self._scheduler.release(lease.user)
            lease.ended, lease.outcome, lease.detail = lease.started + lease.age, outcome, detail
            self._announce(lease)

    def _announce(self, lease: LeaseRecord) -> None:
        for listener in self.on_lease:
            listener(lease)
