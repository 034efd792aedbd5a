"""Takes jobs from submission to their one result, by carrying out what `JobRules` decides.

Every change is committed before anything acts on it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from ...common import limits
from ...common.errors import FleetError, LimitError, NotFoundError, RefusedError, StorageError
from ...common.files.manifest import Manifest
from ...common.retry import retrying
from ...common.tasks import Tasks
from ...common.wire import jobs
from ...common.wire.control import Decline, Revoke, Waiting
from ...common.wire.features import ENVIRONMENTS, LONG_JOBS, MANIFESTS, label_for
from ...common.wire.jobs import AttemptReport, Inputs, JobResult, JobSpec, RunJob
from ...common.wire.states import JobState, Outcome
from ..fleet import Fleet
from ..leases.records import WorkerConnection, WorkerRecord
from ..scheduling.queue import Waiter, on_one_host, rank_of, selector_of
from ..scheduling.scheduler import QueuedRequest, Selector
from ..storage.clock import Clock
from . import rules
from .checkpoints import Checkpoints
from .inputs import JobInputs
from .records import Attempt, JobRecord, Kept
from .rules import JobRules
from .store import JobStore

log = logging.getLogger("fleetrpc")

_STORAGE_PAUSE_SECONDS = 2.0
_STORAGE_ERRORS = (LimitError, StorageError, OSError)
_STATES = {JobState.QUEUED: "is queued", JobState.RUNNING: "is running", JobState.SUCCEEDED: "has succeeded"}


def selector_for(spec: JobSpec) -> Selector:
    needs = [LONG_JOBS] * spec.is_long + [ENVIRONMENTS] * bool(spec.environment)
    return selector_of({**spec.selector, "protocol": jobs.PROTOCOL, **dict(map(label_for, needs))})


def request_for(user: str, spec: JobSpec, stamp: int = 0, job_id: str = "") -> QueuedRequest:
    request = QueuedRequest(rank_of(spec.priority), stamp, f"job {job_id}", user, (selector_for(spec),))
    return on_one_host(request, spec.same_host)


class JobDispatcher:
    def __init__(self, fleet: Fleet, store: JobStore, clock: Clock, unfinished: list[JobRecord]) -> None:
        self.on_job: list[Callable[[JobRecord], None]] = []
        self.inputs = JobInputs(store)
        self.checkpoints = Checkpoints(store, self.inputs)
        self._fleet = fleet
        self._store = store
        self._clock = clock
        self._rules = JobRules()
        self._absence_timers: dict[str, asyncio.TimerHandle] = {}
        self._waiters: dict[str, Waiter] = {}
        self._monotonic_starts: dict[str, float] = {}  # of running attempts, by job
        self._changing = asyncio.Lock()
        self._tasks = Tasks()
        fleet.on_worker.append(self._worker_changed)
        for job in unfinished:
            self._carry_out(self._rules.job_stored(job))
            if job.running or job.is_closing:
                self._await_after_restart(job.attempts[-1])

    async def close(self) -> None:
        self._fleet.on_worker.remove(self._worker_changed)
        await self._tasks.close()

    async def get(self, job_id: str) -> JobRecord:
        if job := self._rules.unfinished.get(job_id) or await self._store.find(job_id):
            return job
        raise NotFoundError(f"there is no job {job_id!r}; `fleetrpc job list` lists them")

    def why_it_waits(self, job: JobRecord) -> str | None:
        waiter = self._waiters.get(job.id) if job.state == JobState.QUEUED else None
        reasons = [self._rules.obstacles.get(job.id), waiter and self._fleet.queue.place(waiter).detail]
        if not job.result and (awaited := self._rules.awaited_by(job)):
            reasons.append(f"it follows {', '.join(awaited)}, which must succeed first")
        if job.running and job.running.worker in self._absence_timers:
            reasons.append(f"its worker {job.running.worker} is out of touch, and loses it unless it returns soon")
        return "; ".join(filter(None, reasons)) or None

    def without_gone_outputs(self, job: JobRecord) -> JobRecord:
        """Returns the job with its kept outputs counted as lost, if they cannot be had any more."""
        if job.kept and (why := self.why_gone(job.kept)):
            return replace(job, kept=None, lost=[*(job.lost or ()), f"{job.kept.files} {why}"])
        return job

    def has_outputs(self, job: JobRecord) -> bool:
        return bool(job.result and (job.kept or self._store.outputs(job.id, len(job.attempts)).exists()))

    def is_attempt(self, lease: str) -> bool:
        return bool(self._rules.attempted_as(lease))

    def why_gone(self, kept: Kept) -> str | None:
        """Says why outputs that waited on a worker cannot be had any more, if they cannot."""
        if self.has_expired(kept):
            return f"waited on {kept.worker} for {limits.KEPT_OUTPUT_DAYS} days, and are deleted"
        return None if kept.worker in self._fleet.workers else f"were on {kept.worker}, which has left the fleet"

    def has_expired(self, kept: Kept) -> bool:
        return self._clock.trusted_now() > kept.until

    def is_over(self, job: JobRecord) -> bool:
        """Whether it has its result, and no more of its log or outputs is on the way."""
        if job.id in self._rules.closing:
            worker = self._fleet.workers.get(job.attempts[-1].worker)
            return not (worker and worker.connection)
        return bool(job.result) and job.id not in self._rules.unfinished

    def unfinished_of(self, user: str) -> list[JobRecord]:
        return [job for job in self._rules.unfinished.values() if job.user == user]

    def followers_of(self, job_id: str) -> list[str]:
        return self._rules.followers_of(job_id)

    def attempted_as(self, lease: str) -> JobRecord:
        if job := self._rules.attempted_as(lease):
            return job
        raise NotFoundError(f"no job is running as {lease!r}")

    def note_obstacle(self, job: JobRecord, why: str) -> None:
        self._rules.obstacles[job.id] = why

    def check(self, user: str, spec: JobSpec) -> None:
        spec.check()
        self._fleet.queue.check(request_for(user, spec))

    async def submit(self, job: JobRecord) -> JobRecord:
        async with self._changing:
            return await self._commit(job)

    async def report(self, lease: str, report: AttemptReport) -> None:
        async with self._changing:
            job = self.attempted_as(lease)
            if job.result:
                await self._store.save(replace(job.with_outputs_of(report, time.time()), is_closing=False))
                self._carry_out(self._rules.closed(job.id))
            elif report.never_started:
                worker = job.attempts[-1].worker
                self._rules.start_failed(job, worker, f"{worker} could not start it: {report.detail}")
                self._store.log(job.id, len(job.attempts)).unlink(missing_ok=True)
                await self._commit(job.without_last_attempt())
            else:
                self._fleet.give_up(lease)
                await self._commit(job.after_attempt(report, self._now_for(job)))

    async def save_checkpoint(self, lease: str, number: int, manifest: Manifest) -> None:
        """Make files that an attempt has sent its job's checkpoint. The last one stays until this one is stored."""
        async with self._changing:
            job = self.attempted_as(lease)
            if not self._rules.is_later_checkpoint(job, number) or await self.checkpoints.has(job, manifest):
                return
            job = replace(job, checkpoint=await self.checkpoints.add(job, number, manifest))
            await self._commit(job)
            await self.checkpoints.drop_earlier(job)

    async def retry(self, job_id: str) -> JobRecord:
        async with self._changing:
            job = await self.get(job_id)
            if job.state not in (JobState.FAILED, JobState.CANCELLED):
                raise RefusedError(f"job {job_id} {_STATES[job.state]}, and only a failed or cancelled one runs again")
            if job.id in self._rules.closing:
                raise RefusedError(f"job {job_id} is cancelled, but its worker is still delivering it; try again")
            if len(job.attempts) >= limits.JOB_ATTEMPTS:
                raise LimitError(f"job {job_id} has had its {limits.JOB_ATTEMPTS} attempts; submit another")
            self.check(job.user, job.spec)
            await self._check_earlier(job)
            again = await self._commit(job.queued_again(self._fleet.queue.new_stamp(), time.time()))
        self._drop_kept(job)
        return again

    async def _check_earlier(self, job: JobRecord) -> None:
        for job_id in job.spec.after or ():
            earlier = self._rules.unfinished.get(job_id) or await self._store.find(job_id)
            if why := rules.why_it_cannot_follow(job_id, earlier):
                raise RefusedError(f"job {job.id} cannot run again: {why}")

    async def end(self, job_id: str, result: JobResult, states: Collection[str] = tuple(JobState)) -> JobRecord:
        """Give a job this result, unless it has one, or is not in one of these states."""
        async with self._changing:
            job = await self.get(job_id)
            if job.result or job.state not in states:
                return job
            if job.running:
                self._fleet.give_up(job.running.lease)
            ended = job.ended_with(result, self._now_for(job))
            return await self._commit(replace(ended, is_closing=bool(job.running)))

    async def delete(self, job_id: str) -> None:
        async with self._changing:
            job = await self.get(job_id)
            if not job.result:
                raise RefusedError(f"job {job_id} is still {job.state}; cancel it first")
            if followers := self._rules.followers_of(job_id):
                raise RefusedError(f"job {followers[0]} follows job {job_id}, and needs its outputs; cancel that first")
            self._carry_out(self._rules.closed(job_id))
            await self._store.delete(job_id)
        self._drop_kept(job)

    async def expire(self, before: float) -> None:
        await self._store.expire(before, list(self._rules.followed))

    def _drop_kept(self, job: JobRecord) -> None:
        if job.kept and (worker := self._fleet.workers.get(job.kept.worker)) and worker.connection:
            worker.connection.send(jobs.ReviewKept())

    async def _commit(self, job: JobRecord) -> JobRecord:
        await self._store.save(job)
        if not job.running:
            self._monotonic_starts.pop(job.id, None)
        if waiter := self._waiters.pop(job.id, None):
            self._fleet.queue.cancel(waiter)
        self._carry_out(self._rules.job_stored(job))
        return job

    def _now_for(self, job: JobRecord) -> float:
        """Keeps an attempt's length true although the wall clock was set while it ran."""
        if job.running and job.id in self._monotonic_starts:
            return job.running.started + time.monotonic() - self._monotonic_starts[job.id]
        return time.time()

    def _carry_out(self, instructions: list[rules.Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case rules.Enqueue(job, avoid, delay, ready_since) if delay:
                    asyncio.get_running_loop().call_later(delay, self._enqueue, job, avoid, ready_since)
                case rules.Enqueue(job, avoid, _, ready_since):
                    self._enqueue(job, avoid, ready_since)
                case rules.LookAtEarlier(job):
                    self._retry_until_stored(self._look_at_earlier, job)
                case rules.GiveResult(job, result):
                    self._retry_until_stored(self._end_unless_changed, job, result)
                case rules.RevokeLease(name, lease, reason):
                    if (worker := self._fleet.workers.get(name)) and worker.connection:
                        worker.connection.send(Revoke(lease, reason))
                case rules.TakeBack(lease):
                    self._retry_until_stored(self._take_back, lease)
                case rules.MarkLost(lease, why):
                    last = self.attempted_as(lease).attempts[-1]
                    report = AttemptReport(Outcome.LOST, why, was_displaced=last.is_on_borrowed_host)
                    self._retry_until_stored(self.report, lease, report)
                case rules.StartAbsenceTimer(name):
                    self._start_absence_timer(name, self._fleet.rules.absence_seconds)
                case rules.StopAbsenceTimer(name):
                    self._absence_timers.pop(name).cancel()
                case rules.Announce(job):
                    for listener in self.on_job:
                        listener(job)

    async def _look_at_earlier(self, job: JobRecord) -> None:
        async with self._changing:
            unfinished = self._rules.unfinished
            earlier = {each: unfinished.get(each) or await self._store.find(each) for each in job.spec.after or ()}
            self._carry_out(self._rules.earlier_jobs_read(job, earlier))

    async def _end_unless_changed(self, job: JobRecord, result: JobResult) -> None:
        async with self._changing:
            if self._rules.unfinished.get(job.id) is job:
                await self._commit(job.ended_with(result, time.time()))

    def _enqueue(self, job: JobRecord, avoid: list[str], ready_since: float) -> None:
        def granted(names: list[str]) -> None:
            worker = self._fleet.workers[names[0]]
            assert worker.connection
            attempt = Attempt(worker.report.lease, worker.name, worker.profile.run, time.time())
            attempt = replace(attempt, is_on_borrowed_host=worker.is_ephemeral or None)
            self._monotonic_starts[job.id] = time.monotonic()
            self._tasks.start(self._begin(job, attempt, worker.connection))

        def refused(error: FleetError) -> None:
            self._retry_until_stored(self.end, job.id, JobResult(Outcome.ERROR, error.message))

        def expired(place: Waiting) -> None:
            cause = self._rules.obstacles.get(job.id, place.detail)
            why = f"no device within {job.spec.wait_timeout:g} s (--wait-timeout): {cause}"
            self._retry_until_stored(self.end, job.id, JobResult(Outcome.EXPIRED, why))

        if self._rules.unfinished.get(job.id) is not job:  # it was cancelled during a delay
            return
        request = request_for(job.user, job.spec, job.stamp, job.id)
        waited = max(0, self._clock.trusted_now() - max(job.waiting_since, ready_since))
        self._waiters[job.id] = Waiter(
            request, granted, refused, expired, arrived=time.monotonic() - waited, tags=job.spec.tags
        )
        try:
            self._fleet.queue.add(
                self._waiters[job.id], job.spec.wait_timeout and job.spec.wait_timeout - waited, avoid
            )
        except FleetError as error:
            refused(error)

    async def _begin(self, job: JobRecord, attempt: Attempt, connection: WorkerConnection) -> None:
        """Store an attempt, and then send it to its worker.

        The order goes only on the connection that made the offer: on a newer one it may be someone else's.
        """
        inputs = await self._inputs_for(job, attempt.worker)
        try:
            async with self._changing:
                is_wanted = self._rules.unfinished.get(job.id) is job
                if is_wanted:
                    await self._commit(job.with_attempt(attempt))
        except _STORAGE_ERRORS as error:
            log.error("job %s must wait: %s", job.id, error)
            connection.send(Decline(attempt.lease))
            self.note_obstacle(job, str(error))
            self._carry_out([rules.Enqueue(job, [], _STORAGE_PAUSE_SECONDS)])
            return
        variables = {
            **job.spec.command.env,
            jobs.ID_VARIABLE: job.id,
            jobs.ATTEMPT_VARIABLE: str(len(job.attempts) + 1),
        }
        spec = replace(job.spec, command=replace(job.spec.command, env=variables))
        order = RunJob(attempt.lease, job.id, job.user, spec, self._store.bounds.size, inputs)
        order.has_checkpoint, order.may_keep_outputs = bool(job.checkpoint), True
        connection.send(order if is_wanted else Decline(attempt.lease))
        if worker := self._fleet.workers.get(attempt.worker):
            self._worker_changed(worker)

    async def _inputs_for(self, job: JobRecord, name: str) -> Inputs | None:
        """Describes a job's inputs as its worker understands them. A released one caches only whole archives."""
        worker = self._fleet.workers.get(name)
        if (
            job.spec.cache
            and job.inputs
            and job.inputs.has_manifest
            and worker
            and MANIFESTS not in worker.profile.features
        ):
            with contextlib.suppress(NotFoundError, OSError):  # which it meets when it fetches them
                return await asyncio.to_thread(self.inputs.as_one_archive, job.id)
        return job.inputs

    def _worker_changed(self, worker: WorkerRecord) -> None:
        if worker.connection:
            lease = worker.lease.id if worker.lease else None
            report = rules.WorkerReport(worker.profile.run, lease, worker.report.attempts or ())
            self._carry_out(self._rules.worker_reported(worker.name, report))
        else:
            self._carry_out(self._rules.worker_left(worker.name))

    def _await_after_restart(self, attempt: Attempt) -> None:
        if worker := self._fleet.workers.get(attempt.worker):
            worker.spent = attempt.lease
        if self._rules.worker_left(attempt.worker):
            self._start_absence_timer(attempt.worker, self._fleet.rules.absence_after_restart)

    def _start_absence_timer(self, name: str, seconds: float) -> None:
        def give_up() -> None:
            del self._absence_timers[name]
            self._carry_out(self._rules.worker_stayed_away(name, seconds))

        self._absence_timers[name] = asyncio.get_running_loop().call_later(seconds, give_up)

    async def _take_back(self, lease: str) -> None:
        async with self._changing:
            if (job := self.attempted_as(lease)).running:
                await self._commit(job.without_last_attempt())

    def _retry_until_stored(self, change: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """Make a change that nobody would ask for again, however long the disk refuses it."""

        async def make() -> None:
            with contextlib.suppress(NotFoundError):  # the attempt has ended meanwhile
                await retrying(lambda: change(*arguments), _STORAGE_ERRORS)

        self._tasks.start(make())
