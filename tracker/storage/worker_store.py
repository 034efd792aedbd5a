"""Every worker that has joined and was not forgotten, with its drain."""

import json
from typing import Any

from ...common.wire.control import Profile, State
from ...common.wire.schema import from_plain, to_plain
from ...common.wire.states import WorkerState
from ..leases.records import Drain, WorkerRecord
from .database import BatchedWrite, Database
from .state_history import StateHistory


def _row(worker: WorkerRecord) -> list[Any]:
    drain = worker.drain and json.dumps(to_plain(worker.drain))
    return [worker.name, json.dumps(to_plain(worker.profile)), drain, worker.last_seen]


_SAVE = BatchedWrite("INSERT OR REPLACE INTO workers {rows}", 4, _row)


class WorkerStore:
    def __init__(self, database: Database, states: StateHistory) -> None:
        self.states = states
        self._database = database

    async def load(self, last_running: float) -> list[WorkerRecord]:
        reasons = await self.states.load(last_running)
        return [
            WorkerRecord(
                from_plain(Profile, json.loads(row["profile"])),
                row["last_seen"],
                State(WorkerState.OFFLINE, reasons.get(row["name"], "it has not connected since the tracker started")),
                drain=row["drain"] and from_plain(Drain, json.loads(row["drain"])),
            )
            for row in await self._database.look_up("SELECT * FROM workers")
        ]

    def save(self, worker: WorkerRecord) -> None:
        if not worker.transient:
            self._database.write_soon(_SAVE, worker)

    async def commit(self, worker: WorkerRecord) -> None:
        self._database.write_soon(_SAVE, worker)
        await self.wait_until_stored()

    def delete(self, name: str) -> None:
        self.states.forget(name)
        self._database.execute_soon("DELETE FROM workers WHERE name = ?", [name])

    async def wait_until_stored(self) -> None:
        await self._database.wait_for_writes()
