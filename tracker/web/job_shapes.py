"""The API's answers about jobs."""

from dataclasses import asdict, dataclass
from typing import Any

from ...common.wire.jobs import Inputs, JobResult
from ..jobs.dispatcher import JobDispatcher
from ..jobs.logs import LogEntry
from ..jobs.records import Checkpoint, JobRecord, Kept


@dataclass
class AttemptShape:
    lease: str
    worker: str
    started: float
    ended: float | None
    result: JobResult | None


@dataclass
class JobShape:
    id: str
    state: str
    user: str
    key: str
    submitted: float
    tags: dict[str, str]
    spec: dict[str, Any]
    inputs: Inputs | None
    attempts: list[AttemptShape]
    waiting: str | None
    followers: list[str]  # the unfinished jobs that follow it
    has_outputs: bool
    retries_used: int
    checkpoint: Checkpoint | None
    kept: Kept | None
    lost: list[str] | None
    ended: float | None
    result: JobResult | None


def job_shape(dispatcher: JobDispatcher, job: JobRecord) -> JobShape:
    job = dispatcher.without_gone_outputs(job)
    spec = asdict(job.spec)
    spec["command"]["env"] = dict.fromkeys(job.spec.command.env)  # people keep secrets in the values
    return JobShape(
        id=job.id,
        state=job.state,
        user=job.user,
        key=job.key,
        submitted=job.submitted_at,
        tags=job.spec.tags or {},
        spec=spec,
        inputs=job.inputs,
        attempts=[
            AttemptShape(each.lease, each.worker, each.started, each.ended, each.result) for each in job.attempts
        ],
        waiting=dispatcher.why_it_waits(job),
        followers=dispatcher.followers_of(job.id),
        has_outputs=dispatcher.has_outputs(job),
        retries_used=job.retries_used,
        checkpoint=job.checkpoint,
        kept=job.kept,
        lost=job.lost,
        ended=job.ended,
        result=job.result,
    )


@dataclass
class CancelledShape:
    cancelled: int
    of_others: int


@dataclass
class LogPageShape:
    attempt: int
    entries: list[LogEntry]
    start: int
    offset: int
    complete: bool
    last: bool
