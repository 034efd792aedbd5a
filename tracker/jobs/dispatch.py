"""Takes jobs from submission to their one result.

Every change is committed before anything acts on it. Whether an attempt is alive is its worker's to say:
it lists the attempts that it runs or has yet to report. Only a worker that stays away loses them by default.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from ...common import limits
from ...common.errors import FleetError, LimitError, NotFoundError
from ...common.net.dialling import retrying
from ...common.net.tasks import Tasks
from ...common.wire import jobs
from ...common.wire.control import Decline, Revoke, Waiting
from ...common.wire.jobs import JobResult, JobSpec, RunJob
from ..fleet import Fleet
from ..queue import Waiter, rank_of, selector_of
from ..records import Worker, WorkerConnection
from ..scheduler import Request, Selector
from .records import Attempt, Job
from .store import JobStore

log = logging.getLogger("fleetrpc")

_LEAST_PATIENCE_SECONDS = 5.0  # over the longest pause between a worker's attempts to reconnect
_PATIENCE_AFTER_RESTART_SECONDS = 60.0
_DISK_PAUSE_SECONDS = 2.0


def selector_for(spec: JobSpec) -> Selector:
    return selector_of({**spec.selector, "protocol": jobs.PROTOCOL})


class Dispatch:
    def __init__(self, fleet: Fleet, store: JobStore, heartbeat: float, unfinished: list[Job]) -> None:
        self.on_job: list[Callable[[Job], None]] = []
        self._fleet, self._store = fleet, store
        self._patience = max(limits.MISSED_BEATS * heartbeat, _LEAST_PATIENCE_SECONDS)
        self._unfinished: dict[str, Job] = {}
        self._waiters: dict[str, Waiter] = {}
        self._job_by_lease: dict[str, str] = {}
        self._leases_on: dict[str, set[str]] = {}
        self._absences: dict[str, asyncio.TimerHandle] = {}
        self._changing = asyncio.Lock()
        self._tasks = Tasks()
        fleet.on_worker.append(self._notice)
        for job in unfinished:
            self._adopt(job)
            if job.running and (worker := fleet.workers.get(job.running.worker)):
                worker.spent = job.running.lease
        for name in self._leases_on:
            self._await_return(name, max(self._patience, _PATIENCE_AFTER_RESTART_SECONDS))

    async def close(self) -> None:
        self._fleet.on_worker.remove(self._notice)
        await self._tasks.close()

    async def get(self, job_id: str) -> Job:
        if job := self._unfinished.get(job_id) or await self._store.find(job_id):
            return job
        raise NotFoundError(f"there is no job {job_id!r}; `fleetrpc job list` lists them")

    def describe(self, job: Job) -> dict[str, Any]:
        waiter = self._waiters.get(job.id) if job.state == "queued" else None
        return {**job.describe(), "waiting": waiter and self._fleet.queue.why_it_waits(waiter)}

    def unfinished_of(self, user: str) -> list[Job]:
        return [job for job in self._unfinished.values() if job.user == user]

    def running_as(self, lease: str) -> Job:
        if lease not in self._job_by_lease:
            raise NotFoundError(f"no job is running as {lease!r}")
        return self._unfinished[self._job_by_lease[lease]]

    def check(self, spec: JobSpec) -> None:
        spec.check()
        self._fleet.queue.check([selector_for(spec)])

    async def submit(self, job: Job) -> Job:
        async with self._changing:
            return await self._commit(job)

    async def report(self, lease: str, result: JobResult) -> None:
        async with self._changing:
            job = self.running_as(lease).with_attempt_ended(result, time.time())
            retried = result.outcome == jobs.LOST and len(job.attempts) <= job.spec.retries
            await self._commit(job if retried else replace(job, ended=time.time(), result=result))

    async def end(self, job_id: str, result: JobResult) -> Job:
        """A job that has a result keeps it."""
        async with self._changing:
            job = await self.get(job_id)
            if job.result:
                return job
            ended = await self._commit(
                replace(job.with_attempt_ended(result, time.time()), ended=time.time(), result=result)
            )
        if job.running and (lease := self._fleet.leases.get(job.running.lease)):
            self._fleet.revoke(lease, result.detail)
        return ended

    async def _commit(self, job: Job) -> Job:
        await self._store.save(job)
        if (former := self._unfinished.pop(job.id, None)) and (attempt := former.running):
            del self._job_by_lease[attempt.lease]
            self._leases_on[attempt.worker].discard(attempt.lease)
        if waiter := self._waiters.pop(job.id, None):
            self._fleet.queue.cancel(waiter)
        if not job.result:
            self._adopt(job)
        for listener in self.on_job:
            listener(job)
        return job

    def _adopt(self, job: Job) -> None:
        self._unfinished[job.id] = job
        if attempt := job.running:
            self._job_by_lease[attempt.lease] = job.id
            self._leases_on.setdefault(attempt.worker, set()).add(attempt.lease)
        else:
            self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        def granted(workers: list[Worker]) -> None:
            (worker,) = workers
            assert worker.connection
            attempt = Attempt(worker.report.lease, worker.name, worker.profile.run, time.time())
            self._tasks.start(self._begin(job, attempt, worker.connection))

        def expired(place: Waiting) -> None:
            why = f"no device within {job.spec.wait_timeout:g} s (--wait-timeout): {place.detail}"
            self._insist(self.end, job.id, JobResult("expired", why))

        request = Request(rank_of(job.spec.priority), job.stamp, f"job {job.id}", job.user, (selector_for(job.spec),))
        waiting_since = max([job.stamp / 1e6, *(attempt.ended or 0 for attempt in job.attempts)])
        patience = job.spec.wait_timeout and waiting_since + job.spec.wait_timeout - time.time()
        self._waiters[job.id] = Waiter(request, granted, expired)
        try:
            self._fleet.queue.add(self._waiters[job.id], patience, [attempt.worker for attempt in job.attempts])
        except FleetError as error:
            self._insist(self.end, job.id, JobResult("error", error.message))

    async def _begin(self, job: Job, attempt: Attempt, connection: WorkerConnection) -> None:
        """The order goes only on the connection that made the offer: on a newer one it may be someone else's."""
        try:
            async with self._changing:
                if is_wanted := self._unfinished.get(job.id) is job:
                    await self._commit(replace(job, attempts=[*job.attempts, attempt]))
        except (LimitError, OSError) as error:
            log.error("job %s must wait: %s", job.id, error)
            connection.send(Decline(attempt.lease))
            await asyncio.sleep(_DISK_PAUSE_SECONDS)
            if self._unfinished.get(job.id) is job:
                self._enqueue(job)
            return
        order = RunJob(attempt.lease, job.id, job.user, job.spec, self._store.bounds.size, job.inputs)
        connection.send(order if is_wanted else Decline(attempt.lease))
        if worker := self._fleet.workers.get(attempt.worker):
            self._notice(worker)

    def _notice(self, worker: Worker) -> None:
        expected, listed = self._leases_on.get(worker.name, ()), worker.report.attempts or ()
        if not worker.connection:
            if expected and worker.name not in self._absences:
                self._await_return(worker.name, self._patience)
            return
        if absence := self._absences.pop(worker.name, None):
            absence.cancel()
        current = worker.lease and worker.lease.id
        if current and current in listed and current not in expected:
            worker.connection.send(Revoke(current, "the job was cancelled, or given up for lost"))
        for lease in [each for each in expected if each not in listed and each != current]:
            # A process forgets no attempt, so if it is the same process, this one never began.
            if self.running_as(lease).attempts[-1].run == worker.profile.run:
                self._insist(self._take_back, lease)
            else:
                self._insist(self.report, lease, JobResult(jobs.LOST, "the worker came back without the job"))

    def _await_return(self, name: str, seconds: float) -> None:
        def give_up() -> None:
            del self._absences[name]
            for lease in self._leases_on[name]:
                self._insist(self.report, lease, JobResult(jobs.LOST, f"the worker was away for {seconds:g} s"))

        self._absences[name] = asyncio.get_running_loop().call_later(seconds, give_up)

    async def _take_back(self, lease: str) -> None:
        async with self._changing:
            job = self.running_as(lease)
            await self._commit(replace(job, attempts=job.attempts[:-1]))

    def _insist(self, change: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """For a change that nobody would ask for again, if the disk were full."""

        async def make() -> None:
            with contextlib.suppress(NotFoundError):  # the attempt has ended meanwhile
                await retrying(lambda: change(*arguments), LimitError)

        self._tasks.start(make())
