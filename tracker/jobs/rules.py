"""What must happen next to unfinished jobs. No I/O and no clock: events go in, and instructions come out.

- Whether an attempt is alive is its worker's to say: it lists the attempts that it runs or has yet to report.
  Only a worker that stays away loses them by default.
- An attempt that never started is taken back, and does not count against the job's retries.
- A job that is cancelled while it runs has its result at once, but is *closing* until its worker has delivered the
  end of its log and its outputs.
- A job that follows others is *held back*, outside the queue, until they have all succeeded. It ends if one does not.
- Only a job's present attempt can save its checkpoint, and only a later one than it has saved before. An attempt that
  was given up for lost may still run behind a partition, but it cannot put the checkpoint back.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...common.wire.jobs import JobResult
from ...common.wire.states import JobState, Outcome
from .records import Attempt, JobRecord

_LONGEST_DELAY_SECONDS = 300
_LONGEST_REASON = 1000  # characters, which a long chain of jobs would pass


class WorkerReport(NamedTuple):
    """What a connected worker last said."""

    run: str
    lease: str | None
    attempts: Collection[str]


@dataclass
class Enqueue:
    job: JobRecord
    avoid: list[str]
    delay: float = 0
    ready_since: float = 0  # when the last job that it follows ended


@dataclass
class RevokeLease:
    worker: str
    lease: str
    reason: str


@dataclass
class TakeBack:
    lease: str


@dataclass
class MarkLost:
    lease: str
    why: str


@dataclass
class LookAtEarlier:
    """Read the jobs that this one follows, and pass them to `earlier_jobs_read`."""

    job: JobRecord


@dataclass
class GiveResult:
    job: JobRecord
    result: JobResult


@dataclass
class Announce:
    job: JobRecord


@dataclass
class StartAbsenceTimer:
    worker: str


@dataclass
class StopAbsenceTimer:
    worker: str


Instruction = (
    Enqueue
    | RevokeLease
    | TakeBack
    | MarkLost
    | LookAtEarlier
    | GiveResult
    | Announce
    | StartAbsenceTimer
    | StopAbsenceTimer
)


def why_it_cannot_follow(job_id: str, earlier: JobRecord | None) -> str | None:
    """Says why a job can never follow this one, if it cannot."""
    if not earlier:
        return f"job {job_id}, which it follows, has been deleted"
    if earlier.result and earlier.state != JobState.SUCCEEDED:
        what = "was cancelled" if earlier.state == JobState.CANCELLED else "failed"
        return f"job {job_id}, which it follows, {what}: {earlier.result.detail}"[:_LONGEST_REASON]
    if earlier.lost:
        return f"job {job_id}, which it follows, lost outputs: {earlier.lost[0]}"[:_LONGEST_REASON]
    return None


class JobRules:
    def __init__(self) -> None:
        self.unfinished: dict[str, JobRecord] = {}
        self.closing: dict[str, JobRecord] = {}
        self.obstacles: dict[str, str] = {}  # why each of these jobs does not get on
        self._held_back: dict[str, JobRecord] = {}
        self._followers: dict[str, set[str]] = {}  # the unfinished ones, by the job that they follow
        self._job_ids: dict[str, str] = {}  # by the lease of a running or closing attempt
        self._leases_on: dict[str, set[str]] = {}
        self._absent: set[str] = set()
        self._failed_starts: dict[str, list[str]] = {}  # the workers, by job

    def attempted_as(self, lease: str) -> JobRecord | None:
        job_id = self._job_ids.get(lease, "")
        return self.unfinished.get(job_id) or self.closing.get(job_id)

    def job_stored(self, job: JobRecord) -> list[Instruction]:
        former = self.unfinished.pop(job.id, None)
        if former and former.running:
            self._forget_attempt(former.running)
        instructions: list[Instruction] = []
        if job.result and job.is_closing:
            self.closing[job.id] = job
            instructions.append(RevokeLease(job.attempts[-1].worker, job.attempts[-1].lease, job.result.detail))
        if job.result:
            self._failed_starts.pop(job.id, None)
        else:
            self.unfinished[job.id] = job
        if job.running or job.is_closing:
            self._job_ids[job.attempts[-1].lease] = job.id
            self._leases_on.setdefault(job.attempts[-1].worker, set()).add(job.attempts[-1].lease)
        self._note_what_it_follows(job)
        if job.id in self._held_back:
            instructions.append(LookAtEarlier(job))
        elif job.state == JobState.QUEUED:
            instructions.append(self.requeue(job))
        if job.result:
            followers = [self._held_back[each] for each in self.followers_of(job.id) if each in self._held_back]
            is_bad_news = job.state != JobState.SUCCEEDED
            instructions += [LookAtEarlier(each) for each in followers if is_bad_news or not self.awaited_by(each)]
        if job.state != JobState.QUEUED or job.id not in self._failed_starts:
            self.obstacles.pop(job.id, None)
        return [*instructions, Announce(job)]

    def _note_what_it_follows(self, job: JobRecord) -> None:
        self._held_back.pop(job.id, None)
        if job.spec.after and job.state == JobState.QUEUED and not job.attempts:
            self._held_back[job.id] = job
        for earlier in job.spec.after or ():
            followers = self._followers.pop(earlier, set[str]()) - {job.id}
            if followers := followers if job.result else followers | {job.id}:
                self._followers[earlier] = followers

    def followers_of(self, job_id: str) -> list[str]:
        return sorted(self._followers.get(job_id, ()))

    @property
    def followed(self) -> Collection[str]:
        """The jobs whose outputs are still needed."""
        return self._followers.keys()

    def awaited_by(self, job: JobRecord) -> list[str]:
        return [each for each in job.spec.after or () if each in self.unfinished]

    def earlier_jobs_read(self, job: JobRecord, earlier: Mapping[str, JobRecord | None]) -> list[Instruction]:
        if self._held_back.get(job.id) is not job:
            return []
        for job_id, record in earlier.items():
            if why := why_it_cannot_follow(job_id, record):
                return [GiveResult(job, JobResult(Outcome.ERROR, why))]
        ends = [record.ended for record in earlier.values() if record and record.ended]
        if len(ends) < len(earlier):
            return []
        del self._held_back[job.id]
        return [replace(self.requeue(job), ready_since=max(ends))]

    def is_later_checkpoint(self, job: JobRecord, number: int) -> bool:
        """Whether the snapshot with this number, of the job's present attempt, is to replace its checkpoint."""
        return not job.checkpoint or (len(job.attempts), number) > (job.checkpoint.attempt, job.checkpoint.number)

    def start_failed(self, job: JobRecord, worker: str, why: str) -> None:
        self._failed_starts.setdefault(job.id, []).append(worker)
        self.obstacles[job.id] = why

    def requeue(self, job: JobRecord) -> Enqueue:
        """Queue a job again. One that keeps failing to start on a worker is delayed, so as not to keep that busy."""
        failed = self._failed_starts.get(job.id, [])
        repeats = failed.count(failed[-1]) - 1 if failed else 0
        delay = min(2 ** (repeats - 1), _LONGEST_DELAY_SECONDS) if repeats else 0
        return Enqueue(job, sorted({*failed, *(attempt.worker for attempt in job.attempts)}), delay)

    def closed(self, job_id: str) -> list[Instruction]:
        """Note that nothing more will come of a closing job."""
        if not (job := self.closing.pop(job_id, None)):
            return []
        self.obstacles.pop(job_id, None)
        self._forget_attempt(job.attempts[-1])
        return [Announce(job)]

    def worker_left(self, name: str) -> list[Instruction]:
        if name in self._absent or name not in self._leases_on:
            return []
        self._absent.add(name)
        return [StartAbsenceTimer(name)]

    def worker_stayed_away(self, name: str, seconds: float) -> list[Instruction]:
        self._absent.discard(name)
        why = f"the worker was away for {seconds:g} s"
        return [each for lease in sorted(self._leases_on.get(name, ())) for each in self._give_up(MarkLost(lease, why))]

    def worker_reported(self, name: str, report: WorkerReport) -> list[Instruction]:
        instructions: list[Instruction] = []
        if name in self._absent:
            self._absent.remove(name)
            instructions.append(StopAbsenceTimer(name))
        expected = self._leases_on.get(name, set())
        if report.lease and report.lease in report.attempts and self._job_ids.get(report.lease) not in self.unfinished:
            instructions.append(RevokeLease(name, report.lease, "the job was cancelled, or given up for lost"))
        for lease in [each for each in expected if each not in report.attempts and each != report.lease]:
            job = self.attempted_as(lease)
            # A process forgets no attempt, so if it is the same process, this one never began.
            is_same_process = job and job.attempts[-1].run == report.run
            why = "the worker came back without the job"
            instructions += self._give_up(TakeBack(lease) if is_same_process else MarkLost(lease, why))
        return instructions

    def _give_up(self, instruction: TakeBack | MarkLost) -> list[Instruction]:
        job_id = self._job_ids[instruction.lease]
        return self.closed(job_id) if job_id in self.closing else [instruction]

    def _forget_attempt(self, attempt: Attempt) -> None:
        del self._job_ids[attempt.lease]
        self._leases_on[attempt.worker].remove(attempt.lease)
        if not self._leases_on[attempt.worker]:
            del self._leases_on[attempt.worker]
