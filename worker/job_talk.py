"""What a job's session and its supervisor tell each other: one line of JSON for each, on the job's socket.

The socket first carries the open files in `FILES`, since a session's user may not enter the supervisor's folders. The
session sends one byte once it has unpacked. It then answers each `Wish` with a `Snapshot`, and the last with `Packed`.
"""

import json
from dataclasses import dataclass, field

from ..common.files.entries import Entry
from ..common.wire.jobs import Files, JobResult, RunJob
from ..common.wire.schema import to_plain

FILES = "plan", "inputs", "console", "outputs", "kept", "changes"


@dataclass
class Archive:
    """One of the tar archives that lie one after another in `inputs`."""

    size: int
    made_by: str | None = None  # the earlier job whose outputs it has
    is_checkpoint: bool = False


@dataclass
class JobPlan:
    order: RunJob
    archives: list[Archive]
    kept_bytes: int = 0  # of other jobs' outputs on this worker


@dataclass
class Wish:
    """What the supervisor asks of a job's session process.

    Without a `result`, it asks for a snapshot of the checkpoint. With one, the command has ended.
    """

    known: list[str] = field(default_factory=list[str])  # the digests that the tracker has
    has_failed: bool = False  # so the command may have died in a write
    result: JobResult | None = None
    wants_outputs: bool = True


@dataclass
class Snapshot:
    """The checkpoint as it was at one moment. The contents that are not known are in `changes`, from their `starts`."""

    entries: list[Entry] = field(default_factory=list[Entry])
    starts: dict[str, int] = field(default_factory=dict[str, int])
    trouble: str | None = None  # why there is none
    is_passing: bool = False  # the trouble is that it is being written
    number: int = 0  # which counts an attempt's snapshots


@dataclass
class Packed:
    has_outputs: bool
    missing: list[int] = field(default_factory=list[int])  # the places of the patterns that match nothing
    kept: Files | None = None
    lost: list[str] | None = None


def line_of(value: object) -> bytes:
    return f"{json.dumps(to_plain(value))}\n".encode()
