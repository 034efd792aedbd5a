"""Messages between the tracker and a worker about a held lease, which is one that outlives its client."""

from dataclasses import dataclass, field

from .schema import Message


@dataclass
class LeaseOrder(Message):
    """The worker answers with its state, and then with `Done` or with a `Failure` whose `request` is this id."""

    id: str
    lease: str


@dataclass
class Hold(LeaseOrder):
    """Makes a running lease a held one. It ends `seconds` from now, or once nobody is attached for `absence`."""

    user: str
    seconds: float | None = None
    absence: float | None = None


@dataclass
class Prolong(LeaseOrder):
    seconds: float


@dataclass
class Invite(LeaseOrder):
    """Asks for a ticket with which this user can attach once. An owner may also extend and release the lease."""

    user: str
    is_owner: bool = False


@dataclass
class Done(Message):
    order: str
    ticket: str = field(default="", repr=False)


@dataclass
class Expel(Message):
    """Ends all attachments of one user."""

    lease: str
    user: str
    reason: str


@dataclass
class LeaseAge(Message):
    """For a worker that has rebooted, and so cannot tell how long it was away."""

    lease: str
    seconds: float


@dataclass
class Attached:
    user: str
    seconds: float  # since the tracker let the user in


@dataclass
class Held:
    """Part of a worker's state. `length` is the seconds from the lease's start to its end, if it has one."""

    length: float | None = None
    attached: list[Attached] = field(default_factory=list[Attached])
