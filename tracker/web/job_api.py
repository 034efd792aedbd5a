"""The routes by which jobs are submitted, followed and ended."""

import asyncio
import contextlib
import json
import secrets
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import BodyPartReader, web

from ...common import limits
from ...common.backports import timeout
from ...common.errors import ConfigError, FleetError, NotFoundError, ProtocolError, RefusedError
from ...common.files.manifest import Manifest
from ...common.wire.jobs import JobResult, JobSpec, check_id
from ...common.wire.schema import from_options, from_plain
from ...common.wire.states import JobState, Outcome
from ..auth.access import CALLER, TokenHolder
from ..fleet import Fleet
from ..jobs.compat import Segments
from ..jobs.dispatcher import JobDispatcher, selector_for
from ..jobs.inputs import Submitted
from ..jobs.logs import read_log
from ..jobs.records import JobRecord, without_values
from ..jobs.store import JobStore, job_of
from .archives import TAR, stream_response
from .attempt_api import AttemptApi
from .file_api import FileApi
from .job_shapes import CancelledShape, JobShape, LogPageShape, job_shape
from .outputs import PARTS, Outputs
from .queries import Page, choices, limit_stalls_of_answer, number, read_body, read_json, unless_stalled
from .shapes import NothingShape
from .stored_lists import JOBS

_LONGEST_WAIT_SECONDS = 20
_PART_BYTES = limits.MIB
_FORM_ERRORS = ValueError, RuntimeError, AssertionError  # aiohttp raises each of them for some broken form


@dataclass
class Submission:
    spec: JobSpec
    id: str | None = None
    user: str = ""


@dataclass
class JobIds:
    ids: list[str] | None = None


