"""Two times that outlast a restart, and that a wrong wall clock cannot spoil.

A wall clock can be wrong by years: a board has no battery, or someone mistypes a date.

Records expire by the *trusted* time. It only runs at the speed of real time, and joins a wall clock that is ahead of it
once that has held steady for a long while. The time in which the tracker was not running is treated as such a jump.
Records may thus go late, but never early.

Leases age by the *steady* time. It is the monotonic clock, continued across restarts. After a reboot it goes on from
its last saved value, so a lease may last longer than it should, but never ends early.
"""

import logging
import sqlite3
import time
from typing import NamedTuple

from ...common.system.boot import boot_id, seconds_since
from .database import Database

log = logging.getLogger("fleetrpc")

_JUMP_SECONDS = 60.0
_LONGEST_DOUBT_SECONDS = 7 * 86400.0
_NEWEST_RECORD = """
    SELECT max(coalesce((SELECT max(ended) FROM leases), 0), coalesce((SELECT max(ended) FROM jobs), 0),
        coalesce((SELECT max(started) FROM leases WHERE ended IS NULL), 0))
"""


class TrustedTime:
    """The rule for the trusted time. It is given readings of the wall clock and of a monotonic clock."""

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


class LastRun(NamedTuple):
    """The last moment at which the tracker is known to have run, before this start."""

    wall: float
    steady: float = 0
    monotonic: float = 0
    boot: str = ""


class Clock:
    def __init__(self, database: Database, trusted: TrustedTime, last_run: LastRun) -> None:
        self.last_run = last_run
        downtime = seconds_since(last_run.boot, last_run.monotonic) or 0
        self.steady_offset = last_run.steady + downtime - time.monotonic()  # to be added to the monotonic clock
        self._database = database
        self._trusted = trusted
        self._boot = boot_id()

    @staticmethod
    async def load(database: Database, retention: float) -> "Clock":
        ((newest,),) = await database.look_up(_NEWEST_RECORD)
        saved = [row["trusted"] for row in await database.look_up("SELECT trusted FROM clock")]
        doubt = min(retention, _LONGEST_DOUBT_SECONDS)
        trusted = TrustedTime(min([newest or time.time(), *saved]), doubt, time.time(), time.monotonic())
        runs = await database.look_up("SELECT wall, steady, monotonic, boot FROM last_run")
        return Clock(database, trusted, LastRun(*runs[0]) if runs else LastRun(min(max([newest, *saved]), time.time())))

    def trusted_now(self) -> float:
        return self._trusted.read(time.time(), time.monotonic())

    async def save(self) -> None:
        """Store both times. Call it often: a tracker that is killed loses the time since then from its history.

        Like any change, it first stores what a full disk or a lock had held back.
        """
        trusted, monotonic = self.trusted_now(), time.monotonic()
        run = LastRun(time.time(), monotonic + self.steady_offset, monotonic, self._boot)

        def write(connection: sqlite3.Connection) -> None:
            connection.execute("INSERT OR REPLACE INTO clock VALUES (1, ?)", [trusted])
            connection.execute("INSERT OR REPLACE INTO last_run VALUES (1, ?, ?, ?, ?)", run)

        await self._database.change(write)
