"""The time by which records expire.

A wall clock can be wrong by years: a board has no battery, or someone mistypes a date. So the trusted time only runs
at the speed of real time, and joins a wall clock that is ahead of it once that has held steady for a long while.
The time in which the tracker was not running is treated as such a jump. Records may thus go late, but never early.
"""

import logging
import time

from .database import BatchedWrite, Database

log = logging.getLogger("fleetrpc")

_JUMP_SECONDS = 60.0
_LONGEST_DOUBT_SECONDS = 7 * 86400.0
_SAVE = BatchedWrite[float]("INSERT OR REPLACE INTO clock {rows}", 2, lambda trusted: [1, trusted])
_NEWEST_RECORD = """
    SELECT max(coalesce((SELECT max(ended) FROM leases), 0), coalesce((SELECT max(ended) FROM jobs), 0),
        coalesce((SELECT max(started) FROM leases WHERE ended IS NULL), 0))
"""


class TrustedTime:
    """The rule alone. It is given readings of the wall clock and of a monotonic clock."""

    def __init__(self, last_trusted: float, doubt_seconds: float, wall: float, monotonic: float) -> None:
        self._doubt_seconds = doubt_seconds
        self._trusted_offset = min(last_trusted, wall) - monotonic
        self._wall_offset = wall - monotonic
        self._steady_since = monotonic

    def read(self, wall: float, monotonic: float) -> float:
        offset = wall - monotonic
        if abs(offset - self._wall_offset) > _JUMP_SECONDS:
            log.warning("the clock jumped by %+.0f s; no record expires early for it", offset - self._wall_offset)
            self._steady_since = monotonic
        self._wall_offset = offset
        if offset < self._trusted_offset or monotonic - self._steady_since >= self._doubt_seconds:
            self._trusted_offset = offset
        return monotonic + self._trusted_offset


class Clock:
    def __init__(self, database: Database, trusted: TrustedTime) -> None:
        self._database = database
        self._trusted = trusted

    @staticmethod
    async def load(database: Database, retention: float) -> "Clock":
        ((newest,),) = await database.look_up(_NEWEST_RECORD)
        saved = [row["trusted"] for row in await database.look_up("SELECT trusted FROM clock")]
        doubt = min(retention, _LONGEST_DOUBT_SECONDS)
        last_trusted = min([newest or time.time(), *saved])
        return Clock(database, TrustedTime(last_trusted, doubt, time.time(), time.monotonic()))

    def trusted_now(self) -> float:
        return self._trusted.read(time.time(), time.monotonic())

    async def watch(self) -> None:
        """Call it often, so that a jump is noticed even if it is soon undone."""
        self.trusted_now()

    def save(self) -> None:
        self._database.write_soon(_SAVE, self.trusted_now())
