import io
import json
import os
import resource
import signal
import sqlite3
import tarfile

import psutil
import pytest

import raw
from fleetrpc.client import ConfigError, LimitError, NotFoundError, RefusedError, WaitTimeoutError, aio
from lab import TOKEN, WAIT_SECONDS, until


def gated(lab, name="gate", **options):
    """A job that notes each start, and ends once the gate exists."""
    script = f"echo started | tee -a {lab.folder}/{name}.starts; until [ -e {lab.folder}/{name} ]; do sleep 0.05; done"
    job = lab.client.submit("board", ["sh", "-c", f"{script}; echo done | tee out"], download="out", **options)
    until((lab.folder / f"{name}.starts").exists)
    return job


def outcomes(record):
    return [attempt["result"]["outcome"] for attempt in record["attempts"]]


def test_the_command_line(shared_lab, tmp_path):
    def job(*arguments):
        return shared_lab.run("job", *arguments, cwd=tmp_path)

    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "tool").write_text("#!/bin/sh\nmkdir out; echo $E > out/x; echo é; echo oh >&2; exit 3")
    (tmp_path / "in" / "tool").chmod(0o755)
    flags = "--key", "board", "--upload", "in", "--cache", "--download", "out", "--env", "E=secret"
    job_id = shared_lab.run("submit", *flags, "--", "in/tool", cwd=tmp_path).out.strip()
    assert job("wait", job_id).returncode == 3
    logs = job("logs", "--follow", job_id)
    assert (logs.out, logs.err) == ("é\n", "oh\n")
    assert (job("fetch", job_id, "--json").out, (tmp_path / "out" / "x").read_text()) == ('["out/x"]\n', "secret\n")
    shown = job("show", "--json", job_id).out
    assert (json.loads(shown)["state"], "secret" in shown) == ("failed", False)
    assert "exited with code 3" in job("show", job_id).out
    assert job_id in job("list", "--state", "failed").out
    assert "had already failed" in job("cancel", job_id).out
    assert "no job 'absent'" in job("show", "absent").err


def test_over_http_with_nothing_but_tar_and_json(shared_lab):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        tar.add(__file__, "./file")
    spec = {"command": {"args": ["cp", "file", "copy"]}, "selector": {"key": "board"}, "download": ["copy"]}
    parts = {"job": json.dumps({"id": "mine", "spec": spec}).encode(), "inputs": archive.getvalue()}
    head = '--cut\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    form = b"".join(head.format(name).encode() + data + b"\r\n" for name, data in parts.items()) + b"--cut--\r\n"
    for _ in range(2):
        made = shared_lab.http(
            "POST", "/api/v1/jobs", form, headers={"Content-Type": "multipart/form-data; boundary=cut"}
        )
        assert (made.status, made.json["id"]) == (201, "mine")
    assert outcomes(shared_lab.api("jobs/mine?wait=20")) == ["exited"]
    with tarfile.open(fileobj=io.BytesIO(shared_lab.http("GET", "/api/v1/jobs/mine/outputs").body)) as tar:
        assert tar.getmember("copy").size == os.path.getsize(__file__)
    with pytest.raises(RefusedError, match="another job"):
        shared_lab.client.submit("board", ["true"], id="mine")
    for version in b"1", b"1":
        shared_lab.client.submit("board", ["true"], upload=[(version, "file")], id="with-files").wait()
    with pytest.raises(RefusedError, match="another job"):
        shared_lab.client.submit("board", ["true"], upload=[(b"2", "file")], id="with-files")
    for odd in {"priority": 10**20}, {"wait_timeout": 10**400}, {"download": ["caf\udce9"]}:
        assert shared_lab.http("POST", "/api/v1/jobs", {"spec": spec | odd}).status == 400
    with pytest.raises(ConfigError, match="not an id"):
        shared_lab.client.submit("board", ["true"], id="../x")


async def test_with_asyncio(shared_lab, tmp_path):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker:
        job = await tracker.submit(
            "board", ["sh", "-c", "cat a | tee b; exec sleep 600"], upload=[(b"\xff", "a")], download="b", timeout=1
        )
        assert [entry async for entry in job.logs(follow=True)] == [("stdout", "\udcff")]
        assert ((await job.wait())["result"]["outcome"], await job.fetch(tmp_path)) == ("timeout", ["b"])


