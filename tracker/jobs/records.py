"""What the tracker knows of one job. A record is never changed: its successor is committed, and then replaces it."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...common.wire.jobs import Inputs, JobResult, JobSpec
from ...common.wire.states import JobState, Outcome


@dataclass(frozen=True)
class Attempt:
    lease: str
    worker: str
    run: str
    started: float
    ended: float | None = None
    result: JobResult | None = None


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

    @property
    def submitted_at(self) -> float:
        return self.submitted or self.stamp / 1e6

    @property
    def waiting_since(self) -> float:
        return max([self.submitted_at, *(attempt.ended or 0 for attempt in self.attempts)])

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

    def with_attempt(self, attempt: Attempt) -> "JobRecord":
        return replace(self, attempts=[*self.attempts, attempt])

    def without_last_attempt(self) -> "JobRecord":
        return replace(self, attempts=self.attempts[:-1])

    def after_attempt(self, result: JobResult, now: float) -> "JobRecord":
        """Queued again if the attempt was lost and may be repeated, and otherwise ended."""
        is_retried = result.outcome == Outcome.LOST and len(self.attempts) <= self.spec.retries
        return self._with_attempt_ended(result, now) if is_retried else self.ended_with(result, now)

    def ended_with(self, result: JobResult, now: float) -> "JobRecord":
        job = self._with_attempt_ended(result, now)
        return replace(job, ended=max(now, job.waiting_since), result=result)  # the clock may have been set back

    def _with_attempt_ended(self, result: JobResult, now: float) -> "JobRecord":
        if not (running := self.running):
            return self
        return self.without_last_attempt().with_attempt(
            replace(running, ended=max(now, running.started), result=result)
        )

    def describe(self) -> dict[str, Any]:
        """The environment's values are left out, since people keep secrets there."""
        plain = asdict(self)
        plain["spec"]["command"]["env"] = dict.fromkeys(self.spec.command.env)
        for attempt in plain["attempts"]:
            del attempt["run"]
        del plain["stamp"], plain["is_closing"]
        return {"state": self.state, **plain, "submitted": self.submitted_at, "tags": self.spec.tags or {}}
