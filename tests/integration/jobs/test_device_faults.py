"""A fault of a device, a disk or a link is not charged to a job, and says what it is."""

import os

import pytest

from lab import WAIT_SECONDS, fill, inside, until

pytestmark = pytest.mark.slow


def workers_of(job):
    return [attempt["worker"] for attempt in job.wait(WAIT_SECONDS)["attempts"]]


def test_a_failing_before_lease_costs_no_attempt(lab):
    lab.start_worker("stuck", "--before-lease", "false")
    job = lab.client.submit("board", ["true"], retries=0)
    until(lambda: "stuck could not start it: --before-lease exited" in (job.info()["waiting"] or ""))
    lab.start_worker("fine", state=None)
    assert workers_of(job) == ["fine"]


def test_a_full_work_folder_quarantines_its_worker_and_costs_no_attempt(lab):
    full = lab.start_worker("full", "--probe-interval", 1, under=lab.with_own_disk(lab.work_dir, "size=8M"))
    lab.start_worker("fine")
    fill(filler := inside(full, lab.work_dir / "filler"))
    jobs = [lab.client.submit("board", ["true"], retries=0) for _ in range(4)]
    assert [workers_of(job) for job in jobs] == [["fine"]] * 4
    assert "--work-dir is full" in lab.await_state("full", "quarantined")["reason"]
    filler.unlink()
    assert lab.request(name="full").get_function("scale")(1) == 2


def test_inputs_that_do_not_fit_one_worker_go_to_another(lab):
    lab.start_worker("small", under=lab.with_own_disk(lab.work_dir, "size=8M"))
    job = lab.client.submit("board", ["true"], upload=[(bytes(5 << 20), "large")], retries=0)
    until(lambda: "No space left" in (job.info()["waiting"] or ""))
    lab.start_worker("large", state=None)
    assert workers_of(job) == ["large"]


@pytest.mark.parametrize("script", ["cp /dev/zero endless", "yes | head -c 9M; exit 3"], ids=["a file", "its log"])
def test_a_job_that_fills_the_disk_itself_fails(lab, script):
    lab.start_worker(under=lab.with_own_disk(lab.work_dir, "size=8M"))
    record = lab.client.submit("board", ["sh", "-c", script]).wait(WAIT_SECONDS)
    assert (record["result"]["outcome"], len(record["attempts"])) == ("exited", 1)
    lab.await_state("w1", "free")


def test_outputs_that_do_not_fit_the_trackers_disk_wait_with_a_reason(lab):
    tracker = lab.start_tracker(under=lab.with_own_disk(lab.folder / "state", "size=40M"))
    lab.start_worker()
    (filler := inside(tracker, lab.folder / "state/filler")).write_bytes(bytes(20 << 20))
    job = lab.client.submit("board", ["truncate", "-s", "8M", "out"], download="out")
    until(lambda: "outputs wait on the worker" in (job.info()["waiting"] or ""))
    assert "--state-dir is full" in lab.run("job", "show", job.id).out
    filler.unlink()
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"


def test_a_full_temporary_folder_on_the_host_is_named(lab):
    lab.start_tracker()
    (lab.folder / "large").write_bytes(bytes(200_000))  # larger inputs need no temporary archive
    small = lab.folder / "small"
    flags = "--key", "board", "--upload", "large", "true"
    refused = lab.run("submit", *flags, under=lab.with_own_disk(small, "size=100K"), env={"TMPDIR": str(small)})
    assert f"No space left on device in the folder for temporary files (TMPDIR): '{small}'" in refused.err


def test_inputs_are_sent_again_after_a_stall(lab):
    lab.start_worker()
    link = lab.forward(lab.tracker.port)
    client = lab.connect(link.address)
    link.stall_one_after = 1 << 20
    job = client.submit("board", ["test", "-s", "large"], upload=[(os.urandom(40 << 20), "large")])
    assert link.stall_one_after is None
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"


def test_outputs_are_sent_again_after_a_stall(lab, tmp_path):
    _, to_tracker, _ = lab.start_forwarded_worker()
    to_tracker.stall_one_after = 1 << 20
    job = lab.client.submit("board", ["truncate", "-s", "40M", "out"], download="out")
    assert job.wait(2 * WAIT_SECONDS)["state"] == "succeeded"
    assert to_tracker.stall_one_after is None
    assert job.fetch(tmp_path) == ["out"]


def test_a_preload_that_hangs_is_shown_and_then_quarantines(lab):
    (lab.folder / "driver.py").write_text("import os, time\nwhile os.path.exists('hang'): time.sleep(0.05)")
    flags = "--no-fork", "--preload", "driver.py", "--hook-timeout", 1, "--probe-interval", 0.1
    lab.start_worker("w1", *flags, hidden=("tvm", "tvm_ffi", "numpy"))
    with lab.request():
        (lab.folder / "hang").touch()
    until(lambda: lab.worker()["reason"] == "it is loading its preloads")
    assert "loading the preloads took longer" in lab.await_state("w1", "quarantined")["reason"]
    (lab.folder / "hang").unlink()
    lab.await_state("w1", "free")


@pytest.mark.parametrize("script", ["head -c 5M /dev/zero > out", "head -c 1500K /dev/zero > out"], ids=["run", "pack"])
def test_a_job_on_a_disk_that_others_have_nearly_filled_runs_again_elsewhere(lab, script):
    tight = lab.start_worker("tight", under=lab.with_own_disk(lab.work_dir, "size=20M"))
    lab.start_worker("roomy")
    inside(tight, lab.work_dir / "others").write_bytes(bytes(18 << 20))
    job = lab.client.submit("board", ["sh", "-c", script], download="out")
    assert workers_of(job) == ["tight", "roomy"]
    assert job.info()["state"] == "succeeded"


def test_a_job_on_a_noexec_disk_runs_again_elsewhere(lab):
    lab.start_worker("noexec", under=lab.with_own_disk(lab.work_dir, "noexec"))
    lab.start_worker("fine")
    (lab.folder / "tool").write_text("#!/bin/sh")
    (lab.folder / "tool").chmod(0o755)
    assert workers_of(lab.client.submit("board", ["./tool"], upload=[lab.folder / "tool"])) == ["noexec", "fine"]
