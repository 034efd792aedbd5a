"""A submitted job as the holder of a lease."""

import asyncio
import codecs
import json
from pathlib import PurePath

from ....common import limits
from ....common.errors import FleetError
from ....common.net.endpoint import Endpoint
from ....common.system.programs import NOEXEC, signal_name
from ....common.tasks import settle
from ....common.units import format_size
from ....common.wire import jobs
from ....common.wire.control import Profile
from ....common.wire.jobs import AttemptReport, JobResult, JobSpec
from ....common.wire.lease import Ended, Start
from ....common.wire.states import Outcome
from ....common.wire.streams import BYTES
from ...job_talk import Wish
from ...storage.result_spool import ResultSpool
from .. import environments
from ..attaching.attachment import Holder
from ..attaching.attachments import Attachments
from ..device import Device
from ..program import Program
from .checkpoints import CheckpointSaver, not_saved
from .session_talk import SessionTalk

_DELIVERY_SECONDS = 60
_FOR_GUESTS_TOO = jobs.ID_VARIABLE, jobs.ATTEMPT_VARIABLE
_SMALL_SHARE = 0.25  # of a full disk; a job that takes less than this is not what filled it


class JobHolder(Holder):
    """Runs the job's command between the session's unpacking and its packing.

    What is printed goes to the spool, as one line of JSON for each piece.
    """

    protocol = jobs.PROTOCOL

    def __init__(
        self, spec: JobSpec, spool: ResultSpool, endpoint: Endpoint, device: Device, attachments: Attachments
    ) -> None:
        variables = {name: value for name, value in spec.command.env.items() if name in _FOR_GUESTS_TOO}
        self.start = Start(threads=spec.threads, env=variables or None)
        self.result = asyncio.Future[AttemptReport]()
        self.delivery: asyncio.Task[None] | None = None
        self.talk = SessionTalk()
        self.saver = CheckpointSaver(endpoint, spool, self.talk, self.note) if spec.checkpoint else None
        self._spool = spool
        self._spec = spec
        self._device = device
        self._work_dir = device.work_dir
        self._attachments = attachments
        self._program = Program(spec.command.as_request())
        self._stopping: asyncio.Task[None] | None = None
        self._has_begun = False
        self._logged = 0
        self._log_note = ""
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("surrogateescape") for stream in ("stdout", "stderr")}

    def begin(self, profile: Profile) -> None:
        self._has_begun = True
        self._attachments.first.tasks.start(self._work())

    async def wind_down(self) -> bool:
        if self._attachments.setting_up:  # so there is nothing to save
            return False
        self._stopping = asyncio.create_task(self._program.terminate())
        await self._stopping
        await self._device.process.await_end_of_serving()
        return True

    async def _work(self) -> None:
        await self.talk.await_unpacked()
        if failure := await self._set_up_environment():
            return await self.talk.finish(Wish(result=failure, wants_outputs=False))
        if self.saver and self._spec.checkpoint and not self._attachments.lease.cause:
            self._program.guarded_folder = str(PurePath(self._attachments.folders[0], self._spec.checkpoint))
            self.saver.start(self._spec.checkpoint_every, lambda: self._program.is_ending)
        try:
            result = None if self._attachments.lease.cause else await self._run()
        except (FleetError, OSError) as error:
            result = JobResult(Outcome.ERROR, str(error))
        finally:
            self._program.close()
        if self.saver and result:
            await self.saver.stop(self._program.why_cut_short, has_failed=result.returncode != 0)
        will_resume = self.saver and self._was_displaced(self._attachments.lease.cause)
        return await self.talk.finish(result and Wish(result=result, wants_outputs=not will_resume))

    async def _set_up_environment(self) -> JobResult | None:
        """Returns the job's result if that fails. Another attempt would fail in the same way."""

        async def log(data: bytes) -> None:
            self.forward("stderr", data)

        try:
            if self._spec.environment:
                await environments.set_up(self._device, self._attachments, self._spec.environment, log)
        except FleetError as error:
            return JobResult(Outcome.ERROR, error.message)
        return None

    def _was_displaced(self, cause: Ended | None) -> bool:
        is_evicted = self._device.eviction and cause and cause.outcome is Outcome.STOPPED
        return bool(is_evicted or self._attachments.lease.is_drained_out)

    async def _run(self) -> JobResult:
        async def log(kind: int, data: bytes) -> None:
            self.forward("stdout" if kind == BYTES else "stderr", data)

        program = self._program
        opened = await program.start(self._device.process, self._attachments)
        if self._attachments.lease.cause:  # it ended while the command started, too soon to stop it
            return JobResult(Outcome.REVOKED, "the job was stopped")
        program.pass_output_to(log)
        await program.end_input()
        try:
            finished = await program.wait()
        except ConnectionError:
            return JobResult(Outcome.CRASHED, await program.why_lost())
        if self._stopping:  # a shell dies of SIGTERM at once, while its programs may still be saving their work
            await asyncio.shield(self._stopping)
        await program.drain_output(finished.note)
        code = finished.returncode
        if opened.failure.endswith(NOEXEC):  # which is this device's fault
            return JobResult(Outcome.LOST, f"fleetrpc: {opened.failure}", code)
        if program.has_timed_out:
            return JobResult(
                Outcome.TIMEOUT, f"the command passed its limit of {program.command.timeout:g} s (--timeout)"
            )
        if code < 0:
            return JobResult(
                Outcome.EXITED, f"the command was killed by {signal_name(-code)} on {self._device.profile.name}", code
            )
        return JobResult(Outcome.EXITED, f"the command exited with code {code}", code)

    def forward(self, stream: str, data: bytes) -> None:
        self._log(stream, self._decoders[stream].decode(data))

    def note(self, text: str) -> None:
        self._log("stderr", f"fleetrpc: {text}\n")

    def finish(self, ended: Ended) -> None:
        for stream, decoder in self._decoders.items():
            self._log(stream, decoder.decode(b"", final=True))
        if self._spec.console_log and (console := self._attachments.board.console) and console.port.last_trouble:
            self.note(f"console.log may lack something: for a time, {console.port.last_trouble.partition(';')[0]}")
        if self.saver:
            self.saver.cancel()
        self._spool.take_back(packed := self.talk.close())
        outcome, detail = ended.outcome, ended.detail + self._log_note
        if self.saver and self.saver.last_trouble:
            detail += f"; {not_saved(self.saver.last_trouble)}"
        if outcome is Outcome.UNFIT or (not self._has_begun and outcome not in (Outcome.REVOKED, Outcome.ERROR)):
            report = AttemptReport(Outcome.LOST, detail, never_started=True)
        elif outcome.meaning.is_devices_fault:
            report = AttemptReport(Outcome.LOST, detail, ended.returncode)
        elif outcome is Outcome.EXITED and ended.returncode and (trouble := self._trouble_not_of_its_making()):
            report = AttemptReport(Outcome.LOST, f"{detail}, while {trouble}", ended.returncode)
        else:
            report = AttemptReport(outcome, detail, ended.returncode)
        report.missing = [each for place, each in enumerate(self._spec.download) if place in packed.missing] or None
        report.environment = (environment := self._attachments.lease.environment) and environment.resolved
        report.kept, report.lost = packed.kept, packed.lost
        report.was_displaced = self._was_displaced(ended) or None
        settle(self.result, report)

    async def wait_until_quiet(self) -> None:
        if self.delivery:
            await asyncio.wait([self.delivery], timeout=_DELIVERY_SECONDS)

    def _trouble_not_of_its_making(self) -> str | None:
        trouble = self._work_dir.trouble()
        return trouble if trouble and self._work_dir.share_of_disk() < _SMALL_SHARE else None

    def _log(self, stream: str, text: str) -> None:
        if not text or self._logged > limits.JOB_LOG_BYTES:
            return
        line = _line(stream, text)
        self._logged += len(line)
        if self._logged > limits.JOB_LOG_BYTES:
            line = _line("stderr", f"\nfleetrpc: the log stops at its limit of {format_size(limits.JOB_LOG_BYTES)}\n")
        try:
            with self._spool.log.open("a") as log:
                log.write(line)
        except OSError as error:  # a full disk may have cut the line, so nothing can follow it
            self._logged = limits.JOB_LOG_BYTES + 1
            self._log_note = f"; the worker could not write all of its log: {error.strerror}"


def _line(stream: str, text: str) -> str:
    return json.dumps({"stream": stream, "text": text}) + "\n"
