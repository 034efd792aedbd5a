"""The shapes of the API's answers, for its OpenAPI description. A test holds real answers against them."""

from dataclasses import dataclass
from typing import Any

from ...common.wire.environments import Resolved
from ...common.wire.jobs import Inputs, JobResult
from ..jobs.records import Checkpoint, Kept
from ..leases.records import Drain
from ..scheduling.admission import Limits


@dataclass
class ErrorShape:
    error: str
    message: str


@dataclass
class NothingShape:
    pass


@dataclass
class LeaseShape:
    id: str
    worker: str
    key: str
    user: str
    started: float
    waited: float | None
    ended: float | None
    outcome: str | None
    detail: str
    failure: str | None
    environment: Resolved | None
    unconfirmed_since: float | None
    ending: str | None
    age: float
    tags: dict[str, str]
    parts: list[str]
    part_of: str | None
    runs_on: str
    held: bool
    until: float | None
    remaining: float | None
    shared_with: list[str]
    attached: list[str]


@dataclass
class OrderedLeaseShape(LeaseShape):
    warning: str | None


@dataclass
class OfferShape:
    worker: str
    lease: str
    ticket: str
    addresses: list[str]
    relay: bool
    certificate: str | None
    board: dict[str, Any] | None
    warning: str | None
    relay_key: str | None


@dataclass
class WorkerShape:
    name: str
    key: str
    labels: dict[str, str]
    protocols: list[str]
    addresses: list[str]
    versions: dict[str, str]
    targets: dict[str, dict[str, Any]]
    features: list[str]
    companion: str | None
    state: str
    reason: str
    fault: str
    stopping: bool
    drain: Drain | None
    lease: LeaseShape | None
    last_lease: LeaseShape | None
    last_seen: float
    joined: float | None
    telemetry: dict[str, Any]


@dataclass
class StateChangeShape:
    worker: str
    key: str
    at: float
    state: str
    reason: str
    drain: str | None


@dataclass
class WantedShape:
    key: str
    name: str | None
    labels: dict[str, str]


@dataclass
class RequestShape(WantedShape):
    id: str
    user: str
    wants: list[WantedShape]
    tags: dict[str, str]
    devices: int
    priority: int
    waited: float
    position: int
    reason: str
    detail: str


@dataclass
class SummaryShape:
    keys: dict[str, dict[str, int]]
    workers: list[WorkerShape]
    requests: list[RequestShape]


@dataclass
class SeriesShape:
    busy: list[float]
    leases: list[int]
    mean_wait: list[float]
    max_wait: list[float]
    in_service: list[float]


@dataclass
class GroupShape:
    name: str | None
    leases: int
    device_seconds: float
    waiting_seconds: float
    max_wait: float
    service_seconds: float
    share: float


@dataclass
class UsageShape:
    since: float
    step: float
    keys: dict[str, SeriesShape]
    groups: list[GroupShape]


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
    has_outputs: bool
    retries_used: int
    checkpoint: Checkpoint | None
    kept: Kept | None
    lost: list[str] | None
    ended: float | None
    result: JobResult | None


@dataclass
class CancelledShape:
    cancelled: int
    of_others: int


@dataclass
class MissingShape:
    missing: list[str]


@dataclass
class LogEntryShape:
    stream: str
    text: str


@dataclass
class LogPageShape:
    attempt: int
    entries: list[LogEntryShape]
    start: int
    offset: int
    complete: bool
    last: bool


@dataclass
class LogSizeShape:
    size: int


@dataclass
class TokenShape:
    name: str
    role: str
    created: float
    limits: Limits


@dataclass
class CreatedTokenShape(TokenShape):
    token: str


@dataclass
class WhoamiShape:
    name: str
    role: str
    limits: Limits
    version: str
    protocol: int
    time: float
