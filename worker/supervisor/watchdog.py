"""Measures a running session against the worker's limits on memory and disk."""

import asyncio
import functools
from collections.abc import Callable

from ...common.units import format_size
from ...common.wire.lease import Ended
from ...common.wire.states import Outcome
from ..settings import WorkerSettings
from .attachment import EventSink
from .lease_machine import LeaseEvent
from .session_process import SessionProcess

TICK_SECONDS = 0.2


class Watchdog:
    def __init__(self, settings: WorkerSettings, process: SessionProcess, report: EventSink) -> None:
        self._report = report
        self._meters: list[tuple[str, int, Callable[[], int]]] = []
        if limit := settings.max_session_memory:
            self._meters.append(("memory", limit, functools.partial(process.memory_used, limit)))
        if limit := settings.max_session_disk:
            self._meters.append(("disk", limit, process.disk_meter(limit).used))

    async def check(self) -> None:
        for what, limit, measure in self._meters:
            if (used := await asyncio.to_thread(measure)) > limit:
                why = f"the session used {format_size(used)} of {what}, over {format_size(limit)}"
                self._report(LeaseEvent.ENDED, cause=Ended(Outcome.LIMIT, f"{why} (--max-session-{what})"))
