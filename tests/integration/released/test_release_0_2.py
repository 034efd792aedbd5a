"""Clients and workers of release 0.2.0 under today's tracker, and a lab of that release that is upgraded."""

import hashlib
import random
import signal
import sys
from pathlib import Path

import pytest

from fleetrpc.client import RefusedError
from lab import WAIT_SECONDS, Lab

pytestmark = pytest.mark.slow

SCENARIOS = [
    *(("program.py", each) for each in ("calls", "files", "tensors", "run", "lease", "pools", "jobs", "with_asyncio")),
    *(("program_0_2.py", each) for each in ("held", "own_code", "streams", "reusing_pool", "with_asyncio")),
]
DATA = random.Random(1).randbytes(1_000_000)


@pytest.fixture(scope="module")
def pythons(release_0_2):
    return {"released": release_0_2, "today's": sys.executable}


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
    assert fleets["released"].worker()["versions"]["fleetrpc"] == "0.2.0"
    assert fleets["today's"].worker()["versions"]["fleetrpc"] != "0.2.0"


@pytest.mark.parametrize(("file", "scenario"), SCENARIOS)
@pytest.mark.parametrize(("client", "worker"), [("released", "today's"), ("today's", "released"), ("today's",) * 2])
def test_a_program_keeps_working(fleets, pythons, tmp_path, client, worker, file, scenario):
    program = fleets[worker].spawn(pythons[client], Path(__file__).with_name(file), scenario, cwd=tmp_path)
    assert program.wait(WAIT_SECONDS) == 0, program.err


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory, release_0_2):
    """A lab in use, whose tracker and worker have then been replaced by today's."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.start_tracker(python=release_0_2)
    worker = lab.start_worker(python=release_0_2)
    lab.ann = lab.token("ann", max_devices=2, max_priority=3, max_time=7200, keys=["board", "later"])
    lab.bob = lab.token("bob")
    with lab.connect(token=lab.ann) as ann:
        lab.lease = ann.acquire("board", duration=3600, tags={"team": "a"})
        ann.share(lab.lease, "bob")
        with ann.attach(lab.lease) as session:
            session.upload(b"kept", "file")
        for name in "first", "second":
            ann.submit("later", ["sha256sum", "data"], upload=[(DATA, "data")], tags={"sweep": "s"}, id=name)
    worker.stop(signal.SIGTERM)
    lab.tracker.stop(signal.SIGTERM)
    lab.client.close()
    lab.restart_tracker()
    lab.client = lab.connect()
    lab.start_worker(state="busy")
    yield lab
    lab.close()


def test_an_upgraded_held_lease_keeps_its_folder_and_its_share(upgraded):
    with upgraded.connect(token=upgraded.bob) as bob, bob.attach(upgraded.lease) as session:
        assert session.download("file") == b"kept"


def test_an_upgraded_held_lease_keeps_its_tags_and_its_end(upgraded):
    (lease,) = upgraded.client.leases(tags={"team": "a"})
    assert lease["id"] == upgraded.lease
    assert 3000 < lease["remaining"] < 3600


def test_upgraded_limits_still_hold(upgraded):
    limits = upgraded.http("GET", "/api/v1/whoami", token=upgraded.ann).json["limits"]
    assert limits == {"max_devices": 2, "max_priority": 3, "max_time": 7200, "keys": ["board", "later"]}
    with upgraded.connect(token=upgraded.ann) as ann, pytest.raises(RefusedError, match="--keys"):
        ann.request("another")


def test_upgraded_jobs_keep_their_tags_and_share_one_copy_of_their_input(upgraded):
    assert sum(path.stat().st_size >= len(DATA) for path in (upgraded.folder / "state/jobs").rglob("*")) == 1
    worker = upgraded.start_worker("w2", key="later", state=None)
    jobs = [upgraded.client.job(each["id"]) for each in upgraded.client.jobs(tags={"sweep": "s"})]
    assert [job.wait(WAIT_SECONDS)["state"] for job in jobs] == ["succeeded"] * 2
    assert all(hashlib.sha256(DATA).hexdigest() in next(job.logs())[1] for job in jobs)
    worker.stop()


def test_a_released_worker_earns_a_warning_where_answers_could_differ(fleets):
    with fleets["released"].client.request("board") as session:
        with pytest.warns(RuntimeWarning, match="answers can differ from local ones"):
            made = session.remote(range)(2)
        with pytest.warns(RuntimeWarning, match="only part of an object"):
            assert session.get(made) == [0, 1]
        with pytest.raises(TypeError, match="too old for arithmetic"):
            float(made)


def test_a_released_worker_gets_no_job_that_it_would_run_without_its_checkpoint(fleets):
    with pytest.raises(RefusedError, match="long-jobs"):
        fleets["released"].client.submit("board", ["true"], checkpoint="ck")


def test_a_released_client_fetches_the_outputs_that_wait_on_a_worker(lab, pythons):
    lab.start_tracker("--max-job-size", "100K")
    lab.start_worker()
    job = lab.client.submit("board", ["sh", "-c", "touch small; seq 99999 > large"], download=["*"])
    job.wait(WAIT_SECONDS)
    assert lab.run("job", "fetch", job.id, "--to", "out", python=pythons["released"]).returncode == 0
    assert sorted(path.name for path in (lab.folder / "out").iterdir()) == ["large", "small"]
