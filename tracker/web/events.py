"""Changes as they happen, as server-sent events."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from ...common import limits
from ...common.backports import timeout
from ..fleet import Fleet
from ..jobs.dispatcher import JobDispatcher
from ..leases.records import WorkerRecord
from ..scheduling.queue import Waiter
from .job_shapes import job_shape
from .queries import choices, limit_stalls_of_answer
from .route import to_json
from .shapes import lease_shape, worker_shape

KINDS = ("worker", "lease", "request", "job", "tick")
_TICK_SECONDS = 1.0
EVENT_STREAM = "text/event-stream"
_HEADERS = {"Content-Type": EVENT_STREAM, "X-Accel-Buffering": "no"}  # nginx would hold events back


@dataclass(eq=False)
class _Reader:
    kinds: set[str]
    keys: list[str]
    unsent: bytearray = field(default_factory=bytearray)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, event: bytes) -> None:
        if len(self.unsent) <= limits.UNSENT_BYTES:
            self.unsent += event
        self.changed.set()


class Events:
    def __init__(self, fleet: Fleet, dispatcher: JobDispatcher) -> None:
        self._fleet = fleet
        self._readers: set[_Reader] = set()
        self._changes = 0
        self._details: dict[str, int] = {}  # by worker, a hash of what is shown of it besides its state
        self._closed = False
        fleet.on_worker.append(self._count_change_of_details)
        fleet.on_state.append(self._worker_changed)
        fleet.queue.on_waiter.append(self._request_changed)
        fleet.on_lease.append(lambda lease: self._publish("lease", [lease.key], lambda: lease_shape(fleet, lease)))
        dispatcher.on_job.append(lambda job: self._publish("job", [job.key], lambda: job_shape(dispatcher, job)))

    def close(self) -> None:
        self._closed = True
        for reader in self._readers:
            reader.changed.set()

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Send events until the reader leaves.

        A reader that falls too far behind is cut off, so that it knows that it has missed something.
        """
        reader = _Reader(set(choices(request, "type", KINDS) or KINDS), request.query.getall("key", []))
        response, next_tick = web.StreamResponse(headers=_HEADERS), 0
        limit_stalls_of_answer(request)
        self._readers.add(reader)
        try:
            await response.prepare(request)
            while not self._closed and len(reader.unsent) <= limits.UNSENT_BYTES:
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_SECONDS
                    tick = _event("tick", {"time": time.time(), "changes": self._changes})
                    reader.add(tick if "tick" in reader.kinds else b":\n\n")
                unsent = reader.unsent
                reader.unsent = bytearray()
                reader.changed.clear()
                await response.write(unsent)
                with contextlib.suppress(asyncio.TimeoutError):
                    async with timeout(next_tick - time.monotonic()):
                        await reader.changed.wait()
        finally:
            self._readers.discard(reader)
        return response

    def _worker_changed(self, worker: WorkerRecord) -> None:
        self._publish("worker", [worker.profile.key], lambda: worker_shape(self._fleet, worker))

    def _count_change_of_details(self, worker: WorkerRecord) -> None:
        """Have the ticks tell of a change that has no event of its own, such as an extension or a drain."""
        before = self._details.pop(worker.name, None)
        if worker.name in self._fleet.workers:
            self._details[worker.name] = hash(_details_of(worker))
        self._changes += self._details.get(worker.name) != before

    def _request_changed(self, waiter: Waiter, waiting: bool) -> None:
        request = waiter.request
        keys = self._fleet.queue.keys_of(request)
        self._publish(
            "request", keys, lambda: {"id": request.id, "user": request.user, "key": keys[0], "waiting": waiting}
        )

    def _publish(self, kind: str, keys: list[str], make_data: Callable[[], object]) -> None:
        self._changes += 1
        event = None
        for reader in self._readers:
            if kind in reader.kinds and (not reader.keys or any(key in reader.keys for key in keys)):
                reader.add(event := event or _event(kind, make_data()))


def _details_of(worker: WorkerRecord) -> tuple[object, ...]:
    details = str(worker.drain), worker.reason, worker.report.is_stopping, str(worker.telemetry.get("warnings"))
    if lease := worker.lease:
        return *details, lease.held and lease.held.length, lease.ending, lease.unconfirmed_since, *lease.attached_users
    return details


def _event(kind: str, data: object) -> bytes:
    return f"event: {kind}\ndata: {to_json(data)}\n\n".encode()
