"""What the tracker knows of one job. A record is never changed: its successor is committed, and then replaces it."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...common.wire.jobs import Inputs, JobResult, JobSpec


@dataclass(frozen=True)
class Attempt:
    lease: str
    worker: str
    run: str
    started: float
    ended: float | None = None
    result: JobResult | None = None


@dataclass(frozen=True)
class Job:
    id: str
    user: str
    key: str
    stamp: int
    spec: JobSpec
    inputs: Inputs | None = None
    attempts: list[Attempt] = field(default_factory=list[Attempt])
    ended: float | None = None
    result: JobResult | None = None

    @property
    def running(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts[-1:] if not attempt.result), None)

    @property
    def state(self) -> str:
        if not self.result:
            return "running" if self.running else "queued"
        if self.result.outcome == "cancelled":
            return "cancelled"
        return "succeeded" if self.result.returncode == 0 else "failed"

    def with_attempt_ended(self, result: JobResult, now: float) -> "Job":
        attempts = [each if each.result else replace(each, ended=now, result=result) for each in self.attempts]
        return replace(self, attempts=attempts)

    def describe(self) -> dict[str, Any]:
        """The environment's values are left out, since people keep secrets there."""
        plain = asdict(self)
        plain["spec"]["command"]["env"] = dict.fromkeys(self.spec.command.env)
        for attempt in plain["attempts"]:
            del attempt["run"]
        return {"state": self.state, "submitted": plain.pop("stamp") / 1e6, **plain}
