"""Several jobs at once, as in a sweep."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..common.errors import AuthError, FleetError, PathError, RefusedError
from ..common.wire.states import JobState
from .jobs import Job
from .operations.files.progress import ProgressOption, reporting
from .operations.files.transfers import HostPath

T = TypeVar("T")


class JobSet(list[Job]):
    """Jobs, oldest first or in the order of their ids, which `Tracker.job_set` gives."""

    def wait(self, timeout: float | None = None, *, progress: ProgressOption = False) -> list[dict[str, Any]]:
        """Give each job's `info()` once they all have their results.

        Args:
            timeout: Seconds to wait for all of them. By default there is no limit.
            progress: True draws a bar in a terminal. A function is given the jobs that have ended, and all.

        Raises:
            WaitTimeoutError: Some have not ended by then. They go on.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        return self._each(lambda job: job.wait(max(0, deadline - time.monotonic())), progress, "jobs ended")

    def fetch(
        self, to: HostPath = ".", *, checkpoint: bool = False, progress: ProgressOption = False
    ) -> dict[str, list[str]]:
        """Write each job's outputs into the folder of its id under `to`, and give their names by id.

        `checkpoint` is as for `Job.fetch`, whose errors are raised once the others are fetched, and `progress` as for
        `wait`.
        """
        names = self._each(lambda job: job.fetch(Path(to, job.id), checkpoint=checkpoint), progress, "jobs fetched")
        return dict(zip((job.id for job in self), names, strict=True))

    def retry(self, *, progress: ProgressOption = False) -> list[dict[str, Any]]:
        """Queue those that have failed again, and return their `info()`. `progress` is as for `wait`."""
        failed = [(record["ended"], job) for job in self if (record := job.info())["state"] == JobState.FAILED]
        # A job has failed before those that follow it, and must be queued before them too.
        return JobSet(job for _, job in sorted(failed, key=lambda each: each[0]))._each(Job.retry, progress, "jobs")

    def cancel(self, *, progress: ProgressOption = False) -> list[dict[str, Any]]:
        """Cancel them all, and give each one's `info()`. `progress` is as for `wait`."""
        # The newest first, or each that stops would let the next begin.
        return JobSet(self[::-1])._each(Job.cancel, progress, "jobs cancelled")[::-1]

    def _each(self, work: Callable[[Job], T], progress: ProgressOption, title: str) -> list[T]:
        """Do `work` for each job. A job's failure is raised only at the end, so that the others are still done."""
        results: list[T] = []
        failures: list[FleetError] = []
        with reporting(progress, title, counts_bytes=False) as report:
            for done, job in enumerate(self):
                if report:
                    report(done, len(self))
                try:
                    results.append(work(job))
                except (RefusedError, AuthError, PathError) as error:
                    failures.append(error)
            if report:
                report(len(self), len(self))
        if len(failures) > 1:
            failures[0].message += f"; {len(failures) - 1} more of the {len(self)} jobs failed too"
        if failures:
            raise failures[0]
        return results
