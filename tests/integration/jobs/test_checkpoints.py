"""A job goes on from its checkpoint."""

import json
import os
import signal

import pytest

from fleetrpc.client import NotFoundError, RefusedError
from lab import WAIT_SECONDS, until

STEP = 'mkdir -p ck; echo "$FLEETRPC_ATTEMPT" > new; mv new "ck/by-$FLEETRPC_ATTEMPT"'
FIRST_WAITS = f'ls ck; {STEP}; [ "$FLEETRPC_ATTEMPT" != 1 ] || exec sleep 600'
SAVES_ON_SIGTERM = """
[ -e ck/last ] && exec cat ck/last
trap "mkdir ck; echo saved > ck/last; exit 1" TERM
echo begun; sleep 600 & wait
"""


def submit(lab, script, every=0.1, **options):
    return lab.client.submit("board", ["sh", "-c", script], checkpoint="ck", checkpoint_every=every, **options)


def printed(job, stream="stdout"):
    return "".join(text for name, text in job.logs() if name == stream)


def saved(job):
    return until(lambda: job.info()["checkpoint"], "a checkpoint")


def fetched(job, folder):
    job.fetch(folder, checkpoint=True)
    return {path.name: path.read_text() for path in (folder / "ck").iterdir()}


def test_the_next_attempt_gets_it_on_another_worker(lab):
    first = lab.start_worker()
    saved(job := submit(lab, FIRST_WAITS))
    first.kill()
    lab.start_worker("w2")
    record = job.wait(WAIT_SECONDS)
    assert (record["state"], [each["worker"] for each in record["attempts"]]) == ("succeeded", ["w1", "w2"])
    assert printed(job) == "by-1\n"
    assert fetched(job, lab.folder / "fetched") == {"by-1": "1\n", "by-2": "2\n"}


def test_a_job_knows_its_id(shared_lab):
    job = shared_lab.client.submit("board", ["printenv", "FLEETRPC_JOB_ID", "FLEETRPC_ATTEMPT"])
    job.wait(WAIT_SECONDS)
    assert printed(job) == f"{job.id}\n1\n"


def test_its_owner_can_fetch_it_while_the_job_runs(lab):
    lab.start_worker()
    saved(job := submit(lab, FIRST_WAITS))
    assert "job fetch --checkpoint" in lab.run("job", "fetch", job.id).err
    assert lab.run("job", "fetch", "--checkpoint", job.id).returncode == 0
    assert (lab.folder / "ck/by-1").exists()
    assert "which attempt 1 saved" in lab.run("job", "show", job.id).out


def test_without_one_a_fetch_says_so(shared_lab, tmp_path):
    (job := submit(shared_lab, "true")).wait(WAIT_SECONDS)
    with pytest.raises(NotFoundError, match="has not saved a checkpoint"):
        job.fetch(tmp_path, checkpoint=True)


def test_a_drains_deadline_saves_it_and_costs_no_retry(lab):
    lab.start_worker()
    job = submit(lab, SAVES_ON_SIGTERM, every=600, retries=0)
    until(lambda: printed(job))
    lab.client.drain("w1", deadline=0.01)
    lab.start_worker("w2")
    record = job.wait(WAIT_SECONDS)
    assert (record["state"], record["retries_used"], printed(job)) == ("succeeded", 0, "begun\nsaved\n")


def test_a_borrowed_workers_end_saves_it_and_costs_no_retry(lab):
    borrowed = lab.start_worker("w1", "--ephemeral")
    job = submit(lab, SAVES_ON_SIGTERM, every=600, retries=0)
    until(lambda: printed(job))
    borrowed.terminate()
    assert borrowed.wait(WAIT_SECONDS) == 0
    lab.start_worker("w2")
    assert (job.wait(WAIT_SECONDS)["state"], printed(job)) == ("succeeded", "begun\nsaved\n")


@pytest.mark.slow
def test_a_borrowed_worker_that_vanishes_costs_no_retry(lab):
    borrowed = lab.start_worker("w1", "--ephemeral")
    saved(job := submit(lab, FIRST_WAITS, retries=0))
    borrowed.kill()
    lab.start_worker("w2")
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"


@pytest.mark.parametrize("ending", ["cancel", "timeout", "kill"])
def test_a_file_that_is_half_written_never_replaces_the_last_whole_one(lab, ending):
    lab.start_worker()
    go = lab.folder / "go"
    script = f"mkdir ck; echo whole > ck/a; until [ -e {go} ]; do sleep 0.05; done; exec 3> ck/a; printf half >&3"
    job = submit(lab, f"{script}; echo $$; exec sleep 600", timeout=4 if ending == "timeout" else None)
    saved(job)
    go.touch()
    pid = int(until(lambda: printed(job)))
    if ending == "cancel":
        job.cancel()
    elif ending == "kill":
        os.kill(pid, signal.SIGKILL)
    job.wait(WAIT_SECONDS)
    assert fetched(job, lab.folder / "fetched") == {"a": "whole\n"}
    assert "the checkpoint was not saved" in printed(job, "stderr")


