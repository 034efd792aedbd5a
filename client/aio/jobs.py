"""Submitted jobs, for asyncio."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import Any

from .. import job_sets, jobs
from ..operations.files.progress import ProgressOption, reporting
from ..operations.files.transfers import HostPath
from .bridge import pooled
from .docs import documented_as


@documented_as(jobs.Job)
class Job(jobs.JobBase):
    info = pooled(jobs.Job.info)
    fetch = pooled(jobs.Job.fetch)
    retry = pooled(jobs.Job.retry)
    cancel = pooled(jobs.Job.cancel)
    delete = pooled(jobs.Job.delete)

    async def wait(self, timeout: float | None = None) -> dict[str, Any]:
        return await asyncio.wrap_future(self._api.start(self._await_result, timeout))

    async def logs(self, *, follow: bool = False) -> AsyncIterator[jobs.LogEntry]:
        cursor = jobs.LogCursor(self._poll, follow)
        while not cursor.finished:
            for entry in await asyncio.wrap_future(self._api.start(cursor.advance)):
                yield entry


@documented_as(job_sets.JobSet)
class JobSet(list[Job]):
    async def wait(self, timeout: float | None = None, *, progress: ProgressOption = False) -> list[dict[str, Any]]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        records: list[dict[str, Any]] = []
        with reporting(progress, "jobs ended", counts_bytes=False) as report:
            for job in self:
                records.append(await job.wait(max(0, deadline - time.monotonic())))
                if report:
                    report(len(records), len(self))
        return records

    async def fetch(
        self, to: HostPath = ".", *, checkpoint: bool = False, progress: ProgressOption = False
    ) -> dict[str, list[str]]:
        return await asyncio.to_thread(self._blocking().fetch, to, checkpoint=checkpoint, progress=progress)

    async def retry(self, *, progress: ProgressOption = False) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self._blocking().retry, progress=progress)

    async def cancel(self, *, progress: ProgressOption = False) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self._blocking().cancel, progress=progress)

    def _blocking(self) -> job_sets.JobSet:
        return job_sets.JobSet(jobs.Job(vars(job)["_api"], job.id, job) for job in self)
