"""The fleet in numbers, for Prometheus. Only a worker that is out of service has a series of its own."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.registry import Collector

from ...common.wire.states import IN_SERVICE, WORKER_STATES
from ..fleet import Fleet
from ..leases.records import LeaseRecord
from .fleet_api import summarise

_SECONDS = (0.001, 0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 14400)
_LAG_SECONDS = (0.001, 0.005, 0.02, 0.1, 0.5, 2, 10)
_LAG_INTERVAL_SECONDS = 0.25


class Metrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        self.relayed = Counter("fleetrpc_relayed_bytes", "Bytes of sessions passed on.", registry=registry)
        self._ended = Counter("fleetrpc_leases_ended", "Leases that ended.", ["key", "reason"], registry=registry)
        self._wait = Histogram(
            "fleetrpc_wait_seconds", "From request to grant.", ["key"], registry=registry, buckets=_SECONDS
        )
        self._hold = Histogram(
            "fleetrpc_hold_seconds", "From grant to end.", ["key"], registry=registry, buckets=_SECONDS
        )
        self._lag = Histogram(
            "fleetrpc_event_loop_lag_seconds", "How late timers run.", registry=registry, buckets=_LAG_SECONDS
        )
        ProcessCollector(registry=registry)
        registry.register(self)
        self._series: Callable[..., Any] = functools.cache(MetricWrapperBase.labels)  # finding one takes a lock
        fleet.on_lease.append(self._note)

    async def expose(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._registry), headers=headers)

    async def watch_lag(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            due = loop.time() + _LAG_INTERVAL_SECONDS
            await asyncio.sleep(_LAG_INTERVAL_SECONDS)
            self._lag.observe(max(0, loop.time() - due))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        workers = GaugeMetricFamily("fleetrpc_workers", "Workers that are known.", labels=["key", "state"])
        queue = GaugeMetricFamily("fleetrpc_queue_length", "Devices being waited for.", labels=["key"])
        for key, counts in summarise(self._fleet).items():
            queue.add_metric([key], counts["pending"])
            for state in WORKER_STATES:
                workers.add_metric([key, state], counts[state])
        yield from (workers, queue, self._out_of_service())

    def _out_of_service(self) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily(
            "fleetrpc_worker_out_of_service", "1 for each such worker.", labels=["worker", "key", "state"]
        )
        for worker in self._fleet.workers.values():
            if worker.state not in IN_SERVICE:
                gauge.add_metric([worker.name, worker.profile.key, worker.state], 1)
        return gauge

    def _note(self, lease: LeaseRecord) -> None:
        if lease.ended:
            self._series(self._ended, lease.key, lease.outcome).inc()
            self._series(self._hold, lease.key).observe(max(0, lease.ended - lease.started))
        elif lease.waited is not None:
            self._series(self._wait, lease.key).observe(lease.waited)