class JobApi:
    def __init__(self, fleet: Fleet, dispatcher: JobDispatcher, store: JobStore) -> None:
        self.files = FileApi(dispatcher.inputs, store, lambda request: request[CALLER].name)
        self.outputs_of_jobs = Outputs(fleet, dispatcher, store)
        self.attempts = AttemptApi(fleet, dispatcher, store, self.outputs_of_jobs, self._announce)
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._store = store
        self._inputs = dispatcher.inputs
        self._submitting = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._job_changes = weakref.WeakValueDictionary[str, asyncio.Event]()
        dispatcher.on_job.append(lambda job: self._announce(job.id))

    async def submit(self, request: web.Request) -> JobShape:
        """The same id again gives the same job, so a client that got no answer can safely ask again."""
        submission, inputs = await _read_submission(request)
        job_id = submission.id or secrets.token_hex(6)
        user = request[CALLER].user(submission.user)
        sender = request[CALLER].name
        check_id(job_id)
        request[CALLER].check_may_ask([submission.spec.selector])
        async with self._submitting.setdefault(job_id, asyncio.Lock()):
            if not (job := await self._store.find(job_id)):
                job = await self._accept(request[CALLER], job_id, user, submission.spec, inputs)
            elif not (_is_same(job, user, submission.spec) and await self._inputs.are_those_of(job, sender, inputs)):
                raise RefusedError(f"another job already has the id {job_id!r}")
        return job_shape(self._dispatcher, job)

    async def page(self, request: web.Request) -> Page[JobShape]:
        choices(request, "state", tuple(JobState))
        return await JOBS.page(request, self._store.database, lambda row: job_shape(self._dispatcher, job_of(row)))

    async def counts(self, request: web.Request) -> dict[str, int]:
        source, values = JOBS.source(request)
        statement = f"SELECT state, count(*) {source} GROUP BY state"
        found = await self._store.database.read(lambda connection: connection.execute(statement, values).fetchall())
        return {state.value: 0 for state in JobState} | dict(found)

    async def show(self, request: web.Request) -> JobShape:
        job = await self._await_end(request.match_info["id"], number(request, "wait", 0))
        return job_shape(self._dispatcher, job)

    async def logs(self, request: web.Request) -> LogPageShape:
        """The job is read before its log, so that an attempt said to be over has nothing more to come."""
        changed = self._next_change(request.match_info["id"])
        page = await self._log_page(request)
        if not (page.entries or page.complete):
            with contextlib.suppress(asyncio.TimeoutError):
                async with timeout(min(number(request, "wait", 0), _LONGEST_WAIT_SECONDS)):
                    await changed.wait()
            page = await self._log_page(request)
        return page

    async def log_file(self, request: web.Request) -> web.StreamResponse:
        job = await self._dispatcher.get(request.match_info["id"])
        path = self._store.log(job.id, int(number(request, "attempt", len(job.attempts) or 1)))
        await self._store.check_files_exist(job)
        limit_stalls_of_answer(request)
        response, offset = web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"}), 0
        await response.prepare(request)
        while (part := await asyncio.to_thread(read_log, path, offset)).entries:
            await response.write(part.as_printed())
            offset = part.end
        return response

    async def outputs(self, request: web.Request) -> web.StreamResponse:
        job = await self._own(request)
        if not job.result:
            hint = ", and `fleetrpc job fetch --checkpoint` gets its checkpoint" if job.checkpoint else ""
            raise RefusedError(f"job {job.id} is still {job.state}; `fleetrpc job wait` waits for it{hint}")
        if not self._dispatcher.is_over(job := await self._await_end(job.id, _LONGEST_WAIT_SECONDS)):
            raise RefusedError(f"job {job.id} is cancelled, but its worker is still delivering its outputs; try again")
        choices(request, "part", PARTS)
        return await self.outputs_of_jobs.response(request, job, request.query.get("part"))

    async def checkpoint(self, request: web.Request) -> web.StreamResponse:
        job = await self._own(request)
        async with self._dispatcher.checkpoints.reading(job) as archive:
            return await stream_response(request, archive, {"Content-Type": TAR})

    async def retry(self, request: web.Request) -> JobShape:
        job = await self._own(request)
        request[CALLER].check_may_ask([job.spec.selector])
        return job_shape(self._dispatcher, await self._dispatcher.retry(job.id))

    async def cancel(self, request: web.Request) -> JobShape:
        job = await self._own(request)
        await self._dispatcher.end(job.id, _cancelled_by(request))
        return job_shape(self._dispatcher, await self._await_end(job.id, _LONGEST_WAIT_SECONDS))

    async def cancel_all(self, request: web.Request, body: JobIds) -> CancelledShape:
        """Cancel the jobs that match. Queued ones go first, or each that stops would let the next begin."""
        if body.ids is None and not any(request.query.values()):
            raise ConfigError("say which jobs to cancel, with ids, key, user, state, tag or search")
        states = choices(request, "state", tuple(JobState)) or tuple(JobState)
        listed = {} if body.ids is None else {"id IN (SELECT value FROM json_each(?))": json.dumps(body.ids)}
        source, values = JOBS.source(request, listed)
        statement = f"SELECT id, user {source} AND ended IS NULL ORDER BY state = '{JobState.RUNNING}', stamp DESC"
        found = await self._store.database.read(lambda connection: connection.execute(statement, values).fetchall())
        own = [job_id for job_id, user in found if request[CALLER].owns(user)]
        result, cancelled = _cancelled_by(request), 0
        for job_id in own:
            with contextlib.suppress(NotFoundError):
                cancelled += (await self._dispatcher.end(job_id, result, states)).result is result
        return CancelledShape(cancelled, of_others=len(found) - len(own))

    async def delete(self, request: web.Request) -> NothingShape:
        async with self._submitting.setdefault(request.match_info["id"], asyncio.Lock()):
            await self._dispatcher.delete((await self._own(request)).id)
        return NothingShape()

    async def _accept(
        self, caller: TokenHolder, job_id: str, user: str, spec: JobSpec, submitted: Submitted | None
    ) -> JobRecord:
        sender = caller.name
        try:
            self._dispatcher.check(user, spec)
            for earlier in spec.after or ():
                caller.check_owns((await self._dispatcher.get(earlier)).user, "job")
            was_sent = isinstance(submitted, Manifest | Segments)  # and has been given its room
            async with self._store.room(is_needed=not was_sent) as take:
                take(0)
                inputs = await self._inputs.accept(job_id, sender, submitted, take) if submitted else None
                key, stamp = self._fleet.worker_counts.key_of(selector_for(spec)), self._fleet.queue.new_stamp()
                return await self._dispatcher.submit(
                    JobRecord(job_id, user, key, stamp, spec, inputs, submitted=time.time())
                )
        except Exception as error:
            await self._store.delete_files({job_id})
            if isinstance(submitted, Manifest | Segments) and not isinstance(error, NotFoundError):  # which is retried
                with contextlib.suppress(FleetError):
                    await self._store.files.withdraw(sender, submitted.sizes)
            raise

    async def _log_page(self, request: web.Request) -> LogPageShape:
        job = await self._dispatcher.get(request.match_info["id"])
        attempt = int(number(request, "attempt", len(job.attempts) or 1))
        offset = int(number(request, "offset", 0))
        await self._store.check_files_exist(job)
        is_last = attempt >= len(job.attempts)
        is_retried = attempt == len(job.attempts) and job.state == JobState.QUEUED
        is_over = self._dispatcher.is_over(job) or not is_last or is_retried
        before, last = (int(number(request, name, 0)) if name in request.query else None for name in ("before", "last"))
        part = await asyncio.to_thread(read_log, self._store.log(job.id, attempt), offset, before, last)
        return LogPageShape(
            attempt=attempt,
            entries=part.entries,
            start=part.start,
            offset=part.end,
            complete=is_over and not part.entries,
            last=bool(job.result) and is_last,
        )

    async def _await_end(self, job_id: str, seconds: float) -> JobRecord:
        """The job once it is over, or as it is after `seconds`."""
        with contextlib.suppress(asyncio.TimeoutError):
            async with timeout(min(seconds, _LONGEST_WAIT_SECONDS)):
                while (changed := self._next_change(job_id)) and not self._dispatcher.is_over(
                    await self._dispatcher.get(job_id)
                ):
                    await changed.wait()
        return await self._dispatcher.get(job_id)

    async def _own(self, request: web.Request) -> JobRecord:
        job = await self._dispatcher.get(request.match_info["id"])
        request[CALLER].check_owns(job.user, "job")
        return job

    def _next_change(self, job_id: str) -> asyncio.Event:
        return self._job_changes.setdefault(job_id, asyncio.Event())

    def _announce(self, job_id: str) -> None:
        if changed := self._job_changes.pop(job_id, None):
            changed.set()


