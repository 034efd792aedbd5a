"""One offer of the device, and the lease that it becomes: its holder, its time limits, and why it ended.

Every lease begins as a session, and `hold` makes it a held one. policy.py says how the kinds differ.

No I/O and no clock. Times are seconds on the caller's monotonic clock.
"""

import math
from dataclasses import dataclass, field

from ....common.errors import LimitError
from ....common.units import format_duration
from ....common.wire.control import LeaseEnd
from ....common.wire.lease import Ended
from ....common.wire.parts import Lead, Parts
from ....common.wire.states import Outcome
from ...storage.lease_file import LeaseEnvironment, SavedLease
from .policy import ACQUIRED, SESSION, Policy, Response, for_script

_LONGEST_WARNING_SECONDS = 300.0
_WARNING_SHARE = 0.25  # of a short lease


@dataclass
class Lease:
    id: str
    ticket: str = field(repr=False)
    offered_at: float
    claim_seconds: float  # for a holder to arrive
    most_seconds: float = math.inf  # --max-session-time
    token_seconds: float = math.inf  # the --max-time of its holder's token
    idle_seconds: float = math.inf  # --idle-timeout

    holder: str = ""
    policy: Policy = SESSION
    tags: dict[str, str] | None = None
    threads: int | None = None
    env: dict[str, str] | None = field(default=None, repr=False)
    environment: LeaseEnvironment | None = None
    parts: Parts | None = None
    lead: Lead | None = None  # if it is a part of another worker's lease
    taken_at: float | None = None  # when it was granted or claimed, whichever came first
    symptom: Ended | None = None  # what becomes the cause if the holder shows no other
    restart_cause: Ended | None = None  # why its session process was last replaced
    cause: Ended | None = None
    is_drained_out: bool = False  # that cause is a drain's deadline
    failure: str | None = None  # of its last command
    is_age_known: bool = True  # not after a reboot, until the tracker has told it

    _started_at: float = math.inf
    _active_at: float = math.inf
    _asked_seconds: float = math.inf
    _allowed_seconds: float = math.inf
    _limited_at: float = -math.inf  # when `token_seconds` last changed, which can put the end in the past
    _absent_since: float = math.inf
    _warned_of: float = math.inf  # the end that its attachments know to be near

    def take(self, holder: str, now: float) -> None:
        self.holder = holder
        if self.taken_at is None:
            self.taken_at = now

    def end(self, now: float) -> LeaseEnd:
        """Returns its end, for the tracker. One of a held lease's many commands says nothing about the whole."""
        assert self.cause
        failure = self.cause.detail if self.cause.returncode else None if self.is_held else self.failure
        return LeaseEnd(self.id, self.cause.outcome, self.cause.detail, self.held_for(now), failure)

    def held_for(self, now: float) -> float:
        """Returns its length so far. A held lease is over at its end, also if the worker was off by then."""
        until = min(now, max(self.ends_at, self._limited_at)) if self.is_held else now
        return 0 if self.taken_at is None else until - self.taken_at

    def start(self, timeout: float | None, now: float) -> None:
        self._started_at = self._active_at = now
        self._asked_seconds = self._allowed_seconds = timeout or math.inf

    def note_activity(self, now: float) -> None:
        self._active_at = now

    def limit(self, token_seconds: float, now: float) -> None:
        self.token_seconds = token_seconds
        self._limited_at = now

    def extend(self, seconds: float | None, now: float) -> float | None:
        """Add to the time limit, and return the seconds that remain. By default the first limit starts again."""
        self.note_activity(now)
        if self._allowed_seconds < math.inf:
            again = now - self._started_at + self._asked_seconds
            wanted = again if seconds is None else self._allowed_seconds + seconds
            if wanted > self._most_seconds:
                limit = f"{self._most_seconds:g} s (--max-session-time)"
                raise LimitError(f"cannot extend the session to {wanted:.1f} s: the limit is {limit}")
            if wanted > self.token_seconds:
                raise LimitError(f"cannot extend the session to {wanted:.1f} s: {self._token_limit}")
            self._allowed_seconds = max(self._allowed_seconds, wanted)
        return _finite(self.ends_at - now)

    # Held leases.

    def hold(self, holder: str, seconds: float | None, absence: float | None, now: float) -> None:
        self.holder = holder
        self.policy = for_script(absence) if absence else ACQUIRED
        if seconds:
            self._asked_seconds = seconds
            self._allowed_seconds = min(now - self._started_at + seconds, self._most_seconds)

    @property
    def is_held(self) -> bool:
        """Whether it outlives its clients. Such a lease is kept on disk, and others can attach to it."""
        return self.policy.on_detach is Response.GO_ON

    @property
    def length(self) -> float | None:
        return _finite(self.ends_at - (self.taken_at or 0))

    def note_attachments(self, count: int, now: float) -> None:
        self._absent_since = math.inf if count else min(self._absent_since, now)

    @property
    def is_near_its_end(self) -> bool:
        return self._warned_of == self.ends_at < math.inf

    def note_warning(self) -> None:
        self._warned_of = self.ends_at

    def saved(self, now: float) -> SavedLease:
        return SavedLease(
            self.id,
            self.holder,
            age=now - (self.taken_at or 0),
            session_age=now - self._started_at,
            length=_finite(self._allowed_seconds),
            asked_length=_finite(self._asked_seconds),
            absence=_finite(self.policy.absence_seconds),
            threads=self.threads,
            env=self.env,
            environment=self.environment,
            parts=self.parts,
            lead=self.lead,
            tags=self.tags,
            is_age_known=self.is_age_known,
            token_seconds=_finite(self.token_seconds),
        )

    def restore(self, saved: SavedLease, now: float) -> None:
        self.id = saved.id
        self.threads = saved.threads
        self.env = saved.env
        self.environment = saved.environment
        self.parts, self.lead = saved.parts, saved.lead
        self.tags = saved.tags
        self.token_seconds = saved.token_seconds or math.inf
        self.is_age_known = saved.is_age_known
        self.taken_at = now - saved.age
        self.start(saved.length, now - saved.session_age)
        self.hold(saved.holder, None, saved.absence, now)
        self.note_activity(now)
        self.note_attachments(0, now)
        self._asked_seconds = saved.asked_length or math.inf

    def learn_age(self, seconds: float, now: float) -> None:
        """Take the tracker's word for the lease's age, but only if a reboot has cost the worker its own count."""
        if not self.is_age_known and self.taken_at is not None:
            missed = max(0, seconds - (now - self.taken_at))
            self.taken_at -= missed
            self._started_at -= missed
            self.is_age_known = True

    # Deadlines.

    @property
    def claim_deadline(self) -> float:
        return math.inf if self.taken_at is None else self.taken_at + self.claim_seconds

    @property
    def session_deadline(self) -> float:
        return min(self.ends_at, self._idle_at, self._absent_since + self.policy.absence_seconds)

    @property
    def warning_deadline(self) -> float:
        if not self.is_held or self._warned_of == self.ends_at or math.isinf(self.ends_at):
            return math.inf
        return self.ends_at - min(_LONGEST_WARNING_SECONDS, _WARNING_SHARE * (self.ends_at - self._started_at))

    def why_unclaimed(self) -> Ended:
        return Ended(Outcome.UNCLAIMED, f"the client did not connect within {self.claim_seconds:g} s")

    def why_ungranted(self) -> Ended:
        return Ended(Outcome.UNCLAIMED, f"the tracker did not confirm its grant within {self.claim_seconds:g} s")

    def why_overdue(self) -> Ended:
        if self.session_deadline == self._idle_at:
            limit = f"{self.idle_seconds:g} s (--idle-timeout)"
            return Ended(Outcome.IDLE, f"the session made no call for {limit}; extend() also counts as one")
        if self.session_deadline < self.ends_at:
            absence = self.policy.absence_seconds
            return Ended(Outcome.ABANDONED, f"the client went away, and stayed away for {absence:g} s")
        if self.token_seconds < min(self._allowed_seconds, self._most_seconds):
            return Ended(Outcome.TIMEOUT, f"the lease has run out of time: {self._token_limit}")
        if self.policy.has_set_end and not self.lead:
            length = format_duration(self.ends_at - self._started_at)
            return Ended(Outcome.TIMEOUT, f"the lease reached its end after {length}; `fleetrpc extend` puts that off")
        if self._allowed_seconds <= self._most_seconds:
            advice = "raise session_timeout (--timeout) or call extend()"
            return Ended(Outcome.TIMEOUT, f"the session passed its limit of {self._allowed_seconds:g} s; {advice}")
        limit = f"{self._most_seconds:g} s (--max-session-time)"
        return Ended(Outcome.TIMEOUT, f"the session passed the worker's limit of {limit}")

    @property
    def _most_seconds(self) -> float:
        return min(self.most_seconds, (self.parts and self.parts.most_seconds) or math.inf)

    @property
    def ends_at(self) -> float:
        return self._started_at + min(self._allowed_seconds, self._most_seconds, self.token_seconds)

    @property
    def _token_limit(self) -> str:
        return f"{self.holder}'s limit is {self.token_seconds:g} s (--max-time)"

    @property
    def _idle_at(self) -> float:
        is_used_elsewhere = self.parts and self.parts.runs_on_board
        return math.inf if self.policy.has_set_end or is_used_elsewhere else self._active_at + self.idle_seconds


def _finite(seconds: float) -> float | None:
    return None if math.isinf(seconds) else seconds
