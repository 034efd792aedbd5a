"""Holds running leases and connected workers to their tokens' limits. The queue does the same for requests."""

import asyncio

from ..common.units import format_exact_duration
from ..common.wire.control import Revoke, TimeLimit
from ..common.wire.features import TIME_LIMIT
from ..common.wire.holding import Expel
from .fleet import Fleet
from .scheduling.admission import Limits
from .scheduling.records import LeaseRecord, WorkerRecord


class LeaseLimits:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._timers: dict[str, asyncio.TimerHandle] = {}  # by lease
        fleet.on_lease.append(self._lease_changed)
        fleet.on_join.append(self._worker_joined)

    def user_changed(self, user: str) -> None:
        """Leases beyond a lowered --max-devices may finish, since nothing says which of them should end."""
        self._fleet.queue.limits_changed(user)
        for lease in self._fleet.leases.values():
            if lease.user == user or user in _attached_users(lease):
                self._enforce(lease)

    def workers_changed(self, token: str, allowed: Limits) -> None:
        for worker in self._fleet.workers.values():
            if worker.connection and worker.token == token and not allowed.allows(worker.profile.key):
                worker.connection.cut(allowed.why_not(token, worker.profile.key))

    def _lease_changed(self, lease: LeaseRecord) -> None:
        if lease.ended:
            self._cancel_timer(lease)
        elif self._fleet.limits_of(lease.user).max_time or lease.waited is None:  # then it was not granted here
            self._enforce(lease)

    def _worker_joined(self, worker: WorkerRecord) -> None:
        if worker.lease:
            self._enforce(worker.lease)

    def _enforce(self, lease: LeaseRecord) -> None:
        """A worker keeps the time itself, also in an outage. One of release 0.1.0 is told when it is up."""
        self._cancel_timer(lease)
        worker, allowed = self._fleet.workers.get(lease.worker), self._fleet.limits_of(lease.user)
        if not (worker and worker.connection):
            return
        for user in _attached_users(lease) - {lease.user}:
            if not (theirs := self._fleet.limits_of(user)).allows(lease.key):
                worker.connection.send(Expel(lease.id, user, theirs.why_not(user, lease.key)))
        if not allowed.allows(lease.key):
            worker.connection.send(Revoke(lease.id, allowed.why_not(lease.user, lease.key)))
        elif TIME_LIMIT in worker.profile.features:
            worker.connection.send(TimeLimit(lease.id, allowed.max_time))
        elif allowed.max_time and lease.age < allowed.max_time:
            remaining = allowed.max_time - lease.age
            self._timers[lease.id] = asyncio.get_running_loop().call_later(remaining, self._enforce, lease)
        elif allowed.max_time:
            why = f"the lease passed {lease.user}'s limit of {format_exact_duration(allowed.max_time)} (--max-time)"
            worker.connection.send(Revoke(lease.id, why))

    def _cancel_timer(self, lease: LeaseRecord) -> None:
        if timer := self._timers.pop(lease.id, None):
            timer.cancel()


def _attached_users(lease: LeaseRecord) -> set[str]:
    return {each.user for each in lease.held.attached} if lease.held else set()
