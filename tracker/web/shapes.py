"""The shapes of the API's answers, for its OpenAPI description. A test holds real answers against them."""

from dataclasses import dataclass
from typing import Any

from ...common.wire.jobs import Inputs, JobResult
from ..records import Drain


@dataclass
class Error:
    error: str
    message: str


@dataclass
class Nothing:
    pass


@dataclass
class Lease:
    id: str
    worker: str
    key: str
    user: str
    started: float
    waited: float | None
    ended: float | None
    outcome: str | None
    detail: str
    age: float


@dataclass
class Worker:
    name: str
    key: str
    labels: dict[str, str]
    protocols: list[str]
    addresses: list[str]
    versions: dict[str, str]
    targets: dict[str, dict[str, Any]]
    features: list[str]
    state: str
    reason: str
    drain: Drain | None
    lease: Lease | None
    last_lease: Lease | None
    last_seen: float
    joined: float | None
    telemetry: dict[str, Any]


@dataclass
class Request:
    id: str
    user: str
    key: str
    name: str | None
    labels: dict[str, str]
    devices: int
    priority: int
    waited: float
    position: int
    reason: str
    detail: str


@dataclass
class Summary:
    keys: dict[str, dict[str, int]]
    workers: list[Worker]
    requests: list[Request]


@dataclass
class Series:
    busy: list[float]
    leases: list[int]
    mean_wait: list[float]
    max_wait: list[float]


@dataclass
class Usage:
    since: float
    step: float
    keys: dict[str, Series]


@dataclass
class Attempt:
    lease: str
    worker: str
    started: float
    ended: float | None
    result: JobResult | None


@dataclass
class Job:
    id: str
    state: str
    user: str
    key: str
    submitted: float
    spec: dict[str, Any]
    inputs: Inputs | None
    attempts: list[Attempt]
    waiting: str | None
    ended: float | None
    result: JobResult | None


@dataclass
class LogEntry:
    stream: str
    text: str


@dataclass
class LogPage:
    attempt: int
    entries: list[LogEntry]
    offset: int
    complete: bool
    last: bool


@dataclass
class LogSize:
    size: int


@dataclass
class Token:
    name: str
    role: str
    created: float


@dataclass
class CreatedToken(Token):
    token: str


@dataclass
class Whoami:
    name: str
    role: str
    version: str
    protocol: int
    time: float
