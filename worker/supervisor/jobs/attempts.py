"""Attempts at submitted jobs: fetch the inputs, spend a lease, and deliver the result however long that takes."""

import asyncio
import contextlib
import io
import logging
import os
import shutil

from ....common import limits
from ....common.errors import AuthError, ConfigError, FleetError, LimitError, NotFoundError, UnreachableError
from ....common.net.endpoint import Endpoint
from ....common.retry import retrying
from ....common.tasks import Tasks
from ....common.wire.jobs import AttemptReport, RunJob, SendKept, check_id
from ....common.wire.lease import DATA_CHANNEL, LEASE_CHANNEL
from ....common.wire.parts import PartKind
from ....common.wire.schema import to_plain
from ....common.wire.states import Outcome
from ...job_talk import JobPlan, Snapshot
from ...storage.cache import Cache
from ...storage.result_spool import ResultSpool
from ...storage.work_dir import WorkDir
from ..attaching.attachment import Attachment
from ..attaching.attachments import Attachments
from ..board.console import Console
from ..device import Device
from ..lease.machine import LeaseEvent
from ..lease.policy import JOB_THAT_MOVES_ON
from .checkpoints import not_saved, send_snapshot
from .holder import JobHolder
from .inputs import fetch_inputs
from .kept import KeptOutputs

log = logging.getLogger("fleetrpc")

_LOG_SECONDS = 0.5
_LOG_PIECE_BYTES = 128 * limits.KIB
_LONGEST_PAUSE_SECONDS = 60.0  # for a tracker that has no room
_LAST_DELIVERY_SECONDS = 5.0
_REVIEW_SECONDS = 3600.0