def test_files_that_are_replaced_together_are_saved_together(lab):
    """The program swaps a link to a fresh folder as quickly as it can."""
    lab.start_worker()
    step = 'mkdir "v$i"; echo "$i" > "v$i/a"; echo "$i" > "v$i/b"; ln -s "v$i" new; mv -T new ck; rm -rf "v$((i - 2))"'
    job = submit(lab, f"i=0; while :; do i=$((i + 1)); {step}; sleep 0.01; done", every=0.01)
    seen = set()

    def look():
        contents = fetched(job, lab.folder / "fetched")
        assert contents["a"] == contents["b"]
        seen.add(contents["a"])
        return len(seen) > 10

    saved(job)
    until(look)


def test_a_save_that_fails_keeps_the_last_one_and_is_logged(lab):
    lab.start_tracker("--max-job-size", "1M")
    lab.start_worker()
    go = lab.folder / "go"
    grow = "head -c 2000000 /dev/zero > new; mv new ck/large"
    job = submit(lab, f"{STEP}; until [ -e {go} ]; do sleep 0.05; done; {grow}")
    saved(job)
    go.touch()
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"
    assert fetched(job, lab.folder / "fetched") == {"by-1": "1\n"}
    assert "--max-job-size" in printed(job, "stderr")


def test_only_what_has_changed_travels_and_only_the_latest_is_stored(lab):
    lab.start_tracker()
    link = lab.forward(lab.tracker.port)
    lab.start_worker("w1", "--tracker", link.address)
    small = "head -c 100000 /dev/urandom > new; mv new ck/small; sleep 0.2"
    job = submit(lab, f"mkdir ck; head -c 5000000 /dev/urandom > ck/large; for i in 1 2 3 4 5 6; do {small}; done")
    assert job.wait(WAIT_SECONDS)["checkpoint"]["number"] > 2
    assert link.carried < 6_000_000
    assert len(list((lab.folder / "state/jobs/_files").glob("*.stamp"))) == 2


def test_it_replaces_a_folder_of_its_name_among_the_inputs(shared_lab):
    script = f'ls ck; rm -r ck; {STEP}; [ "$FLEETRPC_ATTEMPT" = 2 ]'
    (job := submit(shared_lab, script, upload=[(b"", "ck/initial")])).wait(WAIT_SECONDS)
    job.retry()
    assert (job.wait(WAIT_SECONDS)["state"], printed(job)) == ("succeeded", "initial\nby-1\n")


def test_a_tag_retries_only_the_jobs_that_failed(shared_lab):
    tags = {"sweep": "retried"}
    good, bad = (submit(shared_lab, script, tags=tags) for script in ("true", f"ls ck/by-1 || {{ {STEP}; false; }}"))
    assert shared_lab.run("job", "wait", "--tag", "sweep=retried").returncode == 1
    retried = json.loads(shared_lab.run("job", "retry", "--json", "--tag", "sweep=retried").out)
    assert [each["id"] for each in retried] == [bad.id]
    assert bad.wait(WAIT_SECONDS)["state"] == "succeeded"
    with pytest.raises(RefusedError, match="has succeeded"):
        good.retry()


def test_the_values_of_variables_are_gone_from_the_disk_once_the_job_has_succeeded(lab):
    lab.start_worker()
    script = '[ "$FLEETRPC_ATTEMPT" = 2 ] && [ ${#KEY} = 9000 ]'
    job = lab.client.submit("board", ["sh", "-c", script], env={"KEY": "hush-hush" * 1000}, id="secret")
    job.wait(WAIT_SECONDS)
    job.retry()
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"
    files = [path for path in (lab.folder / "state").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"hush-hush" in path.read_bytes()] == []
    assert lab.client.submit("board", ["sh", "-c", script], env={"KEY": "any"}, id="secret").id == "secret"


def test_an_attempt_that_changes_nothing_is_not_said_to_have_saved(shared_lab):
    (job := submit(shared_lab, f"[ -e ck ] || {{ {STEP}; false; }}")).wait(WAIT_SECONDS)
    job.retry()
    record = job.wait(WAIT_SECONDS)
    assert (record["state"], record["checkpoint"]["attempt"]) == ("succeeded", 1)


def test_a_command_that_fails_after_cutting_a_file_short_keeps_the_last_one(shared_lab, tmp_path):
    go = tmp_path / "go"
    script = f"mkdir ck; echo whole > ck/a; until [ -e {go} ]; do sleep 0.05; done; printf wh > ck/a; exit 1"
    job = submit(shared_lab, script, every=3)
    saved(job)
    go.touch()
    assert "'ck/a' is shorter than before" in job.wait(WAIT_SECONDS)["result"]["detail"]
    assert fetched(job, tmp_path) == {"a": "whole\n"}


def test_an_absolute_link_within_it_comes_back_as_a_link(shared_lab):
    job = submit(
        shared_lab, 'readlink ck/latest || { mkdir -p ck/1; touch ck/1/a; ln -s "$PWD/ck/1" ck/latest; false; }'
    )
    job.wait(WAIT_SECONDS)
    job.retry()
    assert (job.wait(WAIT_SECONDS)["state"], printed(job)) == ("succeeded", "1\n")


def test_the_log_says_if_the_folder_was_never_made(shared_lab):
    (job := submit(shared_lab, "mkdir checkpoints")).wait(WAIT_SECONDS)
    assert "folder is missing or empty" in printed(job, "stderr")
