"""Messages between the tracker and its workers and clients. docs/reference/protocol.md gives their order."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from .. import limits
from ..errors import ConfigError, FleetError, ProtocolError
from .exceptions import error_named, name_of
from .features import label_for
from .holding import Held
from .parts import HostShare, Lead, Parts
from .schema import Message
from .states import Outcome, WorkerState

M = TypeVar("M", bound=Message)

VERSION = 1
NATIVE = "fleetrpc"
WORKER_ROUTE = "/ws/worker"
CLIENT_ROUTE = "/ws/client"
RELAY_ROUTE = "/ws/relay"
DIAL_BACK_ROUTE = "/ws/dial-back"
REFUSAL_HEADER = "Fleetrpc-Refusal"


def check_version(theirs: int) -> None:
    if theirs != VERSION:
        raise ProtocolError(f"protocol version {theirs} cannot talk to version {VERSION}; upgrade the older side")


def check_name(what: str, text: str) -> None:
    if not (0 < len(text) <= limits.NAME_LENGTH and text.isprintable()):
        raise ConfigError(f"{what} must be 1 to {limits.NAME_LENGTH} printable characters, not {text[:80]!r}")


def check_priority(priority: int) -> None:
    if abs(priority) > limits.PRIORITY:
        raise ConfigError(f"a priority must be from -{limits.PRIORITY} to {limits.PRIORITY}")


def check_same_host(count: object) -> None:
    if not (count is None or (type(count) is int and 0 < count <= limits.DEVICES_PER_REQUEST)):
        raise ConfigError(f"same_host must be a whole number from 1 to {limits.DEVICES_PER_REQUEST}, not {count!r}")


def check_labels(labels: dict[str, str], kind: str = "label") -> None:
    if len(labels) > limits.LABELS:
        raise ConfigError(f"{len(labels)} {kind}s are more than the limit of {limits.LABELS}")
    for name, value in labels.items():
        check_name(f"a {kind}'s name", name)
        check_name(f"the value of {name}", value)


def check_tags(tags: dict[str, str]) -> None:
    check_labels(tags, "tag")
    if odd := [name for name in tags if "=" in name]:
        raise ConfigError(f"a tag's name cannot hold '=', as {odd[0]!r} does")


@dataclass
class Beat(Message):
    """A sign of life."""


@dataclass
class Failure(Message):
    """Refuses one request or, without `request`, the whole connection."""

    error: str
    message: str
    request: str | None = None

    @staticmethod
    def of(error: FleetError, request: str | None = None) -> "Failure":
        return Failure(name_of(error), error.message, request)

    def exception(self, worker: str | None = None) -> FleetError:
        return error_named(self.error)(self.message, worker=worker)


def expect(message: Message, kind: type[M]) -> M:
    if isinstance(message, Failure):
        raise message.exception()
    if not isinstance(message, kind):
        raise ProtocolError(f"expected {kind.__name__.lower()}, got {type(message).__name__.lower()}")
    return message


@dataclass
class Profile:
    """What stays the same for one run of a worker's process."""

    name: str
    key: str
    run: str = ""
    labels: dict[str, str] = field(default_factory=dict[str, str])
    protocols: list[str] = field(default_factory=lambda: [NATIVE])
    addresses: list[str] = field(default_factory=list[str])
    versions: dict[str, str] = field(default_factory=dict[str, str])
    targets: dict[str, dict[str, Any]] = field(default_factory=dict[str, dict[str, Any]])
    features: list[str] = field(default_factory=list[str])
    companion: str | None = None  # the worker that has its console and its switches
    share: HostShare | None = None

    def matched_labels(self) -> frozenset[tuple[str, str]]:
        """Returns all that a request can ask of this worker, apart from the key and the name."""
        spoken = (("protocol", each) for each in self.protocols)
        devices = (("device", each) for each in self.targets)
        return frozenset([*self.labels.items(), *spoken, *devices, *map(label_for, self.features)])

    def check(self) -> None:
        check_labels({"name": self.name, "key": self.key})
        check_labels(self.labels)
        if self.companion is not None:
            check_name("a companion's name", self.companion)
        if self.companion == self.name:
            raise ConfigError("--companion names another worker, and not this one")
        if reserved := self.labels.keys() & {"name", "key", "protocol", "device"}:
            raise ConfigError(f"the label {min(reserved)!r} is set by fleetrpc itself; choose another name")


@dataclass
class LeaseEnd:
    """How a lease ended."""

    lease: str
    outcome: Outcome
    detail: str = ""
    held_for: float | None = None
    failure: str | None = None  # how its last command failed, whatever the lease's own outcome


@dataclass
class PastLease:
    """A lease that ended so lately that the tracker may not have heard of it, or not have stored it."""

    end: LeaseEnd
    holder: str
    seconds_ago: float


