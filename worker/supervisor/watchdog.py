"""Ends a lease that takes too much time, memory or disk. With no limit set, it never wakes."""

import asyncio
import functools
import math
import time
from collections.abc import Callable

from ...common.errors import LimitError
from ...common.tasks import Tasks, repeat
from ...common.units import format_size
from ..settings import WorkerSettings
from .session_process import SessionProcess

_TICK_SECONDS = 0.2


class Watchdog:
    def __init__(self, settings: WorkerSettings, sessions: SessionProcess, end: Callable[[str, str], None]) -> None:
        self._settings, self._sessions, self._end = settings, sessions, end
        self._most = settings.max_session_time or math.inf
        self._asked = self._allowed = math.inf  # seconds from the start
        self._started = self._active = time.monotonic()
        self._activity: int = 0

    async def watch(self, timeout: float | None, tasks: Tasks) -> None:
        self._started = self._active = time.monotonic()
        self._asked = self._allowed = timeout or math.inf
        settings = self._settings
        memory_used = functools.partial(self._sessions.memory_used, settings.max_session_memory or 0)
        disk = self._sessions.disk_meter(settings.max_session_disk or 0)

        async def check() -> None:
            self._check_idleness()
            await self._check_use("memory", settings.max_session_memory, memory_used)
            await self._check_use("disk", settings.max_session_disk, disk.used)

        if settings.idle_timeout or settings.max_session_memory or settings.max_session_disk:
            tasks.start(repeat(check, lambda: _TICK_SECONDS))
        while (remaining := self._remaining()) > 0:  # noqa: ASYNC110 - an extension only ever moves the end later
            await asyncio.sleep(min(remaining, 3600))
        if self._allowed <= self._most:
            self._end(
                "timeout",
                f"the session passed its limit of {self._allowed:g} s; "
                "raise session_timeout (--timeout) or call extend()",
            )
        else:
            self._end("timeout", f"the session passed the worker's limit of {self._most:g} s (--max-session-time)")

    def extend(self, seconds: float | None) -> float | None:
        """Add to the time limit, and give the seconds that remain. By default the first limit starts again."""
        self._active = time.monotonic()
        if self._allowed < math.inf:
            wanted = self._active - self._started + self._asked if seconds is None else self._allowed + seconds
            if wanted > self._most:
                raise LimitError(
                    f"cannot extend the session to {wanted:.1f} s: the limit is {self._most:g} s (--max-session-time)"
                )
            self._allowed = max(self._allowed, wanted)
        return None if math.isinf(self._remaining()) else self._remaining()

    def _remaining(self) -> float:
        return self._started + min(self._allowed, self._most) - time.monotonic()

    def _check_idleness(self) -> None:
        limit, activity = self._settings.idle_timeout, self._sessions.activity
        if activity % 2 or activity != self._activity:
            self._activity, self._active = activity, time.monotonic()
        elif limit and time.monotonic() - self._active > limit:
            self._end("idle", f"the session made no call for {limit:g} s (--idle-timeout); extend() also counts as one")

    async def _check_use(self, what: str, limit: int | None, measure: Callable[[], int]) -> None:
        if limit and (used := await asyncio.to_thread(measure)) > limit:
            self._end(
                "limit",
                f"the session used {format_size(used)} of {what}, over {format_size(limit)} (--max-session-{what})",
            )