def test_jobs_wait_in_the_one_queue_and_can_be_cancelled(shared_lab):
    lab = shared_lab
    running, queued = gated(lab), lab.client.submit("board", ["true"])
    assert next(running.logs(follow=True)) == ("stdout", "started\n")
    assert [request["id"] for request in lab.client.summary()["requests"]] == [f"job {queued.id}"]
    assert ("all busy" in lab.run("job", "show", queued.id).out, running.info()["waiting"]) == (True, None)
    with pytest.raises(WaitTimeoutError):
        queued.wait(0.1)
    assert lab.client.submit("board", ["true"], wait_timeout=0.2).wait()["result"]["outcome"] == "expired"
    assert (outcomes(queued.cancel()), outcomes(running.cancel())) == ([], ["cancelled"])
    lab.await_state("w1", "free")
    until(lambda: not list(lab.work_dir.glob("*/jobs/*")))


def test_jobs_outlive_the_tracker(lab):
    lab.start_worker()
    running, queued = gated(lab), lab.client.submit("board", ["cat", "a"], upload=[(b"input", "a")])
    lab.restart_tracker()
    assert running.info()["state"] == "running"

    def finish():
        (lab.folder / "gate").touch()
        until(lambda: list(lab.work_dir.glob("*/jobs/*/result.json")))

    lab.restart_tracker(meanwhile=finish)
    assert (outcomes(running.wait(WAIT_SECONDS)), running.fetch(lab.folder)) == (["exited"], ["out"])
    assert "".join(text for _, text in running.logs()) == "started\ndone\n"
    assert (outcomes(queued.wait(WAIT_SECONDS)), list(queued.logs())) == (["exited"], [("stdout", "input")])


@pytest.mark.slow
def test_a_result_outlives_its_worker_too(lab):
    worker = lab.start_worker()
    job = gated(lab)

    def finish_and_restart():
        (lab.folder / "gate").touch()
        until(lambda: list(lab.work_dir.glob("*/jobs/*/result.json")))
        worker.stop()
        lab.start_worker(state=None)

    lab.restart_tracker(meanwhile=finish_and_restart)
    assert (outcomes(job.wait(WAIT_SECONDS)), job.fetch(lab.folder)) == (["exited"], ["out"])


@pytest.mark.slow
def test_a_lost_job_is_retried_up_to_its_limit(lab):
    workers = dict(zip(["w1", "w2"], lab.start_workers(2), strict=True))
    job, starts = gated(lab, retries=1), lab.folder / "gate.starts"
    workers.pop(job.info()["attempts"][0]["worker"]).stop()
    until(lambda: starts.read_text().count("started") == 2)
    ((name, second),) = workers.items()
    second.stop()
    lab.start_worker(name, state=None)
    record = job.wait(WAIT_SECONDS)
    assert (record["state"], outcomes(record)) == ("failed", ["lost", "lost"])
    assert ("was away" in record["attempts"][0]["result"]["detail"], "restarted" in record["result"]["detail"]) == (
        True,
        True,
    )
    assert lab.run("job", "wait", job.id).returncode == 204


@pytest.mark.slow
def test_every_job_ends_once_across_kills_of_the_tracker(lab, threads):
    lab.start_workers(2)
    script = f'echo "$0" >> {lab.folder}/runs'
    submitting = threads.submit(lambda: [lab.client.submit("board", ["sh", "-c", script, str(n)]) for n in range(120)])
    for done in 1, 40:
        until(lambda done=done: (runs := lab.folder / "runs").exists() and len(runs.read_text().split()) >= done)
        lab.restart_tracker()
    assert {tuple(outcomes(job.wait(WAIT_SECONDS))) for job in submitting.result()} == {("exited",)}
    assert sorted(map(int, (lab.folder / "runs").read_text().split())) == list(range(120))


def test_limits_retention_and_a_full_disk(lab):
    lab.start_tracker("--max-job-size", "1M", "--retention", 3)
    lab.start_worker()
    with pytest.raises(LimitError, match="--max-job-size"):
        lab.client.submit("board", ["true"], upload=[(bytes(20 << 20), "big")])
    wordy = lab.client.submit("board", ["truncate", "-s", "2M", "big"], download="big")
    assert wordy.wait()["kept"]["files"]["names"] == ["big"]
    waiting = lab.client.submit("later", ["true"])
    tracker = psutil.Process(lab.tracker.pid)
    tracker.rlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))  # every write now fails, as on a full disk
    for upload in [(bytes(50_000), "file")], []:
        with pytest.raises(LimitError, match="--state-dir"):
            lab.client.submit("board", ["true"], upload=upload)
    with pytest.raises(LimitError, match="done, but a restart"):
        lab.client.drain("w1")
    assert lab.worker()["state"] == "drained"
    tracker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    until(lambda: [job["id"] for job in lab.client.jobs()] == [waiting.id])
    with pytest.raises(NotFoundError):
        wordy.info()
    until(lambda: not list((lab.folder / "state" / "jobs").iterdir()))


