"""A lease of several workers. Each has a lease of its own. One of those is the *lead*, and the others its *parts*.

The lead is the lease that users see: it has the holder, the time limits and the id. A part has no holder and no end of
its own, and is kept on its worker's disk. The tracker tells each of them when the other has ended.
"""

from dataclasses import dataclass, field

from .schema import Message, WireEnum
from .states import Outcome

# With the value `lead`, an attachment to a board's lease goes to its companion. A parameter would be refused by 0.2.0.
ATTACH_HEADER = "Fleetrpc-Attach-To"


class PartKind(WireEnum):
    SAME_HOST = "same-host"  # it lends the lead its GPUs and CPUs
    COMPANION = "companion"  # it has the console and the switches of the lead, which is a board
    BOARD = "board"  # the lead is its companion; it may come late, be wiped and come again


@dataclass
class HostShare:
    """What a worker has of its host."""

    machine: str  # the same for workers that see the same devices and the same processes
    process: str  # its supervisor, by which another worker there can tell whether it is alive
    cpus: list[int] = field(default_factory=list[int])
    gpus: list[str] = field(default_factory=list[str])
    most_seconds: float | None = None  # its --max-session-time


@dataclass
class Parts:
    """What a lead knows of its parts."""

    kind: PartKind
    workers: list[str]
    key: str  # of the worker that was asked for
    runs_on_board: bool = False  # so commands and calls go to the part
    cpus: list[int] = field(default_factory=list[int])  # of the parts, on the lead's host
    gpus: list[str] = field(default_factory=list[str])
    most_seconds: float | None = None  # the shortest --max-session-time of the parts with which it ends


@dataclass
class Lead:
    """What a part knows of its lead."""

    kind: PartKind
    lease: str
    worker: str
    process: str = ""  # as in `HostShare`


@dataclass
class PartsBegun(Message):
    """Tells a lead that it can begin too."""

    lease: str


@dataclass
class EndTogether(Message):
    """Ends a lead because of a part, or a part because of its lead."""

    lease: str
    outcome: Outcome
    detail: str
    is_drain: bool = False  # as in `Revoke`
    unless_running: str | None = None  # it is void while this process of the same host is alive
