"""Workers on borrowed hosts."""

import signal

import psutil
import pytest

from fleetrpc.client import WorkerLostError
from lab import WAIT_SECONDS, until

pytestmark = pytest.mark.slow


def evict(worker):
    """As Slurm does, in the order that is hardest to tell from a failure: the worker's own signal comes last."""
    for process in [*reversed(psutil.Process(worker.pid).children(recursive=True)), worker]:
        process.send_signal(signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_leaves_no_entry_behind(lab, number):
    lab.start_worker("w1", "--ephemeral").stop(number)
    until(lambda: lab.api("summary")["keys"] == {})
    lab.restart_tracker()
    assert lab.api("workers")["items"] == []


def test_its_lease_and_its_drain_outlast_a_break_in_its_connection(lab):
    lab.start_tracker(heartbeat=5)  # so that the tracker waits long enough
    _, to_tracker, _ = lab.start_forwarded_worker("w1", "--ephemeral")
    lease = lab.acquire(tags={"run": "7"})
    lab.client.drain("w1")
    to_tracker.cut()
    assert lab.await_state("w1", "offline")["lease"]["unconfirmed_since"]
    to_tracker.restore()
    worker = lab.await_state("w1", "busy")
    assert worker["drain"]
    assert worker["lease"]["tags"] == {"run": "7"}
    assert lab.attach(lease).run(["true"]).returncode == 0


def test_its_lease_outlasts_a_restart_of_the_tracker(lab):
    lab.start_worker("w1", "--ephemeral")
    lease = lab.acquire()
    lab.client.share(lease, "other")
    lab.restart_tracker()
    assert lab.await_state("w1", "busy")["lease"]["shared_with"] == ["other"]


def test_if_it_stays_away_it_is_forgotten_with_its_lease_and_its_drain(lab):
    worker = lab.start_worker("w1", "--ephemeral")
    lease = lab.acquire()
    lab.client.drain("w1")
    worker.stop(signal.SIGKILL)
    assert lab.await_end(lease)["outcome"] == "lost"
    assert lab.api("workers")["items"] == []
    lab.restart_tracker()
    lab.start_worker("w1", "--ephemeral", "--work-dir", lab.folder / "elsewhere", state="free")


def test_it_exits_when_idle_and_not_during_a_lease(lab):
    lab.start_tracker()
    job = lab.client.submit("board", ["sleep", "3"])
    worker = lab.start_worker("w1", "--exit-when-idle", 2, state=None)
    assert job.wait()["state"] == "succeeded"
    assert worker.wait(WAIT_SECONDS) == 0
    assert "--exit-when-idle" in worker.err


def test_workers_of_one_command_are_idle_only_together(lab):
    lab.start_tracker()
    check = f"sleep 4; [ $(pgrep --count --parent $(cat {lab.folder}/manager)) = 2 ]"
    job = lab.client.submit("board", ["sh", "-c", check])
    manager = lab.start_worker("w", "--count", 2, "--exit-when-idle", 2, state=None)
    (lab.folder / "manager").write_text(str(manager.pid))
    assert job.wait()["state"] == "succeeded"
    assert manager.wait(WAIT_SECONDS) == 0


def test_a_job_that_dies_with_its_worker_runs_again(lab):
    worker = lab.start_worker("w1", "--ephemeral")
    job = lab.client.submit(
        "board", ["sh", "-c", f"[ $FLEETRPC_WORKER_NAME = w2 ] || {{ touch {lab.folder}/begun; sleep 60; }}"]
    )
    until((lab.folder / "begun").exists)
    evict(worker)
    lab.start_worker("w2", state=None)
    assert [each["result"]["outcome"] for each in job.wait()["attempts"]] == ["lost", "exited"]


def test_a_command_that_dies_with_its_worker_gives_no_result(lab, threads):
    worker = lab.start_worker("w1", "--ephemeral")
    running = threads.submit(lab.request().run, ["sh", "-c", f"touch {lab.folder}/begun; exec sleep 60"])
    until((lab.folder / "begun").exists)
    evict(worker)
    with pytest.raises(WorkerLostError):
        running.result()


def test_a_command_that_fails_by_itself_keeps_its_result(lab):
    lab.start_worker("w1", "--ephemeral")
    assert lab.client.submit("board", ["sh", "-c", "kill $$"]).wait()["result"]["returncode"] == -signal.SIGTERM


def test_the_history_of_its_key_outlasts_it(lab):
    worker = lab.start_worker("w1", "--ephemeral")
    with lab.request() as session:
        pass
    worker.stop(signal.SIGTERM)
    until(lambda: not lab.worker())
    assert session.lease_id in lab.run("status", "--key", "board", "--history", "--json").out
