"""Clients and workers of release 0.1.0 under today's tracker."""

import hashlib
import random
import sys
from pathlib import Path

import pytest

from fleetrpc.client import RefusedError
from lab import FLEETRPC, WAIT_SECONDS, Lab

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("program.py")
SCENARIOS = ["calls", "files", "tensors", "run", "lease", "pools", "jobs", "repeated_submission", "with_asyncio"]


@pytest.fixture(scope="module")
def pythons(release_0_1):
    return {"released": release_0_1, "today's": sys.executable}


@pytest.fixture(scope="module")
def fleets(tmp_path_factory, pythons):
    """A lab for each version of the worker."""
    labs = {version: Lab(tmp_path_factory.mktemp("lab"), ("tvm", "tvm_ffi", "ml_dtypes")) for version in pythons}
    for version, lab in labs.items():
        lab.start_tracker(heartbeat=5)
        lab.start_worker(python=pythons[version])
    yield labs
    for lab in labs.values():
        lab.close()


def test_the_two_versions_differ(fleets):
    assert fleets["released"].worker()["versions"]["fleetrpc"] == "0.1.0"
    assert fleets["today's"].worker()["versions"]["fleetrpc"] != "0.1.0"


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    ("client", "worker"), [("released", "today's"), ("released", "released"), ("today's", "released")]
)
def test_a_program_keeps_working(fleets, pythons, tmp_path, client, worker, scenario):
    program = fleets[worker].spawn(pythons[client], PROGRAM, scenario, cwd=tmp_path)
    assert program.wait(WAIT_SECONDS) == 0, program.err


def test_a_released_client_fetches_the_links_of_a_newer_clients_job(fleets, release_0_1, tmp_path):
    lab = fleets["today's"]
    job = lab.client.submit("board", ["sh", "-c", "mkdir out; echo one > out/a; ln -s a out/b"], download="out")
    job.wait(WAIT_SECONDS)
    fetch = lab.run("job", "fetch", job.id, python=release_0_1, cwd=tmp_path)
    assert fetch.returncode == 0, fetch.err
    assert (tmp_path / "out/b").read_text() == "one\n"


def test_the_released_status_command_reads_todays_tracker(fleets, release_0_1):
    status = fleets["today's"].run("status", "--history", python=release_0_1)
    assert status.returncode == 0, status.err
    assert "w1" in status.out


def test_handles_give_true_answers_on_a_released_worker(fleets):
    with fleets["released"].client.request("board") as session:
        evaluate = session.get_function("evaluate")
        assert evaluate("Counter(0)").count == 0
        assert not hasattr(evaluate("Counter()"), "absent")
        assert not evaluate("set()")
        assert len(evaluate("{1, 2}")) == 2
        assert evaluate("{1}") == evaluate("{1}")
        assert not session.tensor([False])


def test_a_request_for_a_feature_is_refused_where_no_worker_has_it(fleets):
    needs = {"feature.file-details": "yes"}
    fleets["today's"].client.request("board", labels=needs).close()
    fleets["released"].await_state("w1", "free")
    with pytest.raises(RefusedError, match="none has the feature 'file-details'"):
        fleets["released"].client.request("board", labels=needs)


def test_a_released_run_on_all_waits_for_a_worker_that_is_preparing(lab, release_0_1):
    lab.start_worker("w1", "--after-lease", "until [ -e gate ]; do sleep 0.05; done")
    lab.request().close()
    lab.await_state("w1", "preparing")
    running = lab.fleetrpc("run", "--key", "board", "--all", "echo", python=release_0_1)
    lab.await_pending(1)
    (lab.folder / "gate").touch()
    assert running.wait(WAIT_SECONDS) == 0


def test_a_released_worker_is_not_asked_for_the_gpu_clock(fleets):
    with fleets["released"].client.request("board") as session, pytest.raises(RefusedError, match="too old for clock"):
        session.time_evaluator("scale", clock="gpu")


def test_a_released_worker_is_not_asked_for_a_pytorch_tensor(fleets):
    with fleets["released"].client.request("board") as session, pytest.raises(RefusedError, match="too old"):
        session.empty(1, framework="torch")


def test_a_released_worker_is_not_asked_to_restart(fleets):
    with fleets["released"].client.request("board") as session, pytest.raises(RefusedError, match="too old"):
        session.restart()


def test_a_released_worker_is_not_acquired(fleets):
    fleets["released"].await_state("w1", "free")
    with pytest.raises(RefusedError, match="none has the feature 'held-leases'"):
        fleets["released"].acquire()


def test_a_released_tracker_is_not_asked_to_hold_a_lease(lab, release_0_1):
    lab.start_tracker(python=release_0_1)
    lab.start_worker()
    assert "too old to hold" in lab.run("acquire", "--key", "board", "--for", "1h").err
    assert lab.run("lease", "--key", "board", *FLEETRPC, "call", "scale", 21).out == "42\n"


def test_todays_commands_share_the_device_of_a_released_script(fleets, release_0_1):
    done = fleets["today's"].run("lease", "--key", "board", *FLEETRPC, "call", "scale", 21, python=release_0_1)
    assert done.out == "42\n", done.err


def test_a_released_worker_deletes_a_held_lease_that_it_finds(lab, release_0_1):
    worker = lab.start_worker()
    lease = lab.acquire()
    worker.stop()
    lab.start_worker(python=release_0_1)
    assert lab.session_files() == []
    assert lab.await_end(lease)["outcome"] == "lost"


def test_large_inputs_pass_between_the_versions_and_are_stored_once(fleets, release_0_1, tmp_path):
    lab, data = fleets["released"], random.Random(1).randbytes(1_000_000)
    (tmp_path / "data").write_bytes(data)
    flags = "submit", "--key", "board", "--upload", "data", "sha256sum", "data"
    for python in release_0_1, sys.executable:
        job = lab.client.job(lab.run(*flags, python=python, cwd=tmp_path).out.strip())
        job.wait(WAIT_SECONDS)
        assert hashlib.sha256(data).hexdigest() in next(job.logs())[1]
    assert sum(path.stat().st_size >= len(data) for path in (lab.folder / "state/jobs").rglob("*")) == 1


def test_the_tracker_ends_a_lease_on_a_released_worker_at_the_tokens_time_limit(fleets):
    lab = fleets["released"]
    with lab.connect(token=lab.token("brief", max_time=0.5)) as client:
        assert "(--max-time)" in client.submit("board", ["sleep", "60"]).wait()["result"]["detail"]
