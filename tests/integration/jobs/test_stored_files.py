"""The tracker stores each large file of jobs' inputs once."""

import hashlib
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetrpc.client import FleetError, LimitError, RefusedError
from lab import WAIT_SECONDS

MEGABYTE = 10**6
DATA = random.Random(0).randbytes(3 * MEGABYTE)
DIGEST = hashlib.sha256(DATA).hexdigest()


def submit(tracker, setting="", data=DATA, **options):
    uploads = [(b"first", "a"), (data, "data"), (setting.encode(), "setting")]
    return tracker.submit("board", ["sh", "-c", "sha256sum data; cat a setting"], upload=uploads, **options)


def output_of(job):
    job.wait(WAIT_SECONDS)
    return "".join(text for _, text in job.logs())


def stored(lab):
    return sum(path.stat().st_size for path in (lab.folder / "state/jobs").rglob("*") if path.is_file())


def test_many_jobs_send_and_store_their_file_once_and_each_gets_its_own_inputs(lab):
    lab.start_worker()
    link = lab.forward(lab.tracker.port)
    tracker = lab.connect(link.address)
    jobs = [submit(tracker, str(number)) for number in range(10)]
    assert [output_of(job) for job in jobs] == [f"{DIGEST}  data\nfirst{number}" for number in range(10)]
    assert link.carried < 4 * MEGABYTE
    assert stored(lab) < 4 * MEGABYTE


def test_deleting_a_job_harms_no_other_also_across_a_kill(lab):
    lab.start_tracker()
    first, second = submit(lab.client), submit(lab.client)
    first.cancel()
    first.delete()
    lab.restart_tracker()
    lab.start_worker(state=None)
    assert DIGEST in output_of(second)
    second.delete()
    assert stored(lab) == 0


def test_knowing_a_digest_gives_no_file(lab):
    lab.start_tracker()
    submit(lab.client)
    token = lab.token("other")
    offered = {"sizes": {DIGEST: len(DATA)}, "archive_size": 1}
    assert lab.http("POST", "/api/v1/files/missing", offered, token).json == {"missing": [DIGEST]}
    assert lab.http("PUT", f"/api/v1/files/{DIGEST}", b"a guess", token).status == 400
    parts = {
        "job": {"spec": {"command": {"args": ["true"]}, "selector": {"key": "board"}}},
        "segments": {"segments": [{"digest": DIGEST, "start": 0, "size": len(DATA)}]},
    }
    form = "".join(
        f'--b\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{json.dumps(part)}\r\n'
        for name, part in parts.items()
    )
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert "have not sent" in lab.http("POST", "/api/v1/jobs", f"{form}--b--".encode(), token, headers).json["message"]


def test_another_user_sends_it_too_but_it_is_stored_once(lab):
    lab.start_tracker()
    for tracker in lab.client, lab.connect(token=lab.token("other")):
        submit(tracker)
    assert stored(lab) < 4 * MEGABYTE


def test_a_full_store_says_so_and_still_takes_a_job_whose_files_it_has(lab):
    lab.start_tracker("--max-job-storage", "4M")
    submit(lab.client)
    with pytest.raises(LimitError, match="store of jobs' files is full"):
        submit(lab.client, data=DATA[::-1])
    assert submit(lab.client, "other").info()["state"] == "queued"


def test_an_id_gives_the_same_job_only_for_the_same_files(lab):
    lab.start_tracker()
    assert submit(lab.client, id="once").id == submit(lab.client, id="once").id
    with pytest.raises(RefusedError, match="already has the id"):
        submit(lab.client, "other", id="once")


def test_a_stored_file_that_was_damaged_is_sent_again(lab):
    lab.start_worker()
    output_of(submit(lab.client))
    with (lab.folder / "state/jobs/_files" / DIGEST).open("r+b") as file:
        file.write(b"damage")
    assert output_of(submit(lab.client)).startswith(DIGEST)


def test_a_waiting_job_whose_file_is_damaged_fails_and_says_so(lab):
    lab.start_tracker()
    job = submit(lab.client)
    with (lab.folder / "state/jobs/_files" / DIGEST).open("r+b") as file:
        file.write(b"damage")
    lab.start_worker()
    record = job.wait(WAIT_SECONDS)
    assert record["state"] == "failed"
    assert "submit it again" in record["result"]["detail"]


def test_a_refused_submission_leaves_no_files(lab):
    lab.start_tracker()
    tracker = lab.connect(token=lab.token("other", keys=["phone"]))
    with pytest.raises(FleetError, match="--keys"):
        submit(tracker)
    assert stored(lab) == 0


def test_submissions_at_once_do_not_pass_the_bound_together(lab):
    lab.start_tracker("--max-job-storage", "7M")
    with ThreadPoolExecutor(4) as threads:
        attempts = [threads.submit(submit, lab.connect(), data=bytes([number]) + DATA) for number in range(4)]
    assert [type(each.exception()) for each in attempts].count(LimitError) == 2
    assert stored(lab) < 7 * 2**20


def test_with_the_cache_a_worker_fetches_only_the_file_that_has_changed(lab):
    lab.start_tracker()
    link = lab.forward(lab.tracker.port)
    lab.start_worker("w1", "--tracker", link.address)
    for setting in "one", "two", "three":
        assert output_of(submit(lab.client, setting, cache=True)) == f"{DIGEST}  data\nfirst{setting}"
    assert link.carried < 4 * MEGABYTE


def test_a_file_that_changes_within_its_time_stamps_resolution_is_sent_again(lab, tmp_path):
    lab.start_worker()
    path = tmp_path / "data"
    for data in DATA, DATA[::-1], DATA:
        path.write_bytes(data)
        os.utime(path, (1, 1))
        job = lab.client.submit("board", ["sha256sum", "data"], upload=[path], cache=True)
        assert output_of(job).startswith(hashlib.sha256(data).hexdigest())
