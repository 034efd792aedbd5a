"""The API's answers about leases, workers and requests, and how each is made from the tracker's records."""

import time
from dataclasses import dataclass
from typing import Any

from ...common.wire.environments import Resolved
from ...common.wire.schema import from_plain
from ..fleet import Fleet
from ..leases.records import Drain, HeldRecord, LeaseRecord, WorkerRecord
from ..scheduling.queue import Queue, Waiter
from ..scheduling.scheduler import Selector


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
    drain_deadline: float | None
    shared_with: list[str]
    attached: list[str]


def lease_shape(fleet: Fleet, lease: LeaseRecord) -> LeaseShape:
    whole = lease if lease.ended else fleet.rules.whole_of(lease)  # a part ends when its lead does
    held, now = lease.held or HeldRecord(), time.monotonic()
    length = whole.held.length if whole.held else None
    return LeaseShape(
        id=lease.id,
        worker=lease.worker,
        key=lease.key,
        user=lease.user,
        started=lease.started,
        waited=lease.waited,
        ended=lease.ended,
        outcome=lease.outcome,
        detail=lease.detail,
        failure=lease.failure,
        environment=from_plain(Resolved, lease.environment) if lease.environment else None,
        unconfirmed_since=lease.unconfirmed_since,
        ending=lease.ending,
        age=lease.age(now),
        tags=lease.tags or {},
        parts=lease.workers_of_parts,
        part_of=lease.lead.lease if lease.lead else None,
        runs_on=lease.runs_on,
        held=bool(lease.held),
        until=length and whole.started + length,
        remaining=max(0, length - whole.age(now)) if length and not lease.ended else None,
        drain_deadline=None if lease.ended else fleet.rules.drain_deadline(lease),
        shared_with=held.shared_with,
        attached=[] if lease.ended or lease.unconfirmed_since else lease.attached_users,
    )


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


def worker_shape(fleet: Fleet, worker: WorkerRecord) -> WorkerShape:
    profile = worker.profile
    return WorkerShape(
        name=profile.name,
        key=profile.key,
        labels=profile.labels,
        protocols=profile.protocols,
        addresses=profile.addresses,
        versions=profile.versions,
        targets=profile.targets,
        features=profile.features,
        companion=profile.companion,
        state=worker.state,
        reason=worker.reason,
        fault=worker.fault,
        stopping=bool(worker.report.is_stopping),
        drain=worker.drain,
        lease=worker.lease and lease_shape(fleet, worker.lease),
        last_lease=worker.last_lease and lease_shape(fleet, worker.last_lease),
        last_seen=worker.last_seen,
        joined=worker.joined,
        telemetry=worker.telemetry,
    )


@dataclass
class WantedShape:
    key: str
    name: str | None
    labels: dict[str, str]


@dataclass
class RequestShape(WantedShape):
    """Its own key, name and labels are those of the first device that it wants."""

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


def request_shape(queue: Queue, waiter: Waiter, position: int) -> RequestShape:
    def wanted(selector: Selector) -> WantedShape:
        excluded = [(f"{name}!", value) for name, value in selector.excluded if name]
        return WantedShape(queue.key_of(selector), selector.name, dict(sorted([*selector.labels, *excluded])))

    request, place = waiter.request, queue.place(waiter, position)
    wants = list(map(wanted, request.selectors))
    return RequestShape(
        **vars(wants[0]),
        id=request.id,
        user=request.user,
        wants=wants,
        tags=waiter.tags or {},
        devices=len(wants),
        priority=-request.rank,
        waited=waiter.waited,
        position=position,
        reason=place.reason,
        detail=place.detail,
    )
