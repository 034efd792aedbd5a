"""The routes by which workers fetch jobs, save their checkpoints, and report them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from ...common import limits
from ...common.errors import LimitError, NotFoundError
from ...common.files.manifest import Manifest
from ...common.units import format_size
from ...common.wire.jobs import AttemptReport
from ...common.wire.schema import from_plain, to_plain
from ..auth.access import CALLER
from ..fleet import Fleet
from ..jobs.checkpoints import sender_of
from ..jobs.dispatcher import JobDispatcher
from ..jobs.records import JobRecord
from ..jobs.store import JobStore
from .archives import TAR, archive_response, stream_response
from .file_api import FileApi, FileDigests
from .outputs import Outputs
from .queries import body_of, number, read_bytes, read_json
from .shapes import NothingShape


@dataclass
class LogSizeShape:
    size: int


class AttemptApi:
    """`announce` is given the id of a job whose log has grown."""

    def __init__(
        self,
        fleet: Fleet,
        dispatcher: JobDispatcher,
        store: JobStore,
        outputs: Outputs,
        announce: Callable[[str], None],
    ) -> None:
        self.checkpoint_files = FileApi(dispatcher.inputs, store, lambda request: sender_of(self._attempted(request)))
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._store = store
        self._inputs = dispatcher.inputs
        self._outputs = outputs
        self._announce = announce

    async def send_inputs(self, request: web.Request) -> web.StreamResponse:
        job_id = self._attempted(request).id
        with await asyncio.to_thread(self._inputs.open, job_id) as archive:
            return await archive_response(request, archive, self._store.inputs(job_id), self._store.bounds.size)

    async def send_manifest(self, request: web.Request) -> web.Response:
        manifest = await asyncio.to_thread(self._inputs.manifest, self._attempted(request).id)
        return web.json_response(to_plain(manifest))

    async def send_files(self, request: web.Request, body: FileDigests) -> web.StreamResponse:
        job_id = self._attempted(request).id
        with await asyncio.to_thread(self._inputs.open_files, job_id, body.digests) as files:
            return await stream_response(request, files, {"Content-Type": "application/octet-stream"})

    async def send_earlier_outputs(self, request: web.Request) -> web.StreamResponse:
        if (job_id := request.match_info["id"]) not in (self._attempted(request).spec.after or ()):
            raise NotFoundError(f"the job does not follow {job_id[:80]!r}")
        return await self._outputs.response(request, await self._dispatcher.get(job_id))

    async def send_checkpoint(self, request: web.Request) -> web.StreamResponse:
        async with self._dispatcher.checkpoints.reading(self._attempted(request)) as archive:
            return await stream_response(request, archive, {"Content-Type": TAR})

    async def take_checkpoint(self, request: web.Request) -> NothingShape:
        self._attempted(request)
        manifest = from_plain(Manifest, await read_json(body_of(request), limits.MANIFEST_BYTES))
        await self._dispatcher.save_checkpoint(request.match_info["lease"], int(number(request, "number", 0)), manifest)
        return NothingShape()

    async def take_log(self, request: web.Request) -> LogSizeShape:
        job = self._attempted(request)
        piece = await read_bytes(body_of(request), limits.MIB)
        path = self._store.log(job.id, len(job.attempts))
        offset = int(number(request, "offset", 0))
        size = await asyncio.to_thread(self._store.extend_log, path, offset, piece)
        self._announce(job.id)
        return LogSizeShape(size)

    async def take_outputs(self, request: web.Request) -> NothingShape:
        job = self._attempted(request)
        path = self._store.outputs(job.id, len(job.attempts))
        size = request.content_length or 0
        try:
            self._store.check_disk(size)
            # Its worker has checked the size against the limit as it stood when the attempt began.
            await self._store.receive(
                body_of(request), path, lambda so_far: self._store.check_size(so_far) if so_far > size else None
            )
        except LimitError as error:
            self._dispatcher.note_obstacle(job, f"its {format_size(size)} of outputs wait on the worker: {error}")
            raise
        return NothingShape()

    async def take_result(self, request: web.Request) -> NothingShape:
        self._attempted(request)
        result = from_plain(AttemptReport, await read_json(body_of(request)))  # a newer worker may say more
        await self._dispatcher.report(request.match_info["lease"], result)
        return NothingShape()

    def _attempted(self, request: web.Request) -> JobRecord:
        job = self._dispatcher.attempted_as(request.match_info["lease"])
        worker = self._fleet.workers.get(job.attempts[-1].worker)
        request[CALLER].check_may_use(worker.profile.key if worker else job.key)
        return job
