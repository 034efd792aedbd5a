"""Past and present leases, and the standing orders about them. They are written in batches, after they take effect."""

import json
import operator
import sqlite3
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...common import limits
from ...common.errors import FleetError, LimitError, StorageError
from ...common.wire.parts import Lead, Parts
from ...common.wire.schema import from_plain, to_plain
from ...common.wire.states import Outcome
from ..leases.records import HeldRecord, LeaseRecord
from ..leases.standing import Standing
from ..leases.standing_orders import StandingOrder, StandingOrders
from .clock import Clock
from .database import BatchedWrite, Database

_DELETE_ROWS = 2000
_RECENT_CHANGES = 1000
_PLAIN = ("id", "worker", "key", "user", "started", "waited", "ended", "outcome", "detail", "unconfirmed_since")
_COLUMNS = (*_PLAIN, "held", "tags", "failure", "steady_start", "environment", "parts")
_UPSERT = """
    INSERT INTO leases {rows} ON CONFLICT (id, worker) DO UPDATE
    SET outcome = excluded.outcome, detail = excluded.detail, unconfirmed_since = excluded.unconfirmed_since,
        failure = excluded.failure, ended = leases.started + excluded.ended - excluded.started,
        held = coalesce(excluded.held, leases.held), steady_start = excluded.steady_start,
        environment = coalesce(excluded.environment, leases.environment), parts = coalesce(excluded.parts, leases.parts)
"""
_UNSETTLED = f"coalesce(leases.outcome, '{Outcome.UNKNOWN}') IN ('{Outcome.UNKNOWN}', '{Outcome.LOST}')"
# Within one query, this hides the table `leases` behind one that has the given rows in place of their stored ones.
_OVERLAY = f"""
    WITH fresh ({", ".join(_COLUMNS)}) AS ({{rows}}), leases AS (
        SELECT rowid, * FROM main.leases WHERE id NOT IN (SELECT id FROM fresh) UNION ALL
        SELECT coalesce((SELECT rowid FROM main.leases WHERE id = fresh.id), 1e15 + steady_start), * FROM fresh
    )
"""
_SAVE_ORDER = BatchedWrite[StandingOrder](
    "INSERT OR REPLACE INTO revocations {rows}", len(StandingOrder._fields), tuple
)
_plain_columns = operator.attrgetter(*_PLAIN)


@dataclass
class _StoredParts:
    freed: list[str]
    parts: Parts | None = None
    lead: Lead | None = None


def lease_from(row: sqlite3.Row) -> LeaseRecord:
    began = time.monotonic() - max(0, time.time() - row["started"])
    lease = LeaseRecord(**{name: row[name] for name in _PLAIN}, began=began, failure=row["failure"])
    lease.standing = Standing.ENDED if lease.ended else Standing.UNCONFIRMED
    lease.outcome = row["outcome"] and Outcome(row["outcome"])
    lease.held = row["held"] and HeldRecord(**json.loads(row["held"]))
    lease.tags = row["tags"] and json.loads(row["tags"])
    lease.environment = row["environment"] and json.loads(row["environment"])
    if row["parts"]:
        stored = from_plain(_StoredParts, json.loads(row["parts"]))
        lease.parts, lease.lead, lease.freed = stored.parts, stored.lead, stored.freed
    return lease


class History:
    def __init__(self, database: Database, clock: Clock) -> None:
        self.database = database
        self._clock = clock
        self._recent = deque[LeaseRecord](maxlen=_RECENT_CHANGES)
        self._save = BatchedWrite(_UPSERT, len(_COLUMNS), self._row_of)
        self._fill_in = BatchedWrite(f"{_UPSERT} WHERE {_UNSETTLED}", len(_COLUMNS), self._row_of)

    async def load_unended(self) -> list[LeaseRecord]:
        """Returns the leases that had not ended when the tracker stopped, oldest first."""
        leases: list[LeaseRecord] = []
        for row in await self.database.look_up("SELECT * FROM leases WHERE ended IS NULL ORDER BY rowid"):
            leases.append(lease := lease_from(row))
            seen_for = self._clock.last_run.wall - lease.started  # all that release 0.2.0 stored
            if (start := row["steady_start"]) is not None:
                lease.began = min(start - self._clock.steady_offset, time.monotonic())
                seen_for = self._clock.last_run.steady - start
            lease.unconfirmed_since = lease.unconfirmed_since or lease.started + max(0, seen_for)
        return leases

    async def load_orders(self) -> StandingOrders:
        return StandingOrders(StandingOrder(*row) for row in await self.database.look_up("SELECT * FROM revocations"))

    async def find(self, lease_id: str) -> LeaseRecord | None:
        if not await self.database.catch_up() and (found := [each for each in self._recent if each.id == lease_id]):
            return found[-1]
        rows = await self.database.look_up("SELECT * FROM leases WHERE id = ? ORDER BY rowid DESC", [lease_id])
        return next(map(lease_from, rows), None)

    def overlay(self, current: Iterable[LeaseRecord]) -> tuple[str, list[Any]]:
        """Returns the start of a query, and its values, that shows the latest leases although they are not stored."""
        return BatchedWrite(_OVERLAY, len(_COLUMNS), self._row_of).for_items(dict.fromkeys([*self._recent, *current]))

    def save(self, lease: LeaseRecord) -> None:
        self._recent.append(lease)
        self.database.write_soon(self._save, lease)

    def fill_in(self, lease: LeaseRecord) -> None:
        """Record a lease's end from its worker's report, unless its true end is recorded already."""
        self.database.write_soon(self._fill_in, lease)

    def save_order(self, order: StandingOrder) -> None:
        self.database.write_soon(_SAVE_ORDER, order)

    async def try_to_commit(self) -> FleetError | None:
        """Wait until all is on disk, or return why it is not. It is then stored as soon as it can be."""
        try:
            await self.database.wait_for_writes()
        except (LimitError, StorageError) as error:
            return error
        return None

    async def expire_orders(self, before: float) -> None:
        await self.database.execute("DELETE FROM revocations WHERE at < ?", [before])

    async def expire(self, before: float) -> None:
        ((newest,),) = await self.database.look_up("SELECT coalesce(max(rowid), 0) FROM leases")
        await self._delete("ended < ?", before)
        await self._delete("rowid <= ? AND +ended NOT NULL", newest - limits.HISTORY_LEASES)  # + bars its index

    async def _delete(self, condition: str, value: float) -> None:
        """Delete a few rows at a time, so that other writes can come between."""
        statement = f"DELETE FROM leases WHERE rowid IN (SELECT rowid FROM leases WHERE {condition} LIMIT ?)"
        while await self.database.change(lambda each: each.execute(statement, [value, _DELETE_ROWS]).rowcount):
            pass

    def _row_of(self, lease: LeaseRecord) -> tuple[Any, ...]:
        held = lease.held and {"length": lease.held.length, "shared_with": lease.held.shared_with}
        steady_start = lease.began + self._clock.steady_offset
        parts = (lease.parts or lease.lead) and to_plain(_StoredParts(lease.freed, lease.parts, lease.lead))
        return *_plain_columns(lease), held, lease.tags, lease.failure, steady_start, lease.environment, parts
