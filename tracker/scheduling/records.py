"""What the tracker knows of one worker and of one lease."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...common.wire import tvm
from ...common.wire.control import NATIVE, Offer, Profile, State
from ...common.wire.features import EPHEMERAL
from ...common.wire.holding import Attached
from ...common.wire.schema import Message, to_plain
from ...common.wire.states import REPAIRABLE, WORKER_STATES, Outcome, WorkerState
from .scheduler import OUT_OF_SERVICE, WorkerTraits


class WorkerConnection(Protocol):
    def send(self, message: Message) -> None: ...
    def cut(self, why: str) -> None: ...


@dataclass
class Drain:
    reason: str
    by: str
    deadline: float | None = None  # wall-clock time, since it must outlast a restart
    since: float | None = None


@dataclass
class HeldRecord:
    """What a held lease has beyond others. Its worker reports all of it but `shared_with`."""

    length: float | None = None
    shared_with: list[str] = field(default_factory=list[str])
    attached: list[Attached] = field(default_factory=list[Attached])


_NOT_HELD = HeldRecord()
_PRIVATE = ("ticket", "is_counted", "is_given_up", "_monotonic_start")


@dataclass(eq=False)
class LeaseRecord:
    id: str
    worker: str
    key: str
    user: str
    started: float
    waited: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None
    detail: str = ""
    unconfirmed_since: float | None = None  # while its worker is out of touch
    held: HeldRecord | None = None
    tags: dict[str, str] | None = None
    failure: str | None = None  # of its last command
    ticket: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        self.is_counted = False  # among its user's devices
        self.is_given_up = False  # its holder has stopped using it
        self._monotonic_start = time.monotonic() - max(0, time.time() - self.started)

    @property
    def age(self) -> float:
        """In seconds, which setting the wall clock does not change."""
        return self.ended - self.started if self.ended else time.monotonic() - self._monotonic_start

    @property
    def remaining(self) -> float | None:
        """Of a current held lease that has an end."""
        return max(0, self.held.length - self.age) if self.held and self.held.length and not self.ended else None

    def end(self, outcome: Outcome, detail: str, held_for: float | None = None) -> None:
        """Where the worker does not say how long it was held, it lasted as long as it was known to be alive."""
        known_until = self.unconfirmed_since or self.started + self.age
        self.ended = known_until if held_for is None else self.started + max(0, held_for)
        self.outcome = outcome
        self.detail = detail
        self.unconfirmed_since = None

    def describe(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if name not in _PRIVATE}
        held, age = self.held or _NOT_HELD, self.age
        is_attended = not (self.ended or self.unconfirmed_since)
        return public | {
            "age": age,
            "tags": self.tags or {},
            "held": bool(self.held),
            "until": held.length and self.started + held.length,
            "remaining": self.remaining,
            "shared_with": held.shared_with,
            "attached": [each.user for each in held.attached] if is_attended else [],
        }


@dataclass(eq=False)
class WorkerRecord:
    profile: Profile
    last_seen: float
    report: State = field(default_factory=lambda: State(WorkerState.OFFLINE))
    drain: Drain | None = None
    connection: WorkerConnection | None = None
    lease: LeaseRecord | None = None
    transient: bool = False  # it has no lasting name, so it is listed only while it is connected
    joined: float | None = None
    token: str = ""  # the name of the one with which it joined
    certificate: str | None = None  # the fingerprint of the one that it was given
    is_reachable: bool | None = None  # whether the tracker could connect to it, once that was tried
    last_lease: LeaseRecord | None = None
    spent: str = ""  # the last offer granted, which must never be granted again
    telemetry: dict[str, Any] = field(default_factory=dict[str, Any])

    def __post_init__(self) -> None:
        self.traits = traits_of(self.profile)

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def reports_leases(self) -> bool:
        """A server of TVM's does not, so its lease cannot outlast its connection."""
        return self.profile.protocols != [tvm.PROTOCOL]

    @property
    def is_ephemeral(self) -> bool:
        return EPHEMERAL in self.profile.features

    @property
    def can_dial_back(self) -> bool:
        return NATIVE in self.profile.protocols

    @property
    def state(self) -> WorkerState:
        reported = self.report.state
        if not self.connection:
            return WorkerState.OFFLINE
        if self.lease:
            return WorkerState.BUSY
        if self.drain:
            return WorkerState.DRAINED
        if reported == WorkerState.FREE and self.report.lease == self.spent:
            return WorkerState.PREPARING
        return reported if reported in WORKER_STATES else WorkerState.BUSY

    @property
    def fault(self) -> str:
        """Why it is offline or unfit, whether or not it is drained too."""
        return "" if self.report.state == WorkerState.PREPARING else self.report.reason

    @property
    def on_offer(self) -> WorkerTraits | None:
        """What the scheduler may give away."""
        state, report = self.state, self.report
        if state is WorkerState.FREE:
            return self.traits
        if state in REPAIRABLE and report.ticket and report.lease != self.spent:
            return self.traits._replace(labels=self.traits.labels | {OUT_OF_SERVICE})
        return None

    def offer(self, lease: str, ticket: str) -> Offer:
        return Offer(self.name, lease, ticket, self.profile.addresses, self.can_dial_back, self.certificate)

    def describe(self) -> dict[str, Any]:
        state = self.state
        return {
            **{name: value for name, value in vars(self.profile).items() if name != "run"},
            "state": state,
            "reason": self.drain.reason if self.drain and state == WorkerState.DRAINED else self.report.reason,
            "fault": self.fault,
            "stopping": bool(self.report.is_stopping),
            "drain": to_plain(self.drain),
            "lease": self.lease and self.lease.describe(),
            "last_lease": self.last_lease and self.last_lease.describe(),
            "last_seen": self.last_seen,
            "joined": self.joined,
            "telemetry": self.telemetry,
        }


def traits_of(profile: Profile) -> WorkerTraits:
    return WorkerTraits(profile.name, profile.key, profile.matched_labels())
