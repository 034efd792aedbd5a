"""Past and present leases in the database. They are written in batches, after their grants have left."""

import asyncio
import json
import operator
import sqlite3
import time
from typing import Any

from ...common import limits
from ..scheduling.records import LeaseRecord
from .database import Database

_GATHER_SECONDS = 0.5
_DELETE_ROWS = 2000
_COLUMNS = ("id", "worker", "key", "user", "started", "waited", "ended", "outcome", "detail")
# A batch is one JSON list, since `executemany` would take the interpreter's lock for every row.
_SAVE = f"""
    INSERT INTO leases SELECT {", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(_COLUMNS)))}
    FROM json_each(?) WHERE true ON CONFLICT (id, worker)
    DO UPDATE SET ended = excluded.ended, outcome = excluded.outcome, detail = excluded.detail
"""

# A lease adds to the bucket in which it began and to those that it ran on into. Few do the second.
_BEGUN = """
    SELECT key, CAST((started - :since) / :step AS INTEGER) AS bucket, count(*), avg(waited), max(waited),
        total(min(coalesce(ended, :now), :since + :step * (CAST((started - :since) / :step AS INTEGER) + 1)) - started)
    FROM leases WHERE (ended IS NULL OR ended >= :since) AND started >= :since AND started < :until GROUP BY 1, 2
"""
_RAN_ON = """
    SELECT key, started, coalesce(ended, :now) FROM leases
    WHERE (ended IS NULL OR ended >= :since) AND started < :until AND (started < :since
        OR CAST((started - :since) / :step AS INTEGER) < CAST((coalesce(ended, :now) - :since) / :step AS INTEGER))
"""


class History:
    def __init__(self, database: Database, last_running: float) -> None:
        self.database = database
        self._one_usage_at_a_time = asyncio.Lock()  # so that viewers leave a core, and readers, for everyone else
        self._unsaved: dict[LeaseRecord, None] = {}
        # Those that still run are opened again when their workers come back.
        database.write_soon(
            "UPDATE leases SET ended = max(started, ?), outcome = 'unknown', detail = ? WHERE ended IS NULL",
            [last_running, "the tracker was not running when it ended"],
        )

    def note(self, lease: LeaseRecord) -> None:
        if not self._unsaved:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.flush)
        self._unsaved[lease] = None

    def flush(self) -> None:
        leases, self._unsaved = self._unsaved, {}
        if leases:
            self.database.write_soon(_SAVE, [json.dumps(list(map(operator.attrgetter(*_COLUMNS), leases)))])

    async def expire(self, before: float) -> None:
        ((newest,),) = await self.database.look_up("SELECT coalesce(max(rowid), 0) FROM leases")
        await self._delete("ended < ?", before)
        await self._delete("rowid <= ? AND +ended NOT NULL", newest - limits.HISTORY_LEASES)  # + bars its index

    async def _delete(self, condition: str, value: float) -> None:
        """A few rows at a time, with other writes between."""
        statement = f"DELETE FROM leases WHERE rowid IN (SELECT rowid FROM leases WHERE {condition} LIMIT ?)"
        while await self.database.change(lambda each: each.execute(statement, [value, _DELETE_ROWS]).rowcount):
            pass

    async def usage(self, since: float, step: float, buckets: int) -> dict[str, dict[str, list[Any]]]:
        """For each key and bucket: the mean number of busy devices, the leases begun, and their waits."""
        span = {"since": since, "step": step, "until": since + step * buckets, "now": time.time()}
        keys: dict[str, dict[str, list[Any]]] = {}

        def series(key: str) -> dict[str, list[Any]]:
            if key not in keys:
                keys[key] = {name: [0] * buckets for name in ("busy", "leases", "mean_wait", "max_wait")}
            return keys[key]

        def read(connection: sqlite3.Connection) -> None:
            for key, bucket, count, mean_wait, max_wait, held in connection.execute(_BEGUN, span).fetchall():
                for name, value in zip(series(key), (held / step, count, mean_wait or 0, max_wait or 0), strict=True):
                    keys[key][name][min(bucket, buckets - 1)] = value
            for key, started, ended in connection.execute(_RAN_ON, span).fetchall():
                first, last = max(0, int((started - since) // step) + 1), (ended - since) / step
                for bucket in range(first, min(buckets, int(last) + 1)):
                    series(key)["busy"][bucket] += min(1, last - bucket)

        self.flush()
        async with self._one_usage_at_a_time:
            await self.database.read(read)
        return keys
