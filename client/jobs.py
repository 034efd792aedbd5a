"""Jobs that are stored at the tracker and run without this host. Waiting outlasts the tracker's restarts."""

import asyncio
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from ..common.backports import timeout as time_limit
from ..common.errors import NotFoundError, UnreachableError, WaitTimeoutError
from ..common.files.archive import read_archive
from ..common.files.entries import CAN_MAKE_LINKS
from ..common.files.local import temporary_file
from ..common.retry import retrying
from ..common.units import checked_seconds
from ..common.wire.features import CONSOLE, ENVIRONMENTS, LONG_JOBS, PARTS, label_for
from ..common.wire.jobs import LINKS_HEADER, JobSpec
from ..common.wire.schema import to_plain
from .job_inputs import RETRY_SECONDS, send_job
from .leasing.request import DeviceOptions, request_for
from .operations.commands.running import Arguments, command_for
from .operations.files.project import with_project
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
    checkpoint: HostPath | None
    checkpoint_every: float | None
    after: "JobBase | str | Iterable[JobBase | str]"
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
    if (checkpoint := options.get("checkpoint")) is not None:
        spec.checkpoint = PurePath(checkpoint).as_posix()
    spec.checkpoint_every = checked_seconds("checkpoint_every", options.get("checkpoint_every"))
    spec.after = _ids_of(options.get("after", ())) or None
    if spec.is_long:
        api.link.require(LONG_JOBS, "keep a checkpoint, or let a job follow another")
    if request.environment:
        api.link.require(ENVIRONMENTS, "run a job in an environment")
        spec.environment = request.environment.environment
    if request.same_host:
        api.link.require(PARTS, "lease several workers as one")
        spec.same_host = request.same_host
    api.link.require_for(request.selectors, request.tags)
    spec.check()
    submission = {"id": options.get("id") or secrets.token_hex(6), "user": api.link.user, "spec": to_plain(spec)}
    upload = options.get("upload", ())
    uploads = [upload] if isinstance(upload, str | os.PathLike) else upload
    listing = list_uploads(uploads, Selection.among(options))
    if request.environment:
        listing = with_project(request.environment.files, listing)
    return background.wait(api.start(send_job, api.link, submission, listing))


def _ids_of(jobs: "JobBase | str | Iterable[JobBase | str]") -> list[str]:
    listed = [jobs] if isinstance(jobs, JobBase | str) else jobs
    return list(dict.fromkeys(each.id if isinstance(each, JobBase) else each for each in listed))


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

    def _fetch_archive(self, route: str, to: Path, query: str = "") -> list[str]:
        """Write the files of one of the job's archives into a folder, and return their names."""

        async def download() -> None:
            endpoint, path = self._api.link.endpoint, path_of("jobs", self.id, route) + query
            headers = {LINKS_HEADER: "keep"} if CAN_MAKE_LINKS else {}
            await retrying(lambda: endpoint.download(path, archive, headers), UnreachableError, RETRY_SECONDS)

        with temporary_file() as archive:
            background.wait(self._api.start(download))
            entries = write_into(to, read_archive(archive)) if archive.tell() else []
        return [entry.name for entry in entries if not entry.folder]

    async def _await_result(self, seconds: float | None) -> dict[str, Any]:
        record = await self._poll() if seconds == 0 else None
        try:
            async with time_limit(checked_seconds("timeout", seconds)):
                while not (record and record["result"]):
                    record = await self._poll(wait=_POLL_SECONDS)
        except asyncio.TimeoutError:
            raise WaitTimeoutError(f"job {self.id} did not end within {seconds:.4g} s", reason="unfinished") from None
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

    def fetch(self, to: HostPath = ".", *, checkpoint: bool = False) -> list[str]:
        """Write a finished job's outputs into the folder `to`, and return their names.

        What can be fetched is written before any error is raised. A pattern that matched nothing is logged.

        Args:
            to: A folder on this host.
            checkpoint: Fetch its latest checkpoint instead, which can be done at any time.

        Raises:
            RefusedError: It has not finished, or outputs wait on a worker that is out of touch.
            NotFoundError: Some outputs that the job made are lost, or there is no checkpoint.
            PathError: A name or a link would lead out of the folder.
        """
        if checkpoint:
            self._api.link.require(LONG_JOBS, "keep a checkpoint")
            return self._fetch_archive("checkpoint", Path(to))
        names = self._fetch_archive("outputs", Path(to), "?part=stored")
        record = Job.info(self)
        result: dict[str, Any] = record["result"] or {}
        for pattern in result.get("missing") or ():
            log.warning("job %s: %s", self.id, describe_missing(pattern, Path(to)))
        if record.get("kept"):
            names += self._fetch_archive("outputs", Path(to), "?part=kept")
        # A worker of an earlier release says so only in the result's words.
        if lost := record.get("lost") or [each for each in [result.get("detail", "")] if "outputs are lost" in each]:
            raise NotFoundError(f"job {self.id} made outputs that cannot be fetched: {'; '.join(lost)}")
        if record["spec"]["download"] and not (names or result.get("missing")):
            log.warning("job %s has no outputs: %s", self.id, result.get("detail"))
        return names

    def retry(self) -> dict[str, Any]:
        """Queue a failed or cancelled job again, and return `info()`. It keeps its id, and goes on from its checkpoint.

        Raises:
            RefusedError: It has not ended, or has succeeded, or follows a job that has not been retried.
        """
        self._api.link.require(LONG_JOBS, "run a job again")
        return self._api.call("POST", "jobs", self.id, "retry")

    def cancel(self) -> dict[str, Any]:
        """Stop the job, or take it out of the queue, and give `info()`. A job that has a result keeps it."""
        return self._api.call("POST", "jobs", self.id, "cancel")

    def delete(self) -> None:
        """Remove a finished job and its files from the tracker. Raises RefusedError if it has not finished."""
        self._api.call("DELETE", "jobs", self.id)
