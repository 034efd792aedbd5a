"""What a change of a token would end, so that an admin can see that before making it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...common.errors import RefusedError
from ...common.units import format_duration, format_exact_duration
from ..auth.access import USER_ROLES, TokenHolder
from ..fleet import Fleet
from ..jobs.dispatcher import JobDispatcher, request_for
from ..leases.records import LeaseRecord
from ..scheduling.admission import Limits, admit
from ..scheduling.scheduler import QueuedRequest


@dataclass
class EndingShape:
    id: str  # of a lease, a job or a request, or a worker's name
    what: str
    why: str


@dataclass
class EffectsShape:
    unknown_keys: list[str]
    endings: list[EndingShape]


class TokenEffects:
    """`limits` are those that the token would have, or None if it would be revoked."""

    def __init__(self, fleet: Fleet, dispatcher: JobDispatcher, holder: TokenHolder, limits: Limits | None) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._holder = holder
        self._user = holder.name
        self._limits = limits

    def shape(self) -> EffectsShape:
        known = self._fleet.worker_counts.by_key()
        keys = self._limits.keys if self._limits else None
        work = [*self._leases(), *self._jobs(), *self._requests()] if self._holder.role in USER_ROLES else []
        endings = [each for each in (*work, *self._workers()) if each.why]
        return EffectsShape([key for key in keys or () if key not in known], endings)

    def _leases(self) -> Iterator[EndingShape]:
        for lease in self._fleet.leases.values():
            what = _name_of(lease)
            if lease.lead:  # a part ends with its lead
                continue
            if lease.user == self._user and not self._dispatcher.is_attempt(lease.id):
                yield EndingShape(lease.id, what, self._why_lease_ends(lease) or self._why_shortened(lease))
            elif lease.user != self._user and self._user in lease.attached_users:
                yield EndingShape(lease.id, f"{self._user}'s attachment to {what}", self._why_not(lease.asked_key))

    def _jobs(self) -> Iterator[EndingShape]:
        jobs = {job.id: job for job in self._dispatcher.unfinished_of(self._user)}
        reasons: dict[str, str] = {}
        for job in jobs.values():
            lease = job.running and self._fleet.leases.get(job.running.lease)
            why = self._why_lease_ends(lease) if lease else self._why_refused(request_for(job.user, job.spec))
            is_held_back = any(earlier in jobs for earlier in job.spec.after or ())
            reasons[job.id] = f"once its turn comes, {why}" if why and is_held_back and self._limits else why
        ending = [job_id for job_id, why in reasons.items() if why]
        for job_id in ending:  # which grows by their followers
            for follower in self._dispatcher.followers_of(job_id):
                if not reasons.get(follower):
                    reasons[follower] = f"it follows job {job_id}"
                    ending.append(follower)
        for job_id in ending:
            what = f"{self._user}'s {jobs[job_id].state} job {job_id}" if job_id in jobs else f"job {job_id}"
            yield EndingShape(job_id, what, reasons[job_id])

    def _requests(self) -> Iterator[EndingShape]:
        queue = self._fleet.queue
        for waiter in queue.waiters_of(self._user):
            if not (request := waiter.request).id.startswith("job "):
                what = f"{self._user}'s request for {', '.join(queue.keys_of(request))}"
                yield EndingShape(request.id, what, self._why_refused(request, waiter.duration))

    def _workers(self) -> Iterator[EndingShape]:
        for worker in self._fleet.workers.values():
            if worker.connection and worker.token == self._holder.name:
                why = self._why_not(worker.profile.key)
                yield EndingShape(worker.name, f"the connection of worker {worker.name}", why)
                if lease := worker.lease:
                    yield EndingShape(lease.id, self._what_needs_the_tracker(lease), why)

    def _what_needs_the_tracker(self, lease: LeaseRecord) -> str:
        """Names what ends when a lease's worker is cut off. Sessions that go to it directly do not."""
        if self._dispatcher.is_attempt(lease.id):
            job = self._dispatcher.attempted_as(lease.id)
            return f"the attempt of {job.user}'s job {job.id} on {lease.worker}"
        return f"relayed and new connections to {_name_of(lease)}"

    def _why_not(self, key: str) -> str:
        if not self._limits:
            return "the token is revoked"
        return "" if self._limits.allows(key) else self._limits.why_not(self._user, key)

    def _why_lease_ends(self, lease: LeaseRecord) -> str:
        longest = self._limits and self._limits.max_time
        if longest and lease.age(time.monotonic()) >= longest:
            return f"it has lasted longer than {format_exact_duration(longest)} (--max-time)"
        return self._why_not(lease.asked_key)

    def _why_shortened(self, lease: LeaseRecord) -> str:
        longest = self._limits and self._limits.max_time
        if not (longest and lease.held and longest < (lease.held.length or 0)):
            return ""
        return f"it may last only {format_duration(longest - lease.age(time.monotonic()))} more (--max-time)"

    def _why_refused(self, request: QueuedRequest, duration: float | None = None) -> str:
        if not self._limits:
            return "the token is revoked"
        try:
            admit(request, self._limits, self._fleet.queue.key_of, duration)
        except RefusedError as error:
            return error.message
        return ""


def _name_of(lease: LeaseRecord) -> str:
    workers = [lease.worker, *lease.workers_of_parts]
    return f"{lease.user}'s lease {lease.id} on {', '.join(workers)}"