def test_a_newer_schema_is_refused_and_left_alone(lab):
    lab.start_tracker().stop(signal.SIGTERM)
    database = sqlite3.connect(lab.folder / "state" / "tracker.db")
    database.execute("PRAGMA user_version = 99")
    database.close()
    assert "schema version 99" in lab.run("tracker", "--port", 0, "--state-dir", "state").err


async def test_an_offer_whose_job_never_arrived_is_not_granted_again(lab):
    lab.start_tracker()
    jobs = [lab.client.submit("board", ["true"]) for _ in range(2)]
    profile = {"name": "w1", "key": "board", "run": "1", "protocols": ["job"]}
    hello = {"profile": profile, "state": {"state": "free", "lease": "old"}}
    async with raw.control(lab, "worker", **hello) as link:
        await link.receive("runjob")
    async with raw.control(lab, "worker", **hello) as link:
        assert (await link.receive("decline"))["lease"] == "old"
        await link.send("state", state="preparing")
        until(lambda: jobs[0].info()["attempts"] == [])
        await link.send("state", state="free", lease="new")
        assert (await link.receive("runjob"))["job"] == jobs[0].id


def test_a_retry_goes_back_to_the_same_worker_if_no_other_comes_free(lab):
    first, _ = lab.start_workers(2)
    lab.request(name="w2")
    job = gated(lab)
    first.stop()
    lab.start_worker(state=None)
    (lab.folder / "gate").touch()
    assert [attempt["worker"] for attempt in job.wait(WAIT_SECONDS)["attempts"]] == ["w1", "w1"]


def test_one_job_for_each_worker(lab):
    lab.start_workers(2)
    ids = lab.run("submit", "--key", "board", "--all", "printenv", "FLEETRPC_WORKER_NAME").out.split()
    assert [list(lab.client.job(each).logs(follow=True)) for each in ids] == [[("stdout", f"w{n}\n")] for n in (1, 2)]


def test_cached_inputs_reach_a_worker_once_and_count_against_the_trackers_storage(lab):
    lab.start_tracker("--max-job-storage", "5M")
    _, to_tracker, _ = lab.start_forwarded_worker()
    inputs, carried = [(os.urandom(2 << 20), "data")], []
    for _ in range(2):
        before = to_tracker.carried
        job = lab.client.submit("board", ["test", "-s", "data"], upload=inputs, cache=True)
        assert job.wait()["state"] == "succeeded"
        carried.append((to_tracker.carried - before) >> 20)
    assert carried == [2, 0]
    with pytest.raises(LimitError, match="--max-job-storage"):
        lab.client.submit("board", ["true"], upload=[(os.urandom(4 << 20), "other")])
    assert lab.run("job", "delete", job.id).returncode == 0
    assert not (lab.folder / "state" / "jobs" / job.id).exists()
    with pytest.raises(RefusedError, match="cancel it first"):
        lab.client.submit("later", ["true"], upload=inputs).delete()


def test_a_log_that_the_workers_disk_cut_short_is_said_to_be(lab):
    psutil.Process(lab.start_worker().pid).rlimit(resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))
    record = lab.client.submit("board", ["seq", "100000"]).wait(WAIT_SECONDS)
    assert (record["state"], "could not write all of its log" in record["result"]["detail"]) == ("succeeded", True)


def test_jobs_are_private_in_a_state_folder_that_is_not(lab):
    (state := lab.folder / "state").mkdir(0o755)
    lab.start_tracker()
    lab.client.submit("board", ["true"], env={"KEY": "secret"}, upload=[(b"secret", "file")])
    assert {path.name for path in state.iterdir() if path.stat().st_mode & 0o077} <= {"lock"}


def test_a_list_of_jobs_is_whole_or_says_that_it_is_not(lab):
    lab.start_tracker()
    for _ in range(120):
        lab.client.submit("later", ["true"])
    assert len(lab.client.jobs()) == 120
    assert len(json.loads(lab.run("job", "list", "--json").out)) == 120
    assert "only the newest 50" in lab.run("job", "list").err
