"""Every worker that has joined and was not forgotten, with its drain."""

import json
from typing import Any

from ...common.wire.control import Profile
from ...common.wire.schema import from_plain, to_plain
from ..scheduling.records import Drain, WorkerRecord
from .database import BatchedWrite, Database


def _row(worker: WorkerRecord) -> list[Any]:
    drain = worker.drain and json.dumps(to_plain(worker.drain))
    return [worker.name, json.dumps(to_plain(worker.profile)), drain, worker.last_seen]


_SAVE = BatchedWrite("INSERT OR REPLACE INTO workers {rows}", 4, _row)


class WorkerStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def load(self) -> list[WorkerRecord]:
        return [
            WorkerRecord(
                from_plain(Profile, json.loads(row["profile"])),
                row["last_seen"],
                drain=row["drain"] and from_plain(Drain, json.loads(row["drain"])),
            )
            for row in await self._database.look_up("SELECT * FROM workers")
        ]

    def save(self, worker: WorkerRecord) -> None:
        if not worker.transient:
            self._database.write_soon(_SAVE, worker)

    async def commit(self, worker: WorkerRecord) -> None:
        self._database.write_soon(_SAVE, worker)
        await self._database.wait_for_writes()

    async def delete(self, name: str) -> None:
        await self._database.execute("DELETE FROM workers WHERE name = ?", [name])
