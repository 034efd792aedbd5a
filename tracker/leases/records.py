"""What the tracker knows of one worker and of one lease."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ...common.wire import tvm
from ...common.wire.control import NATIVE, Offer, Profile, State
from ...common.wire.features import EPHEMERAL
from ...common.wire.holding import Attached
from ...common.wire.parts import Lead, Parts
from ...common.wire.schema import Message
from ...common.wire.selectors import HOST
from ...common.wire.states import REPAIRABLE, WORKER_STATES, Outcome, WorkerState
from ..scheduling.scheduler import OUT_OF_SERVICE, WorkerTraits
from .standing import Standing


class Now(NamedTuple):
    wall: float
    monotonic: float


class WorkerConnection(Protocol):
    def send(self, message: Message) -> None: ...
    def cut(self, why: str) -> None: ...


class Obstacle(NamedTuple):
    """Why the tracker keeps a worker's offer back, and the state in which it shows that worker meanwhile."""

    state: WorkerState
    reason: str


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


@dataclass(eq=False)
class LeaseRecord:
    """Its times are the wall clock's, for showing. Its age comes from `began`, which no change of that clock moves."""

    id: str
    worker: str
    key: str
    user: str
    started: float
    began: float  # on the monotonic clock
    standing: Standing = Standing.LIVE
    waited: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None
    detail: str = ""
    unconfirmed_since: float | None = None  # while its worker is out of touch
    ending: str | None = None  # why it will end as soon as its worker hears of that
    held: HeldRecord | None = None
    tags: dict[str, str] | None = None
    failure: str | None = None  # of its last command
    environment: dict[str, Any] | None = None  # the versions that it has, as in `Resolved`
    parts: Parts | None = None
    lead: Lead | None = None  # if it is a part
    freed: list[str] = field(default_factory=list[str])  # the workers of parts that have shown its own to be dead
    told: set[str] = field(default_factory=set[str])  # the users who have been warned of its `detail`
    guests: dict[str, float] = field(default_factory=dict[str, float])  # of a job, and when each was last let in
    has_client: bool = False  # this run of the tracker granted it, and so will hear when its client is done
    ticket: str = field(default="", repr=False)

    def age(self, monotonic: float) -> float:
        return self.ended - self.started if self.ended else monotonic - self.began

    @property
    def workers_of_parts(self) -> list[str]:
        return self.parts.workers if self.parts else []

    @property
    def devices(self) -> int:
        """How many it counts as among its user's. A lead counts for its parts, also for a board that is away."""
        return 0 if self.lead else 1 + len(self.workers_of_parts)

    @property
    def asked_key(self) -> str:
        """The key by which a token's --keys is judged."""
        return self.parts.key if self.parts else self.key

    @property
    def runs_on(self) -> str:
        return self.parts.workers[0] if self.parts and self.parts.runs_on_board else self.worker

    @property
    def ends_at(self) -> float:
        """The end of a held lease on the monotonic clock. It is infinite if the lease has no set end."""
        return self.began + self.held.length if self.held and self.held.length else math.inf

    @property
    def attached_users(self) -> list[str]:
        return [each.user for each in (self.held or _NOT_HELD).attached]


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
    obstacle: Obstacle | None = None
    spent: str = ""  # the last offer granted, which must never be granted again
    awaited_until: float = math.inf  # while it is out of touch: when it is taken to have gone, on the monotonic clock
    telemetry: dict[str, Any] = field(default_factory=dict[str, Any])

    def __post_init__(self) -> None:
        self.traits = traits_of(self.profile)

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def reports_leases(self) -> bool:
        """False for a server of TVM's, whose lease therefore cannot outlast its connection."""
        return self.profile.protocols != [tvm.PROTOCOL]

    @property
    def is_ephemeral(self) -> bool:
        return EPHEMERAL in self.profile.features

    @property
    def can_dial_back(self) -> bool:
        return NATIVE in self.profile.protocols

    def is_awaited(self, now: Now) -> bool:
        return now.monotonic < self.awaited_until < math.inf

    @property
    def state(self) -> WorkerState:
        state = self.own_state
        return self.obstacle.state if self.obstacle and state is WorkerState.FREE else state

    @property
    def reason(self) -> str:
        state = self.own_state
        if self.drain and state is WorkerState.DRAINED:
            return self.drain.reason
        return self.obstacle.reason if self.obstacle and state is WorkerState.FREE else self.report.reason

    @property
    def own_state(self) -> WorkerState:
        """Its state if it had nothing to do with any other worker."""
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
        """Says why it is offline or unfit, whether or not it is drained too."""
        if self.obstacle and self.state is WorkerState.QUARANTINED:
            return self.reason
        return "" if self.report.state == WorkerState.PREPARING else self.report.reason

    @property
    def on_offer(self) -> WorkerTraits | None:
        """The worker as the scheduler may give it away, or None if it has no offer."""
        state, report = self.own_state, self.report
        if self.obstacle:
            return None
        if state is WorkerState.FREE:
            return self.traits
        if state in REPAIRABLE and report.ticket and report.lease != self.spent:
            return self.traits._replace(labels=self.traits.labels | {OUT_OF_SERVICE})
        return None

    def offer(self, lease: str, ticket: str) -> Offer:
        return Offer(self.name, lease, ticket, self.profile.addresses, self.can_dial_back, self.certificate)


def traits_of(profile: Profile) -> WorkerTraits:
    host = profile.labels.get(HOST, "")
    machine = f"{host} {profile.share.machine}" if profile.share else ""
    return WorkerTraits(profile.name, profile.key, profile.matched_labels() - {(HOST, host)}, host, machine)
