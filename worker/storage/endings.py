"""How the latest leases ended. They are told to the tracker on each connection, since it may have been away."""

import contextlib
import json
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...common.errors import ProtocolError
from ...common.files.local import whole_file
from ...common.wire.control import LeaseEnd, PastLease
from ...common.wire.schema import from_plain, to_plain

_MOST_KEPT = 500
_MOST_DETAIL, _MOST_FAILURE = 300, 60  # characters, so that all of them fit in one message
_STORED_SECONDS = 60.0  # a tracker that is still heard this long after an ending has stored it


@dataclass
class _SavedEndings:
    saved_at: float  # by the wall clock, the only one that outlasts a reboot
    leases: list[PastLease]


def _shortened(end: LeaseEnd) -> LeaseEnd:
    return replace(end, detail=end.detail[:_MOST_DETAIL], failure=end.failure and end.failure[:_MOST_FAILURE])


class RecentEndings:
    def __init__(self, folder: Path) -> None:
        self.last: LeaseEnd | None = None
        self._file = folder / "endings.json"
        self._kept = deque[tuple[float, str, LeaseEnd]](maxlen=_MOST_KEPT)  # when, whose and how
        self._heard_since: float | None = None
        self._is_cut_off = False
        with contextlib.suppress(OSError, ValueError, ProtocolError):
            saved = from_plain(_SavedEndings, json.loads(self._file.read_bytes()))
            saved_at = time.monotonic() - max(0, time.time() - saved.saved_at)
            self._kept.extend((saved_at - each.seconds_ago, each.holder, each.end) for each in saved.leases)

    def add(self, end: LeaseEnd, holder: str) -> None:
        self.last = end
        self._kept.append((time.monotonic(), holder, end))
        if self._is_cut_off:
            self._save()

    def save_ahead(self, end: LeaseEnd, holder: str) -> None:
        """Put an ending on disk before it is complete, in case the worker is killed first. `add` must follow."""
        self._save([PastLease(_shortened(end), holder, 0)])

    def has(self, lease_id: str) -> bool:
        return any(end.lease == lease_id for _, _, end in self._kept)

    def past_leases(self) -> list[PastLease]:
        now = time.monotonic()
        return [PastLease(_shortened(end), holder, now - at) for at, holder, end in self._kept]

    def tracker_heard(self) -> None:
        now = time.monotonic()
        if self._heard_since is None:
            self._heard_since = now
            self._is_cut_off = False
        stored_until = now - _STORED_SECONDS
        while self._kept and max(self._kept[0][0], self._heard_since) < stored_until:
            self._kept.popleft()

    def tracker_lost(self) -> None:
        self._heard_since = None
        self._is_cut_off = True
        self._save()

    def _save(self, more: Sequence[PastLease] = ()) -> None:
        """Write the endings down, for a worker that is restarted before the tracker has heard of them."""
        with contextlib.suppress(OSError):
            if not (leases := [*self.past_leases(), *more]):
                self._file.unlink()
                return
            with whole_file(self._file) as file:
                file.write(json.dumps(to_plain(_SavedEndings(time.time(), leases))).encode())
