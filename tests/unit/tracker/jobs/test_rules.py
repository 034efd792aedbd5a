from dataclasses import replace

import pytest

from fleetrpc.common.wire.jobs import AttemptReport, Command, JobResult, JobSpec
from fleetrpc.tracker.jobs import rules
from fleetrpc.tracker.jobs.records import Attempt, Checkpoint, JobRecord
from fleetrpc.tracker.jobs.rules import JobRules, WorkerReport

QUEUED = JobRecord("job", "user", "board", 1, JobSpec(Command(["true"]), {"key": "board"}, retries=1))
RUNNING = QUEUED.with_attempt(Attempt("lease", "w1", "run", started=100))
CANCELLED = replace(RUNNING.ended_with(JobResult("cancelled", "why"), 101), is_closing=True)
LOST = AttemptReport("lost")


@pytest.fixture
def table():
    table = JobRules()
    table.job_stored(RUNNING)
    return table


def test_a_lost_attempt_is_retried_elsewhere(table):
    retried = RUNNING.after_attempt(LOST, 101)
    assert table.job_stored(retried) == [rules.Enqueue(retried, avoid=["w1"]), rules.Announce(retried)]
    assert table.attempted_as("lease") is None


def test_a_job_out_of_retries_fails():
    again = RUNNING.after_attempt(LOST, 101).with_attempt(Attempt("second", "w2", "run", 102))
    assert again.after_attempt(LOST, 103).state == "failed"


def test_no_length_is_negative_after_the_clock_was_set_back():
    ended = RUNNING.ended_with(JobResult("exited"), now=50)
    assert ended.attempts[0].ended == ended.ended == 100


def test_an_attempt_that_its_worker_lists_is_left_alone(table):
    assert table.worker_reported("w1", WorkerReport("run", None, ["lease"])) == []


def test_an_attempt_that_never_reached_its_worker_is_taken_back(table):
    assert table.worker_reported("w1", WorkerReport("run", None, [])) == [rules.TakeBack("lease")]


def test_an_attempt_that_a_restarted_worker_lacks_is_lost(table):
    (instruction,) = table.worker_reported("w1", WorkerReport("another run", None, []))
    assert isinstance(instruction, rules.MarkLost)


def test_a_worker_that_returns_in_time_loses_nothing(table):
    assert table.worker_left("w1") == [rules.StartAbsenceTimer("w1")]
    assert table.worker_left("w1") == []
    assert table.worker_reported("w1", WorkerReport("run", "lease", ["lease"])) == [rules.StopAbsenceTimer("w1")]


def test_a_worker_that_stays_away_loses_its_attempts(table):
    table.worker_left("w1")
    assert table.worker_stayed_away("w1", 5) == [rules.MarkLost("lease", "the worker was away for 5 s")]


def test_a_cancelled_job_takes_deliveries_until_it_is_closed(table):
    assert rules.RevokeLease("w1", "lease", "why") in table.job_stored(CANCELLED)
    assert table.attempted_as("lease") == CANCELLED
    table.closed("job")
    assert table.attempted_as("lease") is None


def test_a_cancellation_is_repeated_to_a_worker_that_missed_it(table):
    table.job_stored(CANCELLED)
    (instruction,) = table.worker_reported("w1", WorkerReport("run", "lease", ["lease"]))
    assert isinstance(instruction, rules.RevokeLease)


def test_a_job_that_keeps_failing_to_start_on_one_worker_backs_off(table):
    delays = []
    for _ in range(4):
        table.start_failed(QUEUED, "w1", "no room")
        delays.append(table.requeue(QUEUED).delay)
    assert delays == [0, 1, 2, 4]


def following(*earlier):
    return replace(QUEUED, id="later", spec=replace(QUEUED.spec, after=list(earlier)))


@pytest.mark.parametrize(("checkpoint", "state"), [("ck", "queued"), (None, "failed")])
def test_only_a_job_with_a_checkpoint_goes_on_after_it_was_displaced(checkpoint, state):
    job = replace(RUNNING, spec=replace(QUEUED.spec, checkpoint=checkpoint, retries=0))
    after = job.after_attempt(AttemptReport("revoked", was_displaced=True), 101)
    assert (after.state, after.retries_used) == (state, 0)


def test_a_job_that_is_retried_has_all_its_retries_again():
    failed = RUNNING.after_attempt(LOST, 101).with_attempt(Attempt("2", "w", "run", 102)).after_attempt(LOST, 103)
    again = failed.queued_again(stamp=2, now=104).with_attempt(Attempt("3", "w", "run", 105))
    assert again.after_attempt(LOST, 106).state == "queued"


@pytest.mark.parametrize(("attempt", "number", "is_later"), [(1, 4, True), (1, 5, False), (1, 6, False), (0, 9, True)])
def test_only_a_later_checkpoint_replaces_the_last(table, attempt, number, is_later):
    assert table.is_later_checkpoint(replace(RUNNING, checkpoint=Checkpoint(attempt, number, 0, 1, 1)), 5) == is_later


def test_a_follower_is_queued_only_once_the_earlier_job_has_succeeded(table):
    later = following("job")
    assert table.job_stored(later) == [rules.LookAtEarlier(later), rules.Announce(later)]
    assert table.earlier_jobs_read(later, {"job": RUNNING}) == []
    succeeded = RUNNING.after_attempt(AttemptReport("exited", returncode=0), 101)
    assert rules.LookAtEarlier(later) in table.job_stored(succeeded)
    assert table.earlier_jobs_read(later, {"job": succeeded}) == [rules.Enqueue(later, [], ready_since=101)]
    assert table.earlier_jobs_read(later, {"job": succeeded}) == []


def test_a_follower_ends_at_the_first_failure_while_others_still_run(table):
    table.job_stored(later := following("job", "other"))
    (instruction,) = table.earlier_jobs_read(later, {"job": RUNNING, "other": CANCELLED})
    assert instruction.result.detail == "job other, which it follows, was cancelled: why"