def _is_same(job: JobRecord, user: str, spec: JobSpec) -> bool:
    """Whether a submission repeats this job. Once a job has succeeded, only its variables' names are known."""
    known = [spec, without_values(spec)] if job.state == JobState.SUCCEEDED else [spec]
    return job.user == user and job.spec in known


def _cancelled_by(request: web.Request) -> JobResult:
    return JobResult(Outcome.CANCELLED, f"{request[CALLER].name} cancelled the job")


async def _read_submission(request: web.Request) -> tuple[Submission, Submitted | None]:
    """Read JSON alone, or a form with the parts `job` and one of `inputs`, `manifest` and `segments`."""
    if request.content_type != "multipart/form-data":
        return await read_body(request, Submission, limits.JOB_SPEC_BYTES), None
    try:
        form = await request.multipart()
        submission = await read_json(_chunks(await unless_stalled(form.next()), "job"), limits.JOB_SPEC_BYTES)
        inputs = await unless_stalled(form.next())
    except _FORM_ERRORS as error:
        raise ProtocolError(f"the form cannot be read: {error}") from None
    if isinstance(inputs, BodyPartReader) and inputs.name in ("manifest", "segments"):
        listed = await read_json(_chunks(inputs, inputs.name), limits.MANIFEST_BYTES)
        kind = Manifest if inputs.name == "manifest" else Segments
        return from_options(Submission, submission), from_plain(kind, listed)
    return from_options(Submission, submission), inputs and _chunks(inputs, "inputs")


async def _chunks(part: object, name: str) -> AsyncIterator[bytes]:
    if not (isinstance(part, BodyPartReader) and part.name == name):
        raise ProtocolError("the form must have the part `job`, and then may have `inputs`")
    try:
        while chunk := await unless_stalled(part.read_chunk(_PART_BYTES)):
            yield chunk
    except _FORM_ERRORS as error:
        raise ProtocolError(f"the form cannot be read: {error}") from None
