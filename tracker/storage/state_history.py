"""Each worker's changes of state. Free, busy and preparing count as one, since the leases already record those."""

import math
import sqlite3
import time
from typing import NamedTuple

from ...common import limits
from ...common.wire.states import IN_SERVICE, WorkerState
from ..leases.records import WorkerRecord
from .database import BatchedWrite, Database

SERVING = "in service"
TRACKER_STOPPED, _TRACKER_DIED = "the tracker stopped", "the tracker was not running"


class StateChange(NamedTuple):
    worker: str
    key: str
    at: float
    state: str
    reason: str  # what is wrong with it
    drain: str | None  # who has drained it, and why


_SAVE = BatchedWrite[StateChange]("INSERT INTO worker_states {rows}", len(StateChange._fields), tuple)
_LATEST = "SELECT max(rowid) FROM worker_states WHERE at < :before GROUP BY worker"
# A worker's latest change says how it still is, so that goes only once the worker itself has.
_EXPIRE = f"""
    DELETE FROM worker_states WHERE at < :before AND (
        rowid NOT IN ({_LATEST}) OR (state = '{WorkerState.OFFLINE}' AND worker NOT IN (SELECT name FROM workers))
    )
"""
_PERIODS = f"""
    SELECT key, max(at, :since), min(coalesce(next, :now), :until) FROM (
        SELECT key, at, state, lead(at) OVER (PARTITION BY worker ORDER BY rowid) AS next FROM worker_states
    ) WHERE state = '{SERVING}' AND at < :until AND coalesce(next, :now) > :since
"""


class StateHistory:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._latest: dict[str, StateChange] = {}

    async def load(self, last_running: float) -> dict[str, str]:
        """Record that no worker was in service since then. Returns the reasons of those that were offline before."""
        query = "SELECT * FROM worker_states WHERE rowid IN (SELECT max(rowid) FROM worker_states GROUP BY worker)"
        self._latest = {row["worker"]: StateChange(*row) for row in await self.database.look_up(query)}
        offline = {name: each.reason for name, each in self._latest.items() if each.state == WorkerState.OFFLINE}
        for each in [each for name, each in self._latest.items() if name not in offline]:
            at = max(each.at, last_running)
            self._add(each._replace(at=at, state=WorkerState.OFFLINE, reason=_TRACKER_DIED))
        return {name: reason for name, reason in offline.items() if reason not in (TRACKER_STOPPED, _TRACKER_DIED)}

    def note(self, worker: WorkerRecord) -> None:
        state = SERVING if worker.state in IN_SERVICE else worker.state
        drain = worker.drain and f"{worker.drain.by}: {worker.drain.reason}"
        change = StateChange(worker.name, worker.profile.key, time.time(), state, worker.fault, drain)
        latest = self._latest.get(worker.name)
        # A worker that is still away after a restart is no longer offline because of the tracker.
        has_stayed_away = (
            latest and latest.reason in (TRACKER_STOPPED, _TRACKER_DIED) and worker.awaited_until == math.inf
        )
        if not latest or _essence(latest) != _essence(change) or (has_stayed_away and latest.reason != change.reason):
            self._add(change)

    def forget(self, name: str) -> None:
        self._latest.pop(name, None)

    async def expire(self, before: float) -> None:
        def delete(connection: sqlite3.Connection) -> None:
            connection.execute(_EXPIRE, {"before": before})
            connection.execute(
                "DELETE FROM worker_states WHERE rowid <= (SELECT max(rowid) FROM worker_states) - :most "
                f"AND rowid NOT IN ({_LATEST})",
                {"most": limits.HISTORY_STATES, "before": float("inf")},
            )

        await self.database.change(delete)

    def _add(self, change: StateChange) -> None:
        self._latest[change.worker] = change
        self.database.write_soon(_SAVE, change)


def periods_in_service(connection: sqlite3.Connection, span: dict[str, float]) -> list[tuple[str, float, float]]:
    """Returns the key, the start and the end of each, cut to the span's `since` and `until`."""
    return connection.execute(_PERIODS, span).fetchall()


def _essence(change: StateChange) -> tuple[object, ...]:
    """Returns what makes a change worth a row. A reason's text does not: it may hold a time or a temperature."""
    is_drained_and_unfit = change.state == WorkerState.DRAINED and bool(change.reason)
    return change.key, change.state, change.drain, is_drained_and_unfit
