"""The routes that show and steer workers and requests."""

import heapq
import time
from collections import Counter
from dataclasses import dataclass, replace

from aiohttp import web

from ...common import limits
from ...common.errors import ConfigError
from ...common.wire import selectors
from ...common.wire.states import WORKER_STATES
from ..auth.access import CALLER
from ..fleet import Fleet
from ..leases.records import Drain, WorkerRecord
from ..scheduling.queue import Waiter
from ..storage.database import Database
from ..storage.usage import Period, Usage, UsageShape
from . import compat, stored_lists
from .queries import Page, bounds, choices, number, page, pairs
from .shapes import NothingShape, RequestShape, WorkerShape, request_shape, worker_shape

_SUMMARY_ROWS = 100
_DAY = 86400


@dataclass
class Order:
    reason: str = ""
    deadline: float | None = None  # seconds from now


@dataclass
class SummaryShape:
    keys: dict[str, dict[str, int]]
    workers: list[WorkerShape]
    requests: list[RequestShape]


@dataclass
class StateChangeShape:
    worker: str
    key: str
    at: float
    state: str
    reason: str
    drain: str | None


def summarise(fleet: Fleet) -> dict[str, dict[str, int]]:
    states = fleet.worker_counts.by_key()
    pending = fleet.queue.pending_by_key()
    keys: dict[str, dict[str, int]] = {}
    for key in sorted(states.keys() | pending.keys()):
        counts = states.get(key, Counter[str]())
        keys[key] = {
            "total": counts.total(),
            **{state: counts[state] for state in WORKER_STATES},
            "pending": pending[key],
        }
    return keys


def _has_labels(worker: WorkerRecord, labels: set[tuple[str, str]]) -> bool:
    traits = worker.traits
    own = {*traits.labels, ("key", traits.key), ("name", traits.name), (selectors.HOST, traits.host)}
    return selectors.fits(labels, own)


class FleetApi:
    def __init__(self, fleet: Fleet, database: Database) -> None:
        self._fleet = fleet
        self._database = database
        self._usage = Usage(database)

    async def summary(self, request: web.Request) -> SummaryShape:
        fleet = self._fleet
        rows = int(min(number(request, "limit", _SUMMARY_ROWS), limits.PAGE_ROWS))
        workers = (
            [worker_shape(fleet, fleet.workers[name]) for name in heapq.nsmallest(rows, fleet.workers)] if rows else []
        )
        requests = [request_shape(fleet.queue, *place) for place in fleet.queue.in_order(rows)]
        return SummaryShape(summarise(fleet), workers, requests)

    async def workers(self, request: web.Request) -> Page[WorkerShape]:
        query = request.query
        found = list(self._fleet.workers.values())
        if labels := pairs(request, "label"):
            found = [worker for worker in found if _has_labels(worker, labels)]
        if tags := pairs(request, "tag"):
            found = [worker for worker in found if worker.lease and tags <= (worker.lease.tags or {}).items()]
        if keys := query.getall("key", ()):
            found = [worker for worker in found if worker.traits.key in keys]
        if states := choices(request, "state", WORKER_STATES):
            found = [worker for worker in found if worker.state in states]
        if users := query.getall("user", ()):
            found = [worker for worker in found if worker.lease and worker.lease.user in users]
        if text := query.get("search", "").casefold():
            found = [worker for worker in found if text in worker.name.casefold()]
        listed = page(request, sorted(found, key=lambda each: each.name), lambda each: worker_shape(self._fleet, each))
        compat.hide_preparing_state(request, listed.items)
        return listed

    async def worker(self, request: web.Request) -> WorkerShape:
        return worker_shape(self._fleet, self._fleet.worker(request.match_info["name"]))

    async def states(self, request: web.Request) -> Page[StateChangeShape]:
        conditions = {"at >= ?": number(request, "since", 0)}
        return await stored_lists.WORKER_STATES.page(
            request, self._database, lambda row: StateChangeShape(**dict(row)), conditions
        )

    async def requests(self, request: web.Request) -> Page[RequestShape]:
        queue = self._fleet.queue
        keys = request.query.getall("key", ())
        users = request.query.getall("user", ())
        tags = pairs(request, "tag")
        text = request.query.get("search", "").casefold()
        if not (keys or users or tags or text):  # the dashboard asks every second, so sort no more than it shows
            first = page(
                request, list(queue.in_order(sum(bounds(request)))), lambda place: request_shape(queue, *place)
            )
            return replace(first, total=len(queue))
        found = [
            (waiter, position)
            for waiter, position in queue.in_order(keys=keys)
            if not users or waiter.request.user in users
            if tags <= (waiter.tags or {}).items() and text in self._searched_text(waiter)
        ]
        return page(request, found, lambda place: request_shape(queue, *place))

    def _searched_text(self, waiter: Waiter) -> str:
        request, tags = waiter.request, map("=".join, (waiter.tags or {}).items())
        names = filter(None, (selector.name for selector in request.selectors))
        return " ".join([request.id, request.user, *self._fleet.queue.keys_of(request), *names, *tags]).casefold()

    async def usage(self, request: web.Request) -> UsageShape:
        until = number(request, "until", time.time())
        since = number(request, "since", until - _DAY)
        buckets = int(number(request, "buckets", 96))
        if not (since < until and 0 < buckets <= limits.PAGE_ROWS):
            raise ConfigError(f"since must be before until, and buckets from 1 to {limits.PAGE_ROWS}")
        if len(request.query.getall("key", ())) > 1:
            raise ConfigError("usage takes one key at most")
        period = Period(since, (until - since) / buckets, buckets)
        return await self._usage.report(period, request.query.get("key"), request.query.get("by"))

    async def drain(self, request: web.Request, body: Order) -> WorkerShape:
        if (body.deadline or 0) < 0:
            raise ConfigError("a deadline is seconds from now, and not below 0")
        deadline = None if body.deadline is None else time.time() + body.deadline
        worker = self._fleet.worker(request.match_info["name"])
        reason = body.reason or (worker.drain.reason if worker.drain else "no reason given")
        drain = Drain(reason, request[CALLER].name, deadline, time.time())
        return worker_shape(self._fleet, await self._fleet.drain(worker.name, drain))

    async def resume(self, request: web.Request) -> WorkerShape:
        return worker_shape(self._fleet, await self._fleet.drain(request.match_info["name"], None))

    async def forget(self, request: web.Request) -> NothingShape:
        await self._fleet.forget(request.match_info["name"])
        return NothingShape()
