"""What each release stored opens whole today."""

import json
import signal

import pytest

from lab import TOKEN, WAIT_SECONDS, Lab, until

pytestmark = pytest.mark.slow

WRITE_STATE = """
from fleetrpc.client import connect_tracker
with connect_tracker() as tracker:
    tracker.request("board").close()
    script = "echo printed; cp in out"
    tracker.submit("board", ["sh", "-c", script], upload=[(b"kept", "in")], download="out", id="finished").wait()
    for name in "first", "second":
        tracker.submit("later", ["sh", "-c", "cat in; echo $E"], upload=[(b"in", "in")], env={"E": name}, id=name)
    tracker.drain("w1", "new fan", deadline=3600)
"""
CONFIG = """
token_file = "lab.token"
key = "Zoë"  # a comment

[[worker]]
name = "from-config"
labels = { ram = "8g" }
max-session-time = "30m"
"""


def assert_holds(new, old):
    """`new` has all that `old` has. Its maps may have more."""
    if isinstance(old, dict):
        for name in old:
            assert_holds(new[name], old[name])
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item)
    else:
        assert new == old


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory, released):
    """Today's tracker on a released tracker's state. `before` and `after` are what each of them listed."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.start_tracker(python=released)
    worker = lab.start_worker(python=released)
    lab.user_token = lab.token("ci")
    writer = lab.spawn(released, "-c", WRITE_STATE)
    assert writer.wait(WAIT_SECONDS) == 0, writer.err
    lab.await_state("w1", "drained")
    worker.stop(signal.SIGTERM)
    lab.before = {name: lab.api(name) for name in ("tokens", "leases", "jobs", "workers/w1")}
    lab.tracker.stop(signal.SIGTERM)
    lab.client.close()
    lab.restart_tracker()
    lab.client = lab.connect()
    lab.after = {name: lab.api(name) for name in lab.before}
    yield lab
    lab.close()


@pytest.mark.parametrize("listing", ["tokens", "leases", "jobs"])
def test_every_record_is_listed_as_it_was(upgraded, listing):
    assert upgraded.before[listing]["total"] > 0
    assert_holds(upgraded.after[listing], upgraded.before[listing])


def test_a_token_still_works(upgraded):
    assert upgraded.http("GET", "/api/v1/whoami", token=upgraded.user_token).json["name"] == "ci"


def test_a_drain_still_holds(upgraded):
    upgraded.start_worker(state="drained").stop()
    assert upgraded.worker()["drain"] == {"since": None, **upgraded.before["workers/w1"]["drain"]}


def test_a_finished_job_keeps_its_log_and_outputs(upgraded, tmp_path):
    job = upgraded.client.job("finished")
    assert list(job.logs()) == [("stdout", "printed\n")]
    assert job.fetch(tmp_path) == ["out"]
    assert (tmp_path / "out").read_text() == "kept"


def test_queued_jobs_run_in_their_order(upgraded):
    worker = upgraded.start_worker("w2", key="later", state=None)
    first, second = (upgraded.client.job(name) for name in ("first", "second"))
    starts = [job.wait(WAIT_SECONDS)["attempts"][0]["started"] for job in (first, second)]
    worker.stop()
    assert starts == sorted(starts)
    assert "".join(text for _, text in second.logs()) == "insecond\n"


def test_a_database_that_kept_its_own_release_from_starting_opens(lab, release_0_2):
    lab.start_tracker(python=release_0_2)
    lab.start_worker()
    assert lab.http("POST", "/api/v1/workers/w1/drain", {"reason": "caf\udce9"}).status == 200
    lab.tracker.stop(signal.SIGTERM)
    lab.restart_tracker()
    assert lab.api("workers/w1")["drain"]["reason"] == "caf\udce9"


def test_a_held_lease_keeps_its_end_when_both_sides_are_upgraded(lab, release_0_2):
    lab.start_tracker(python=release_0_2)
    worker = lab.start_worker(python=release_0_2)
    lease = lab.acquire(600, tags={"why": "test"})
    before = lab.api(f"leases/{lease}")
    worker.stop(signal.SIGTERM)
    lab.restart_tracker()
    lab.start_worker(state="busy")
    after = lab.api(f"leases/{lease}")
    assert after["tags"] == {"why": "test"}
    assert after["until"] == pytest.approx(before["until"], abs=0.01)
    assert 500 < after["remaining"] < before["remaining"]


def test_a_workers_cache_is_used(lab, released):
    worker = lab.start_worker(python=released)
    with lab.request() as session:
        session.upload(b"cached", "file", cache=True)
    worker.stop(signal.SIGTERM)
    lab.start_worker()
    session, sent = lab.request(), []
    session.upload(b"cached", "file", cache=True, progress=lambda *report: sent.append(report))
    assert sent == []
    assert session.download("file") == b"cached"


def test_a_workers_undelivered_result_is_delivered(lab, released):
    worker = lab.start_worker(python=released)
    script = f"echo started; until [ -e {lab.folder}/gate ]; do sleep 0.05; done; echo done > out"
    job = lab.client.submit("board", ["sh", "-c", script], download="out")
    next(job.logs(follow=True))

    def finish_and_upgrade():
        (lab.folder / "gate").touch()
        until(lambda: list(lab.work_dir.glob("*/jobs/*/result.json")))
        worker.stop()
        lab.start_worker(state=None)

    lab.restart_tracker(meanwhile=finish_and_upgrade)
    assert len(job.wait(WAIT_SECONDS)["attempts"]) == 1
    assert job.fetch(lab.folder) == ["out"]


def test_the_first_releases_folder_gains_a_version_and_can_hold_a_lease(lab, release_0_1):
    lab.start_worker(python=release_0_1).stop()
    assert not (lab.work_dir / "w1/version").exists()
    lab.start_worker()
    assert (lab.work_dir / "w1/version").read_text() == "1\n"
    assert lab.attach(lab.acquire()).listdir() == []


def test_a_reset_that_a_released_worker_owed_is_run(lab, released):
    worker = lab.start_worker("w1", "--after-lease", "touch reset", python=released)
    lab.request()
    worker.stop()
    lab.await_state("w1", "offline")
    lab.start_worker("w1", "--after-lease", "touch reset")
    assert (lab.folder / "reset").exists()


@pytest.mark.parametrize(
    "saved",
    [CONFIG.encode("utf-8-sig"), CONFIG.encode("utf-16"), CONFIG.encode().replace(b"a comment", b"caf\xe9")],
    ids=["BOM", "UTF-16", "a stray byte in a comment"],
)
def test_a_config_and_its_token_file_mean_the_same(lab, released, saved):
    lab.start_tracker()
    (lab.folder / "config.toml").write_bytes(saved)
    (lab.folder / "lab.token").write_text(f"{TOKEN}\r\n", "utf-16")
    for version in {"python": released}, {}:
        env = {"FLEETRPC_TOKEN": "", **lab.without(("tvm", "tvm_ffi", "numpy"))}
        worker = lab.fleetrpc("worker", "--config", "config.toml", env=env, **version)
        listed = lab.await_state("from-config", "free")
        assert (listed["key"], listed["labels"]["ram"]) == ("Zoë", "8g")
        worker.stop(signal.SIGTERM)
        lab.await_state("from-config", "offline")


def test_a_login_is_used(lab, released):
    lab.start_tracker()
    home = {"XDG_CONFIG_HOME": str(lab.folder / "config")}
    assert lab.run("login", lab.address, python=released, env=home).returncode == 0
    status = lab.run("status", "--json", env={**home, "FLEETRPC_TOKEN": "", "FLEETRPC_TRACKER": ""})
    assert json.loads(status.out)["keys"] == {}


def test_an_inventory_gives_its_hosts_the_same_settings(lab, released):
    (lab.folder / "lab.toml").write_text(
        'key = "rpi4"\n[[host]]\nssh = "pi@one"\nlabels = { ram = "8g" }\n[[host.worker]]\ncount = 2\n'
    )
    code = (
        "from pathlib import Path; from fleetrpc.cli.launch.inventory import read_inventory;"
        "print([(plan.files, plan.workers) for plan in read_inventory(Path('lab.toml')).plans('lab:9190', None)])"
    )
    before, today = lab.spawn(released, "-c", code), lab.python(code)
    assert (before.wait(WAIT_SECONDS), today.wait(WAIT_SECONDS)) == (0, 0), today.err
    assert today.out == before.out