@dataclass
class State(Message):
    """All that changes about a worker. Sent on each change, and as its heartbeat."""

    state: WorkerState
    reason: str = ""
    lease: str = ""  # on offer when free or quarantined, held when busy
    ticket: str = field(default="", repr=False)
    holder: str = ""
    held_for: float = 0
    last: LeaseEnd | None = None
    telemetry: dict[str, Any] | None = None
    attempts: list[str] | None = None  # the leases of jobs that it runs, or whose results it has yet to deliver
    held: Held | None = None
    is_stopping: bool | None = None  # it will leave once its lease has ended
    parts: Parts | None = None  # these two as in its grant
    lead: Lead | None = None
    awaits_parts: bool | None = None


@dataclass
class Hello(Message):
    version: int
    features: list[str] = field(default_factory=list[str])
    user: str = ""
    profile: Profile | None = None
    state: State | None = None
    past_leases: list[PastLease] | None = None


@dataclass
class Identity:
    """A certificate and its key, which a tracker with TLS gives each worker."""

    pem: str = field(repr=False)
    fingerprint: str


@dataclass
class Welcome(Message):
    version: int
    heartbeat: float
    features: list[str] = field(default_factory=list[str])
    identity: Identity | None = None
    user: str | None = None  # the name under which a client waits in the queue


@dataclass
class Notice(Message):
    """A warning for a worker's log."""

    text: str


@dataclass
class DialBack(Message):
    """Asks a worker for a connection through the relay."""

    id: str = field(repr=False)
    may_be_plain: bool | None = None  # in place of a WebSocket


@dataclass
class Granted(Message):
    """Tells a worker who was given its offer."""

    lease: str
    user: str
    tags: dict[str, str] | None = None
    parts: Parts | None = None
    lead: Lead | None = None  # so it is a part, to which no client will come


@dataclass
class TimeLimit(Message):
    """The longest that a lease may last, by its user's token. It follows the grant, and each change."""

    lease: str
    seconds: float | None = None


@dataclass
class Decline(Message):
    """This grant will not be claimed, or its client has lost the worker. It ends no lease that has begun."""

    lease: str


@dataclass
class Revoke(Message):
    lease: str
    reason: str
    is_release: bool = False  # its holder is giving it back
    is_lost: bool = False  # the tracker has ended it already, with a worker that it forgot
    is_drain: bool = False  # a drain's deadline has passed

    @property
    def outcome(self) -> Outcome:
        if self.is_release:
            return Outcome.RELEASED
        return Outcome.LOST if self.is_lost else Outcome.REVOKED


@dataclass
class Drained(Message):
    """Whether an operator has taken the worker out of service."""

    drained: bool


@dataclass
class OfferForRepair(Message):
    """Asks a quarantined worker for an offer, which it reports without leaving that state."""


@dataclass
class Probe(Message):
    """Asks for a sign of life now: a worker's state, or a client's beat."""


@dataclass
class Request(Message):
    """Asks for one device for each selector. A selector is the labels that the device must have."""

    id: str
    selectors: list[dict[str, str]]
    priority: int = 1
    stamp: int | None = None
    timeout: float | None = None
    avoid: list[str] = field(default_factory=list[str])
    watch: bool = False
    tags: dict[str, str] | None = None
    duration: float | None = None  # for which the lease is to be held
    same_host: int | None = None  # its one selector stands for so many workers of one host, as one lease
    can_run_on_part: bool | None = None  # its client understands an offer's `board`


@dataclass
class Cancel(Message):
    request: str


@dataclass
class AskWanted(Message):
    """For a holder that would give a device back for someone else. Its own requests' ids begin with `holder`."""

    holder: str
    leases: list[str]
    priority: int = 1


@dataclass
class WantedLeases(Message):
    """Those whose devices would go to another request if they were given back."""

    holder: str
    leases: list[str]


@dataclass
class Queued(Message):
    request: str
    stamp: int


@dataclass
class Waiting(Message):
    """Where a request stands and why. `position` counts from 1, and is 0 once the wait has timed out."""

    request: str
    position: int
    reason: str
    detail: str
    keys: list[str]

    def __str__(self) -> str:
        return f"number {self.position} in the queue: {self.detail}"


@dataclass
class Offer(Message):
    worker: str
    lease: str
    ticket: str = field(repr=False)
    addresses: list[str]
    relay: bool = False
    certificate: str | None = None  # its SHA-256; the session must then use TLS
    board: Profile | None = None  # this is its companion; commands and calls are for the board, by an attachment
    warning: str | None = None
    relay_key: str | None = field(default=None, repr=False)  # with which the relay takes plain connections


@dataclass
class Grant(Message):
    request: str
    stamp: int
    offers: list[Offer]
