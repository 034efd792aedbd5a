"""Measures a running session against the worker's limits on memory and disk."""

import asyncio
import contextlib
import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from ....common.units import format_size
from ....common.wire.lease import Ended
from ....common.wire.states import Outcome
from ...host.disk import DiskMeter, disk_used, free_bytes
from ...settings import WorkerSettings
from ...storage.work_dir import WorkDir
from ..lease.machine import EventSink, LeaseEvent
from .session_process import SessionProcess

TICK_SECONDS = 0.2


class Watchdog:
    def __init__(self, settings: WorkerSettings, work_dir: WorkDir, process: SessionProcess, report: EventSink) -> None:
        self._process = process
        self._report = report
        self._meters: list[tuple[str, int, Callable[[], int]]] = []
        if limit := settings.max_session_memory:
            self._meters.append(("memory", limit, functools.partial(self._memory_used, limit)))
        if limit := settings.max_session_disk:
            disk = DiskMeter(
                limit, lambda: disk_used(work_dir.folders(), process.pids()), lambda: free_bytes(work_dir.path)
            )
            self._meters.append(("disk", limit, lambda: disk.used() + self._shared_memory_used()))

    async def check(self) -> None:
        for what, limit, measure in self._meters:
            if (used := await asyncio.to_thread(measure)) > limit:
                why = f"the session used {format_size(used)} of {what}, over {format_size(limit)}"
                self._report(LeaseEvent.ENDED, cause=Ended(Outcome.LIMIT, f"{why} (--max-session-{what})"))

    def _shared_memory_used(self) -> int:
        """Returns what /dev/shm holds, if that is the lease's own, as it is only under --session-user."""
        return view.shared_memory_used() if (view := self._process.view) else 0

    def _memory_used(self, limit: int) -> int:
        """Pages that several processes share count once. That is slow to find out, so below `limit` it is a bound."""
        sizes: dict[psutil.Process, int] = {}
        for pid in self._process.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                sizes[process] = process.memory_info().rss
        shared = self._shared_memory_used()
        if sum(sizes.values()) + shared > limit and sys.platform == "linux":
            for process in sizes:
                with contextlib.suppress(psutil.Error):
                    sizes[process] = process.memory_full_info().pss
            shared = max(0, shared - sum(_mapped_shared_memory(process.pid) for process in sizes)) if shared else 0
        return sum(sizes.values()) + shared


def _mapped_shared_memory(pid: int) -> int:
    """Returns a process's shared memory, which its own size and that of /dev/shm would both count."""
    with contextlib.suppress(OSError):
        if found := re.search(r"Pss_Shmem: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()):
            return int(found[1]) * 1024
    return 0
