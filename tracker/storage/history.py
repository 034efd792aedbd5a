"""Past and present leases in the database. They are written in batches, after their grants have left."""

import contextlib
import json
import operator
import sqlite3
import time
from typing import Any

from ...common import limits
from ...common.errors import LimitError, StorageError
from ...common.wire.control import PastLease
from ...common.wire.states import Outcome
from ..scheduling.records import HeldRecord, LeaseRecord, WorkerRecord
from .database import BatchedWrite, Database

_DELETE_ROWS = 2000
_COLUMNS = ("id", "worker", "key", "user", "started", "waited", "ended", "outcome", "detail", "unconfirmed_since")
_UPSERT = """
    INSERT INTO leases {rows} ON CONFLICT (id, worker) DO UPDATE
    SET outcome = excluded.outcome, detail = excluded.detail, unconfirmed_since = excluded.unconfirmed_since,
        failure = excluded.failure, ended = leases.started + excluded.ended - excluded.started,
        held = coalesce(excluded.held, leases.held)
"""
_plain_columns = operator.attrgetter(*_COLUMNS)


def _row_of(lease: LeaseRecord) -> tuple[Any, ...]:
    held = lease.held and {"length": lease.held.length, "shared_with": lease.held.shared_with}
    return *_plain_columns(lease), held, lease.tags, lease.failure


def lease_from(row: sqlite3.Row) -> LeaseRecord:
    fields = dict(row)
    fields["outcome"] = row["outcome"] and Outcome(row["outcome"])
    fields["held"] = row["held"] and HeldRecord(**json.loads(row["held"]))
    fields["tags"] = row["tags"] and json.loads(row["tags"])
    return LeaseRecord(**fields)


_SAVE = BatchedWrite[LeaseRecord](_UPSERT, len(_COLUMNS) + 3, _row_of)
_FILL_IN = BatchedWrite[LeaseRecord](
    f"{_UPSERT} WHERE coalesce(leases.outcome, '{Outcome.UNKNOWN}') IN ('{Outcome.UNKNOWN}', '{Outcome.LOST}')",
    len(_COLUMNS) + 3,
    _row_of,
)


class History:
    def __init__(self, database: Database) -> None:
        self.database = database

    async def load_unconfirmed(self, last_running: float) -> list[LeaseRecord]:
        """The leases that had not ended when the tracker stopped, oldest first."""
        rows = await self.database.look_up("SELECT * FROM leases WHERE ended IS NULL ORDER BY rowid")
        leases = [lease_from(row) for row in rows]
        for lease in leases:
            lease.unconfirmed_since = lease.unconfirmed_since or max(lease.started, last_running)
        return leases

    async def find(self, lease_id: str) -> LeaseRecord | None:
        statement = "SELECT * FROM leases WHERE id = ? ORDER BY rowid DESC"
        row = await self.database.read(lambda connection: connection.execute(statement, [lease_id]).fetchone())
        return row and lease_from(row)

    def save(self, lease: LeaseRecord) -> None:
        self.database.write_soon(_SAVE, lease)

    async def try_to_commit(self, lease: LeaseRecord) -> None:
        """Wait until it is on disk. If the disk fails, it holds all the same, and is stored once it can be."""
        self.save(lease)
        with contextlib.suppress(LimitError, StorageError):
            await self.database.wait_for_writes()

    def fill_in(self, worker: WorkerRecord, past: PastLease) -> None:
        """Record a lease's end from its worker's report, unless its true end is recorded already."""
        held_for = past.end.held_for or 0
        started = time.time() - past.seconds_ago - held_for
        lease = LeaseRecord(
            past.end.lease, worker.name, worker.profile.key, past.holder, started, failure=past.end.failure
        )
        lease.end(past.end.outcome, past.end.detail, held_for)
        self.database.write_soon(_FILL_IN, lease)

    async def expire(self, before: float) -> None:
        ((newest,),) = await self.database.look_up("SELECT coalesce(max(rowid), 0) FROM leases")
        await self._delete("ended < ?", before)
        await self._delete("rowid <= ? AND +ended NOT NULL", newest - limits.HISTORY_LEASES)  # + bars its index

    async def _delete(self, condition: str, value: float) -> None:
        """A few rows at a time, with other writes between."""
        statement = f"DELETE FROM leases WHERE rowid IN (SELECT rowid FROM leases WHERE {condition} LIMIT ?)"
        while await self.database.change(lambda each: each.execute(statement, [value, _DELETE_ROWS]).rowcount):
            pass
