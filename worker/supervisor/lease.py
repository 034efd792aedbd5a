"""One offer of the device, and the lease that it becomes: its holder, its time limits, and why it ended.

No I/O and no clock. Times are seconds on the caller's monotonic clock.
"""

import math
from dataclasses import dataclass, field

from ...common.errors import LimitError
from ...common.wire.lease import Ended
from ...common.wire.states import Outcome


@dataclass
class Lease:
    id: str
    ticket: str = field(repr=False)
    offered_at: float
    claim_seconds: float  # for a holder to arrive
    most_seconds: float = math.inf  # --max-session-time
    idle_seconds: float = math.inf  # --idle-timeout

    holder: str = ""
    threads: int | None = None
    taken_at: float | None = None  # when it was granted or claimed, whichever came first
    symptom: Ended | None = None  # what becomes the cause if the holder shows no other
    restart_cause: Ended | None = None  # why its session process was last replaced
    cause: Ended | None = None

    _started_at: float = math.inf
    _active_at: float = math.inf
    _asked_seconds: float = math.inf
    _allowed_seconds: float = math.inf

    def take(self, holder: str, now: float) -> None:
        self.holder = holder
        if self.taken_at is None:
            self.taken_at = now

    def held_for(self, now: float) -> float:
        return 0 if self.taken_at is None else now - self.taken_at

    def start(self, timeout: float | None, now: float) -> None:
        self._started_at = self._active_at = now
        self._asked_seconds = self._allowed_seconds = timeout or math.inf

    def note_activity(self, now: float) -> None:
        self._active_at = now

    def extend(self, seconds: float | None, now: float) -> float | None:
        """Add to the time limit, and give the seconds that remain. By default the first limit starts again."""
        self.note_activity(now)
        if self._allowed_seconds < math.inf:
            again = now - self._started_at + self._asked_seconds
            wanted = again if seconds is None else self._allowed_seconds + seconds
            if wanted > self.most_seconds:
                limit = f"{self.most_seconds:g} s (--max-session-time)"
                raise LimitError(f"cannot extend the session to {wanted:.1f} s: the limit is {limit}")
            self._allowed_seconds = max(self._allowed_seconds, wanted)
        return None if math.isinf(self._ends_at) else self._ends_at - now

    @property
    def claim_deadline(self) -> float:
        return math.inf if self.taken_at is None else self.taken_at + self.claim_seconds

    @property
    def session_deadline(self) -> float:
        return min(self._ends_at, self._active_at + self.idle_seconds)

    def why_unclaimed(self) -> Ended:
        return Ended(Outcome.UNCLAIMED, f"the client did not connect within {self.claim_seconds:g} s")

    def why_overdue(self) -> Ended:
        if self.session_deadline < self._ends_at:
            limit = f"{self.idle_seconds:g} s (--idle-timeout)"
            return Ended(Outcome.IDLE, f"the session made no call for {limit}; extend() also counts as one")
        if self._allowed_seconds <= self.most_seconds:
            advice = "raise session_timeout (--timeout) or call extend()"
            return Ended(Outcome.TIMEOUT, f"the session passed its limit of {self._allowed_seconds:g} s; {advice}")
        limit = f"{self.most_seconds:g} s (--max-session-time)"
        return Ended(Outcome.TIMEOUT, f"the session passed the worker's limit of {limit}")

    @property
    def _ends_at(self) -> float:
        return self._started_at + min(self._allowed_seconds, self.most_seconds)
