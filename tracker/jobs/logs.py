"""Reading an attempt's log, which has a line of JSON for each piece of output. Its last line may be half written."""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...common import limits
from ...common.errors import ConfigError, ProtocolError
from ...common.wire.schema import from_plain


@dataclass
class LogEntry:
    stream: str
    text: str


class LogPart(NamedTuple):
    entries: list[LogEntry]
    start: int
    end: int

    def as_printed(self) -> bytes:
        return "".join(entry.text for entry in self.entries).encode(errors="surrogateescape")


def read_log(path: Path, offset: int, before: int | None = None, last: int | None = None) -> LogPart:
    """The first MiB of the entries from `offset` up to `before`, or their `last` bytes, widened to whole entries."""
    if not (path.exists() and path.stat().st_size):
        return LogPart([], offset, offset)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        if offset and log[offset - 1 : offset] not in (b"\n", b""):
            raise ConfigError(f"offset {offset} is inside an entry; use 0, or the offset that the last answer gave")
        start, end = offset, log.rfind(b"\n", 0, len(log) if before is None else before) + 1
        if last is None:
            end = log.find(b"\n", start + limits.MIB, end) + 1 or end
        else:
            start = max(start, log.rfind(b"\n", 0, max(0, end - min(last, limits.MIB))) + 1)
        return LogPart(list(map(_entry_of, log[start:end].splitlines())), start, max(start, end))


def _entry_of(line: bytes) -> LogEntry:
    """Read one line. A damaged one is shown as it is, so that it does not hide the rest of the log."""
    try:
        return from_plain(LogEntry, json.loads(line))
    except (ValueError, RecursionError, ProtocolError):
        return LogEntry("stderr", line.decode(errors="replace") + "\n")
