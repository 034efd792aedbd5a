"""Jobs that are stored at the tracker and run without this host. Waiting outlasts the tracker's restarts."""

import asyncio
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ..common.backports import timeout as time_limit
from ..common.errors import UnreachableError, WaitTimeoutError
from ..common.files.archive import read_archive
from ..common.files.entries import CAN_MAKE_LINKS
from ..common.files.local import temporary_file
from ..common.retry import retrying
from ..common.units import checked_seconds
from ..common.wire.features import CONSOLE, label_for
from ..common.wire.jobs import LINKS_HEADER, JobSpec
from ..common.wire.schema import to_plain
from .job_inputs import RETRY_SECONDS, send_job
from .leasing.request import DeviceOptions, request_for
from .operations.commands.running import Arguments, command_for
from .operations.files.transfers import (
    HostPath,
    Patterns,
    Selection,
    Upload,
    as_list,
    describe_missing,
    list_uploads,
    write_into,
)
from .transport import background
from .transport.api import Api, path_of

log = logging.getLogger("fleetrpc")
LogEntry = tuple[str, str]

_POLL_SECONDS = 20


class SubmitOptions(DeviceOptions, total=False):
    """`Tracker.submit` describes each."""

    upload: Iterable[Upload]
    exclude: Patterns
    follow_links: bool
    fleetignore: bool
    download: Patterns
    env: Mapping[str, str] | None
    timeout: float | None
    retries: int
    cache: bool
    console_log: bool
    id: str | None


def submit(api: Api, key: str | None, args: Arguments, options: SubmitOptions) -> str:
    """Returns the job's id."""
    request = request_for(key, {**options, "env": None}, SubmitOptions)  # a job's variables are its command's
    spec = JobSpec(
        command=command_for(args, options.get("env"), options.get("timeout")),
        selector=request.selectors[0],
        download=as_list(options.get("download", ())),
        priority=request.priority,
        retries=options.get("retries", JobSpec.retries),
        threads=request.start.threads,
        wait_timeout=request.wait_timeout,
        cache=options.get("cache", False),
        tags=request.tags,
    )
    if options.get("console_log"):
        api.link.require(CONSOLE, "keep a console's log")
        spec.console_log = True
        spec.selector.update([label_for(CONSOLE)])
    api.link.require_for(request.selectors, request.tags)
    spec.check()
    submission = {"id": options.get("id") or secrets.token_hex(6), "user": api.link.user, "spec": to_plain(spec)}
    upload = options.get("upload", ())
    uploads = [upload] if isinstance(upload, str | os.PathLike) else upload
    listing = list_uploads(uploads, Selection.among(options))
    return background.wait(api.start(send_job, api.link, submission, listing))


class JobBase:
    def __init__(self, api: Api, job_id: str, keeping: object) -> None:
        self.id = job_id
        self._api, self._tracker = api, keeping  # a tracker closes when it is dropped

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    async def _poll(self, *path: str, **query: int) -> Any:
        def get() -> Awaitable[Any]:
            self._api.link.check_open()
            return self._api.link.endpoint.json("GET", path_of("jobs", self.id, *path), params=query)

        return await retrying(get, UnreachableError)

    async def _download_outputs(self, archive: IO[bytes]) -> None:
        endpoint = self._api.link.endpoint
        path = path_of("jobs", self.id, "outputs")
        headers = {LINKS_HEADER: "keep"} if CAN_MAKE_LINKS else {}
        await retrying(lambda: endpoint.download(path, archive, headers), UnreachableError, RETRY_SECONDS)

    async def _await_result(self, seconds: float | None) -> dict[str, Any]:
        record = await self._poll() if seconds == 0 else None
        try:
            async with time_limit(checked_seconds("timeout", seconds)):
                while not (record and record["result"]):
                    record = await self._poll(wait=_POLL_SECONDS)
        except asyncio.TimeoutError:
            raise WaitTimeoutError(f"job {self.id} did not end within {seconds:g} s", reason="unfinished") from None
        return record


class LogCursor:
    """Goes through the logs of all attempts, a page at a time."""

    def __init__(self, poll: Callable[..., Awaitable[Any]], follow: bool) -> None:
        self.finished = False
        self._poll = poll
        self._wait = _POLL_SECONDS if follow else 0
        self._attempt = 1
        self._offset = 0
        self._announced = 1

    async def advance(self) -> list[LogEntry]:
        page = await self._poll("logs", attempt=self._attempt, offset=self._offset, wait=self._wait)
        entries: list[LogEntry] = [(entry["stream"], entry["text"]) for entry in page["entries"]]
        if entries and self._announced != self._attempt:
            entries.insert(0, ("stderr", f"fleetrpc: attempt {self._attempt}\n"))
            self._announced = self._attempt
        self._offset = page["offset"]
        if page["complete"]:
            self._attempt = self._attempt + 1
            self._offset = 0
        self.finished = page["last"] if page["complete"] else not (entries or self._wait)
        return entries


class Job(JobBase):
    """A submitted job, which `Tracker.submit` and `Tracker.job` give.

    Any method raises NotFoundError if the tracker has no such job. Users can fetch, cancel and delete only their own,
    and otherwise get AuthError.

    Attributes:
        id: The job's id.
    """

    def info(self) -> dict[str, Any]:
        """The job as it is now: a dict with its `state`, `spec`, `attempts`, `result` and more."""
        return self._api.call("GET", "jobs", self.id)

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Give `info()` once the job has its result, whatever that is. Waiting outlasts the tracker's restarts.

        Args:
            timeout: Seconds to wait. By default there is no limit.

        Raises:
            WaitTimeoutError: It has not ended by then. The job goes on.
        """
        return background.wait(self._api.start(self._await_result, timeout))

    def logs(self, *, follow: bool = False) -> Iterator[LogEntry]:
        """Give what the job has printed, as pairs of "stdout" or "stderr" and text.

        Args:
            follow: Go on until the job ends.
        """
        cursor = LogCursor(self._poll, follow)
        while not cursor.finished:
            yield from background.wait(self._api.start(cursor.advance))

    def fetch(self, to: HostPath = ".") -> list[str]:
        """Write a finished job's outputs into the folder `to`, and return their names.

        A pattern that matched nothing is logged as a warning.

        Raises:
            RefusedError: It has not finished.
            PathError: A name or a link would lead out of the folder.
        """
        with temporary_file() as archive:
            background.wait(self._api.start(self._download_outputs, archive))
            for pattern in Job.info(self)["result"].get("missing") or ():
                log.warning("job %s: %s", self.id, describe_missing(pattern, Path(to)))
            entries = write_into(Path(to), read_archive(archive)) if archive.tell() else []
        return [entry.name for entry in entries if not entry.folder]

    def cancel(self) -> dict[str, Any]:
        """Stop the job, or take it out of the queue, and give `info()`. A job that has a result keeps it."""
        return self._api.call("POST", "jobs", self.id, "cancel")

    def delete(self) -> None:
        """Remove a finished job and its files from the tracker. Raises RefusedError if it has not finished."""
        self._api.call("DELETE", "jobs", self.id)
