"""Orders to workers, and the waits for their answers."""

import asyncio

from ...common import limits
from ...common.errors import UnreachableError
from ...common.tasks import settle
from ...common.wire.control import Failure, expect
from ...common.wire.holding import Done, LeaseOrder
from ..leases.records import WorkerConnection, WorkerRecord


class Orders:
    def __init__(self) -> None:
        self._answers: dict[tuple[WorkerConnection, str | None], asyncio.Future[Done | Failure]] = {}

    async def give(self, worker: WorkerRecord, order: LeaseOrder) -> Done:
        """Send an order, and wait for its answer. The worker's record then shows what the order changed."""
        if not (connection := worker.connection):
            raise UnreachableError(f"worker {worker.name} is out of touch ({worker.report.reason}); the lease is kept")
        answer = self._answers[connection, order.id] = asyncio.Future[Done | Failure]()
        connection.send(order)
        try:
            return expect(await asyncio.wait_for(answer, limits.HANDSHAKE_SECONDS), Done)
        except asyncio.TimeoutError:
            raise UnreachableError(f"worker {worker.name} did not answer, but may have done it") from None
        finally:
            del self._answers[connection, order.id]

    def answered(self, connection: WorkerConnection, answer: Done | Failure) -> None:
        if waiting := self._answers.get((connection, answer.order if isinstance(answer, Done) else answer.request)):
            settle(waiting, answer)

    def connection_lost(self, connection: WorkerConnection) -> None:
        for (each, _), waiting in self._answers.items():
            if each is connection:
                settle(waiting, Failure.of(UnreachableError("the tracker lost the worker, which may have done it")))
