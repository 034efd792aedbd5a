"""What the tracker knows of one job. A record is never changed: its successor is committed, and then replaces it."""

from dataclasses import dataclass, field, replace

from ...common import limits
from ...common.wire.jobs import AttemptReport, Files, Inputs, JobResult, JobSpec
from ...common.wire.states import JobState, Outcome


@dataclass(frozen=True)
class Attempt:
    lease: str
    worker: str
    run: str
    started: float
    ended: float | None = None
    result: JobResult | None = None
    is_on_borrowed_host: bool | None = None
    is_free: bool | None = None  # it does not count against the job's retries


@dataclass(frozen=True)
class Checkpoint:
    """The latest that was saved. A later one has a higher attempt, or in the same attempt a higher number."""

    attempt: int
    number: int
    saved: float
    files: int
    size: int


@dataclass(frozen=True)
class Kept:
    """Outputs that wait on a worker."""

    worker: str
    lease: str
    until: float
    files: Files


@dataclass(frozen=True)
class JobRecord:
    id: str
    user: str
    key: str
    stamp: int
    spec: JobSpec
    inputs: Inputs | None = None
    attempts: list[Attempt] = field(default_factory=list[Attempt])
    ended: float | None = None
    result: JobResult | None = None
    submitted: float | None = None  # release 0.1.0 stored only the stamp
    is_closing: bool = False  # it was cancelled while it ran, and its worker has yet to deliver the rest
    checkpoint: Checkpoint | None = None
    kept: Kept | None = None
    lost: list[str] | None = None  # what became of outputs that nobody can get
    retried: float | None = None  # when its owner last had it run again

    @property
    def submitted_at(self) -> float:
        return self.submitted or self.stamp / 1e6

    @property
    def waiting_since(self) -> float:
        return max([self.submitted_at, self.retried or 0, *(attempt.ended or 0 for attempt in self.attempts)])

    @property
    def running(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts[-1:] if not attempt.result), None)

    @property
    def state(self) -> JobState:
        if not self.result:
            return JobState.RUNNING if self.running else JobState.QUEUED
        if self.result.outcome == Outcome.CANCELLED:
            return JobState.CANCELLED
        return JobState.SUCCEEDED if self.result.returncode == 0 else JobState.FAILED

    @property
    def retries_used(self) -> int:
        """The attempts that were lost and counted, and after which there was another try."""
        repeated = self.attempts[:-1] if self.result else self.attempts
        return sum(bool(attempt.result and not attempt.is_free) for attempt in repeated)

    def with_attempt(self, attempt: Attempt) -> "JobRecord":
        return replace(self, attempts=[*self.attempts, attempt], kept=None, lost=None)

    def without_last_attempt(self) -> "JobRecord":
        return replace(self, attempts=self.attempts[:-1])

    def after_attempt(self, report: AttemptReport, now: float) -> "JobRecord":
        """Returns the job queued again, if the attempt may be repeated, and otherwise ended.

        One that was displaced goes on from its checkpoint at no cost. One that was lost costs a retry.
        """
        is_free = bool(report.was_displaced and self.spec.checkpoint)
        has_retries = report.outcome == Outcome.LOST and self.retries_used < self.spec.retries
        if (is_free or has_retries) and len(self.attempts) < limits.JOB_ATTEMPTS:
            return self._with_attempt_ended(report.result, now, is_free or None)
        return self.ended_with(report.result, now).with_outputs_of(report, now)

    def with_outputs_of(self, report: AttemptReport, now: float) -> "JobRecord":
        last, until = self.attempts[-1], now + limits.KEPT_OUTPUT_DAYS * 86400
        return replace(self, kept=report.kept and Kept(last.worker, last.lease, until, report.kept), lost=report.lost)

    def ended_with(self, result: JobResult, now: float) -> "JobRecord":
        job = self._with_attempt_ended(result, now)
        job = replace(job, ended=max(now, job.waiting_since), result=result)  # the clock may have been set back
        return replace(job, spec=without_values(job.spec)) if job.state == JobState.SUCCEEDED else job

    def queued_again(self, stamp: int, now: float) -> "JobRecord":
        """Returns a failed job as it waits again, at the end of the queue and with all its retries."""
        attempts = [replace(attempt, is_free=True) for attempt in self.attempts]
        job = replace(self, attempts=attempts, stamp=stamp, submitted=self.submitted_at, retried=now)
        return replace(job, ended=None, result=None, is_closing=False, kept=None, lost=None)

    def _with_attempt_ended(self, result: JobResult, now: float, is_free: bool | None = None) -> "JobRecord":
        if not (running := self.running):
            return self
        ended = replace(running, ended=max(now, running.started), result=result, is_free=is_free)
        return self.without_last_attempt().with_attempt(ended)


def without_values(spec: JobSpec) -> JobSpec:
    """Returns it with only the names of its variables, whose values may be secrets."""
    return replace(spec, command=replace(spec.command, env=dict.fromkeys(spec.command.env, "")))
