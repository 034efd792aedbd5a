"""A submitted job as the holder of a lease."""

import asyncio
import codecs
import json

from ....common import limits
from ....common.tasks import settle
from ....common.units import format_size
from ....common.wire import jobs
from ....common.wire.control import Profile
from ....common.wire.jobs import AttemptReport
from ....common.wire.lease import Ended, Start
from ....common.wire.states import Outcome
from ...storage.result_spool import ResultSpool
from ...storage.work_dir import WorkDir
from ..attaching.attachment import Holder

_DELIVERY_SECONDS = 60
_SMALL_SHARE = 0.25  # of a full disk; a job that takes less than this is not what filled it


class JobHolder(Holder):
    """What the session prints goes to the spool, as one line of JSON for each piece."""

    protocol = jobs.PROTOCOL

    def __init__(self, spool: ResultSpool, work_dir: WorkDir, threads: int | None) -> None:
        self.start = Start(threads=threads)
        self.result = asyncio.Future[AttemptReport]()
        self.delivery: asyncio.Task[None] | None = None
        self._spool = spool
        self._work_dir = work_dir
        self._has_begun = False
        self._logged = 0
        self._log_note = ""
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("surrogateescape") for stream in ("stdout", "stderr")}

    def begin(self, profile: Profile) -> None:
        self._has_begun = True

    def forward(self, stream: str, data: bytes) -> None:
        self._log(stream, self._decoders[stream].decode(data))

    def finish(self, ended: Ended) -> None:
        for stream, decoder in self._decoders.items():
            self._log(stream, decoder.decode(b"", final=True))
        self._spool.take_back()
        outcome, detail = ended.outcome, ended.detail + self._log_note
        if outcome is Outcome.UNFIT or (not self._has_begun and outcome not in (Outcome.REVOKED, Outcome.ERROR)):
            report = AttemptReport(Outcome.LOST, detail, never_started=True)
        elif outcome.meaning.is_devices_fault:
            report = AttemptReport(Outcome.LOST, detail, ended.returncode)
        elif outcome is Outcome.EXITED and ended.returncode and (trouble := self._trouble_not_of_its_making()):
            report = AttemptReport(Outcome.LOST, f"{detail}, while {trouble}", ended.returncode)
        else:
            report = AttemptReport(outcome, detail, ended.returncode)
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
