"""Submitted jobs, for asyncio."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from .. import jobs
from .bridge import pooled
from .docs import documented_as


@documented_as(jobs.Job)
class Job(jobs.JobBase):
    info = pooled(jobs.Job.info)
    fetch = pooled(jobs.Job.fetch)
    cancel = pooled(jobs.Job.cancel)
    delete = pooled(jobs.Job.delete)

    async def wait(self, timeout: float | None = None) -> dict[str, Any]:
        return await asyncio.wrap_future(self._api.start(self._await_result, timeout))

    async def logs(self, *, follow: bool = False) -> AsyncIterator[jobs.LogEntry]:
        cursor = jobs.LogCursor(self._poll, follow)
        while not cursor.finished:
            for entry in await asyncio.wrap_future(self._api.start(cursor.advance)):
                yield entry