class Jobs:
    def __init__(self, work_dir: WorkDir, endpoint: Endpoint, cache: Cache) -> None:
        self._folder = work_dir.path / "jobs"
        self._endpoint = endpoint
        self._cache = cache
        self._kept = KeptOutputs(work_dir.path / "kept-outputs", endpoint)
        self._tasks = Tasks()
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._logs_sent: dict[str, int] = {}
        for left in self._folder.glob("*"):
            spool = ResultSpool(left)
            result = spool.result() or AttemptReport(Outcome.LOST, "the worker was restarted while the job ran")
            self._attempts[left.name] = self._tasks.start(self._deliver(spool, result, spool.last_snapshot()))
        self._tasks.start(self._keep_reviewing())

    @property
    def attempts(self) -> list[str]:
        return list(self._attempts)

    def run(self, order: RunJob, device: Device, attachments: Attachments) -> None:
        attachment, console = attachments.first, attachments.board.console
        try:
            check_id(order.lease)
            attachment.open(order.user, LEASE_CHANNEL, DATA_CHANNEL, event=LeaseEvent.JOB_ACCEPTED)
        except FleetError:
            return  # the tracker sees that we do not have it
        spool = ResultSpool(self._folder / order.lease)
        holder = JobHolder(order.spec, spool, self._endpoint, device, attachments)
        if order.spec.checkpoint and device.eviction:
            attachments.lease.policy = JOB_THAT_MOVES_ON
        attachment.attach(holder=holder)
        attachment.tasks.start(self._prepare(order, spool, holder, attachment))
        if order.spec.console_log and console:
            attachment.tasks.start(_log_console(console, spool))
        holder.delivery = self._tasks.start(self._follow_and_deliver(spool, holder))
        self._attempts[order.lease] = holder.delivery

    def send_kept(self, order: SendKept) -> None:
        self._tasks.start(self._kept.send(order))

    def review_kept(self) -> None:
        self._tasks.start(self._review())

    async def close(self, *, will_return: bool) -> None:
        """Give results a last moment, which is longer if there will be no next start to deliver them."""
        if self._attempts:
            seconds = _LAST_DELIVERY_SECONDS if will_return else limits.SAVING_SECONDS
            await asyncio.wait(self._attempts.values(), timeout=seconds)
        await self._tasks.close()

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            await self._review()

    async def _review(self) -> None:
        with contextlib.suppress(FleetError, OSError):  # the next time will do
            await self._kept.review(self.attempts)

    async def _prepare(self, order: RunJob, spool: ResultSpool, holder: JobHolder, attachment: Attachment) -> None:
        try:
            if order.spec.console_log and attachment.lease.parts and attachment.lease.parts.kind is PartKind.COMPANION:
                raise NotFoundError("--console-log needs the worker with the console; submit the job to the companion")
            spool.folder.mkdir(parents=True, exist_ok=True)
            archives = await fetch_inputs(self._endpoint, order, spool, self._cache if order.spec.cache else None)
            data = holder.talk.open(JobPlan(order, archives, self._kept.size), spool)
        except NotFoundError as error:
            attachment.end_lease(Outcome.ERROR, f"the worker could not fetch the job: {error}")
            return
        except (FleetError, OSError) as error:
            attachment.end_lease(Outcome.UNFIT, f"the worker could not fetch the job: {error}")
            return
        attachment.attach(data=data)

    async def _follow_and_deliver(self, spool: ResultSpool, holder: JobHolder) -> None:
        while not (await asyncio.wait([holder.result], timeout=_LOG_SECONDS))[0]:
            with contextlib.suppress(FleetError, OSError):
                await self._send_log(spool)
        result, snapshot = holder.result.result(), holder.saver and holder.saver.last
        try:
            await asyncio.to_thread(spool.save_result, result, snapshot)
        except OSError as error:
            log.warning("the result of %s is only in memory: %s", spool.folder.name, error)
        await self._deliver(spool, result, snapshot)

    async def _deliver(self, spool: ResultSpool, result: AttemptReport, snapshot: Snapshot | None) -> None:
        attempt = spool.folder.name
        has_sent_outputs = False

        async def send() -> None:
            nonlocal has_sent_outputs, result, snapshot
            self._logs_sent.pop(attempt, None)  # a tracker that lost its power may have less than it said
            try:
                if snapshot:
                    result.detail += await self._send_last(spool, snapshot)
                    snapshot = None
                if result.kept:
                    await asyncio.to_thread(self._kept.take_from, spool)
                await self._send_log(spool)
                if spool.outputs.exists() and not has_sent_outputs:
                    with spool.outputs.open("rb") as outputs:
                        await self._endpoint.upload("PUT", f"attempts/{attempt}/outputs", outputs)
                    has_sent_outputs = True
            except OSError as error:
                result = AttemptReport(Outcome.LOST, f"the worker cannot read the job's log or outputs: {error}")
            await self._endpoint.json("POST", f"attempts/{attempt}/result", json=to_plain(result))

        try:
            await retrying(
                lambda: retrying(send, UnreachableError), (LimitError, AuthError), longest_pause=_LONGEST_PAUSE_SECONDS
            )
        except FleetError as error:  # as a rule, it was given up for lost, and has run elsewhere
            log.warning("the tracker does not want the result of %s: %s", attempt, error)
        await asyncio.to_thread(shutil.rmtree, spool.folder, ignore_errors=True)
        self._logs_sent.pop(attempt, None)
        del self._attempts[attempt]
        if result.kept:
            await self._review()

    async def _send_last(self, spool: ResultSpool, snapshot: Snapshot) -> str:
        """Returns what the result must add if it is refused. Waiting for room would hold up the next attempt."""
        try:
            await send_snapshot(self._endpoint, spool, snapshot)
        except (LimitError, NotFoundError, ConfigError, OSError) as error:
            return f"; {not_saved(error)}"
        return ""

    async def _send_log(self, spool: ResultSpool) -> None:
        """Send what is new in the log. The tracker answers each piece with how much of the log it has."""
        attempt = spool.folder.name
        with contextlib.suppress(FileNotFoundError), spool.log.open("rb") as file:
            while (offset := self._logs_sent.get(attempt, 0)) < os.fstat(file.fileno()).st_size:
                piece = os.pread(file.fileno(), _LOG_PIECE_BYTES, offset)
                answer = await self._endpoint.upload(
                    "PUT", f"attempts/{attempt}/log?offset={offset}", io.BytesIO(piece)
                )
                self._logs_sent[attempt] = answer["size"]


async def _log_console(console: Console, spool: ResultSpool) -> None:
    size = 0
    with contextlib.suppress(OSError):  # on a full disk, the job's own outputs fail too
        async for piece in console.follow(history=True):
            size += len(piece)
            is_full = size > limits.JOB_LOG_BYTES
            with spool.console.open("ab") as log:
                log.write(b"\n[fleetrpc: the console's log stops at its limit]\n" if is_full else piece)
            if is_full:
                return
