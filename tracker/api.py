"""The JSON API under /api/v1."""

import heapq
import itertools
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from ..common.errors import ProtocolError, RefusedError
from ..common.wire.control import NATIVE
from ..common.wire.schema import from_plain
from .access import CALLER
from .fleet import Fleet
from .records import STATES, Drain

T = TypeVar("T")
_SUMMARY_ROWS = 100


@dataclass
class _Order:
    reason: str = ""
    deadline: float | None = None  # seconds from now


async def read_body(request: web.Request, kind: type[T]) -> T:
    try:
        return from_plain(kind, await request.json() if request.body_exists else {})
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"the body is not JSON: {error}") from None


def summarise(fleet: Fleet) -> dict[str, Any]:
    states, pending = fleet.census.by_key(), fleet.queue.pending_by_key()
    keys: dict[str, dict[str, int]] = {}
    for key in sorted(states.keys() | pending.keys()):
        counts = states.get(key, Counter[str]())
        keys[key] = {"total": counts.total(), **{state: counts[state] for state in STATES}, "pending": pending[key]}
    return {
        "keys": keys,
        "workers": [fleet.workers[name].describe() for name in heapq.nsmallest(_SUMMARY_ROWS, fleet.workers)],
        "requests": [fleet.queue.describe(*place) for place in itertools.islice(fleet.queue.in_order(), _SUMMARY_ROWS)],
    }


class Api:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def summary(self, _: web.Request) -> web.Response:
        return web.json_response(summarise(self._fleet))

    async def drain(self, request: web.Request) -> web.Response:
        order = await read_body(request, _Order)
        deadline = None if order.deadline is None else time.time() + order.deadline
        drain = Drain(order.reason or "no reason given", request[CALLER].name, deadline)
        return web.json_response((await self._fleet.drain(request.match_info["name"], drain)).describe())

    async def resume(self, request: web.Request) -> web.Response:
        return web.json_response((await self._fleet.drain(request.match_info["name"], None)).describe())

    async def forget(self, request: web.Request) -> web.Response:
        await self._fleet.forget(request.match_info["name"])
        return web.json_response({})

    async def revoke(self, request: web.Request) -> web.Response:
        order = await read_body(request, _Order)
        lease = self._fleet.lease(request.match_info["id"])
        if NATIVE not in self._fleet.workers[lease.worker].profile.protocols:
            raise RefusedError(f"{lease.worker} is a stock TVM server, whose sessions the tracker cannot end")
        self._fleet.revoke(lease, f"{request[CALLER].name} revoked the lease: {order.reason or 'no reason given'}")
        return web.json_response(lease.describe())
