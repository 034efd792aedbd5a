"""Sends a job's outputs as one archive: those that the tracker has, and then those that wait on its worker.

The latter pass through without being stored. The worker is told to send them, and its request feeds the answer.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from aiohttp import web

from ...common import limits
from ...common.backports import timeout
from ...common.errors import NotFoundError, RefusedError
from ...common.files.archive import end_of_members
from ...common.files.manifest import Span, joined
from ...common.settings.credentials import new_secret
from ...common.tasks import settle
from ...common.wire.jobs import SendKept
from ..fleet import Fleet
from ..jobs.dispatcher import JobDispatcher
from ..jobs.inputs import chunks_of
from ..jobs.records import JobRecord, Kept
from ..jobs.store import JobStore
from .archives import TAR, archive_response
from .queries import body_of, limit_stalls_of_answer
from .shapes import NothingShape

PARTS = "stored", "kept"


@dataclass
class KeptLeases:
    leases: list[str]


class Outputs:
    def __init__(self, fleet: Fleet, dispatcher: JobDispatcher, store: JobStore) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._store = store
        self._expected: dict[str, tuple[asyncio.Future[web.Request], asyncio.Event]] = {}

    async def response(self, request: web.Request, job: JobRecord, part: str | None = None) -> web.StreamResponse:
        """Answers with both parts, or with one. It refuses if it cannot give all that is asked for."""
        path = self._store.outputs(job.id, len(job.attempts))
        has_stored = part != "kept" and path.exists()
        if part != "kept" and not has_stored:
            await self._store.check_files_exist(job)
        if job.kept and part != "stored":
            return await self._with_kept(request, job, job.kept, has_stored=has_stored)
        if not has_stored:
            return web.Response(status=204)
        with path.open("rb") as archive:
            return await archive_response(request, archive, path, self._store.bounds.size)

    async def take_kept(self, request: web.Request) -> NothingShape:
        if not (expected := self._expected.pop(request.match_info["id"], None)):
            raise NotFoundError("nobody is waiting for those outputs")
        arrival, is_over = expected
        settle(arrival, request)
        await is_over.wait()
        return NothingShape()

    async def say_which_are_wanted(self, request: web.Request, body: KeptLeases) -> KeptLeases:
        found = await self._store.kept_as(body.leases)
        return KeptLeases([each.lease for each in found if not self._dispatcher.has_expired(each)])

    async def _with_kept(
        self, request: web.Request, job: JobRecord, kept: Kept, *, has_stored: bool
    ) -> web.StreamResponse:
        with contextlib.ExitStack() as opened:
            first: list[Span] = []
            if has_stored:
                stored = opened.enter_context(self._store.outputs(job.id, len(job.attempts)).open("rb"))
                first.append(Span.of(stored, 0, await asyncio.to_thread(end_of_members, stored)))
            async with self._from_worker(job, kept) as upload:
                limit_stalls_of_answer(request)
                response = web.StreamResponse(headers={"Content-Type": TAR})
                response.content_length = sum(each.size for each in first) + (upload.content_length or 0)
                await response.prepare(request)
                try:
                    for chunks in chunks_of(joined(first)), body_of(upload):
                        async for chunk in chunks:
                            await response.write(chunk)
                except Exception:  # the answer has begun, and only a broken connection can say that it is not whole
                    if request.transport:
                        request.transport.abort()
                return response

    @contextlib.asynccontextmanager
    async def _from_worker(self, job: JobRecord, kept: Kept) -> AsyncGenerator[web.Request]:
        what = f"{kept.files} of job {job.id}"
        until = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(kept.until))
        if why := self._dispatcher.why_gone(kept):
            raise NotFoundError(f"{what} {why}")
        out_of_touch = RefusedError(f"{what} wait on {kept.worker} until {until}, and it is out of touch; try again")
        if not (connection := self._fleet.workers[kept.worker].connection):
            raise out_of_touch
        order = SendKept(new_secret(), kept.lease)
        arrival, is_over = self._expected[order.id] = asyncio.Future[web.Request](), asyncio.Event()
        try:
            connection.send(order)
            try:
                async with timeout(limits.HANDSHAKE_SECONDS):
                    upload = await arrival
            except asyncio.TimeoutError:
                raise out_of_touch from None
            if not upload.content_length:
                raise NotFoundError(f"{what} are missing from the --work-dir of {kept.worker}")
            yield upload
        finally:
            self._expected.pop(order.id, None)
            is_over.set()
