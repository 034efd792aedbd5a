"""Health checks, and what operators can do."""

import signal
import sqlite3

import pytest

from fleetrpc.client import (
    LeaseRevokedError,
    RefusedError,
    RemoteError,
    SessionCrashedError,
    WaitTimeoutError,
    WorkerLostError,
)
from lab import until


def test_a_failing_probe_quarantines_until_it_passes(lab):
    probe = "--probe-interval", "0.2", "--health-probe", "cat $FLEETRPC_WORKER_NAME.ok"
    (lab.folder / "good.ok").touch()
    lab.start_worker("good", *probe)
    lab.start_worker("sick", *probe, state="quarantined")
    assert "--health-probe exited with code 1: cat: sick.ok" in lab.worker("sick")["reason"]
    for function in ["fail", "segfault"] * 5:
        with lab.request() as session, pytest.raises((RemoteError, SessionCrashedError), match="worker good"):
            session.get_function(function)()
    (lab.folder / "good.ok").rename(lab.folder / "sick.ok")
    lab.await_state("good", "quarantined")
    assert lab.request().worker == "sick"


def test_hooks_run_around_each_lease(lab):
    lab.start_worker("w1", "--before-lease", "echo before >> log", "--after-lease", "echo after >> log")
    lab.request().close()
    lab.request()
    assert (lab.folder / "log").read_text().split() == ["before", "after", "before"]


def test_a_failing_hook_sends_the_client_to_another_worker(lab):
    lab.start_worker("stuck", "--before-lease", "sleep 600", "--hook-timeout", "0.2")
    lab.start_worker("fine")
    assert lab.request().worker == "fine"
    assert "--before-lease took longer than 0.2 s" in lab.await_state("stuck", "quarantined")["reason"]


@pytest.mark.slow
def test_a_failed_reset_is_tried_until_it_works(lab):
    lab.start_worker("w1", "--after-lease", "rm resettable", "--probe-interval", "0.1")
    lab.request().close()
    assert "--after-lease" in lab.await_state("w1", "quarantined")["reason"]
    (lab.folder / "resettable").touch()
    lab.await_state("w1", "free")


def test_a_hot_device_is_held_back(lab):
    sensor = lab.folder / "temperature"
    sensor.write_text("81000\n")
    lab.start_worker("w1", "--max-temperature", 70, "--temperature-file", sensor, state="cooling")
    assert "81 °C" in lab.worker()["reason"]
    sensor.with_suffix(".new").write_text("55000\n")
    sensor.with_suffix(".new").rename(sensor)
    assert lab.request().worker == "w1"


@pytest.mark.slow
def test_a_drain_lets_the_lease_finish_and_survives_restarts(lab):
    worker = lab.start_worker("odd/name?")
    with lab.request() as session:
        assert lab.run("drain", "odd/name?", "--reason", "new fan").returncode == 0
        assert session.get_function("scale")(1) == 2
    assert lab.await_state("odd/name?", "drained")["reason"] == "new fan"
    worker.stop()
    lab.restart_tracker()
    lab.start_worker("odd/name?", state="drained")
    assert lab.run("resume", "odd/name?").returncode == 0
    assert lab.request().worker == "odd/name?"


def test_a_drains_deadline_and_revoke_end_the_lease(lab, threads):
    lab.start_worker()
    session = lab.request()
    call = threads.submit(session.get_function("spin"))
    assert lab.run("revoke", session.lease_id, "--reason", "demo at noon").returncode == 0
    with pytest.raises(LeaseRevokedError, match=r"worker w1: .*demo at noon"):
        call.result()
    spin = lab.request().get_function("spin")
    lab.client.drain("w1", "moving racks", deadline=0.2)
    with pytest.raises(LeaseRevokedError, match="moving racks"):
        spin()


def test_sigterm_finishes_the_lease_and_leaves_no_drain(lab):
    worker = lab.start_worker("w1", "--after-lease", "touch reset")
    with lab.request() as session:
        worker.terminate()
        worker.says("stopping when")
        assert session.get_function("scale")(1) == 2
    assert worker.wait(30) == 0
    assert (lab.folder / "reset").exists()
    lab.start_worker()


def test_a_second_sigterm_stops_at_once(lab, threads):
    worker = lab.start_worker()
    call = threads.submit(lab.request().get_function("spin"))
    worker.terminate()
    worker.says("stopping when")
    assert worker.stop(signal.SIGTERM) == 0
    with pytest.raises(WorkerLostError, match="was stopped"):
        call.result()
    assert lab.session_files() == []


def test_a_dead_board_stays_listed_until_it_is_forgotten(lab):
    worker = lab.start_worker()
    with pytest.raises(RefusedError, match="online"):
        lab.client.forget("w1")
    worker.stop()
    lab.tracker.stop(signal.SIGTERM)
    lab.restart_tracker()
    assert lab.client.summary()["keys"]["board"]["offline"] == 1
    assert lab.run("forget", "w1").returncode == 0
    lab.restart_tracker()
    until(lambda: lab.client.summary()["keys"] == {})


def test_state_from_a_newer_release_is_refused(lab):
    lab.start_tracker().stop()
    database = sqlite3.connect(lab.folder / "state" / "tracker.db")
    database.execute("PRAGMA user_version = 999")
    database.close()
    assert "schema version 999, newer" in lab.run("tracker", "--port", 0, "--state-dir", "state").err


def test_a_reset_is_neither_forgotten_nor_cut_short(lab):
    hook = "--after-lease", "echo begun >> log; until [ -e gate ]; do sleep 0.05; done; echo done >> log"
    worker, log = lab.start_worker("w1", *hook), lab.folder / "log"
    lab.request()
    worker.stop()
    worker = lab.start_worker("w1", *hook, state=None)
    until(log.exists)
    worker.terminate()
    worker.says("stopping when")
    (lab.folder / "gate").touch()
    assert worker.wait() == 0
    lab.start_worker("w1", *hook)
    assert log.read_text().split() == ["begun", "done"]


def test_a_worker_that_runs_a_hook_is_shown_as_preparing(lab):
    lab.start_worker("w1", "--after-lease", "until [ -e gate ]; do sleep 0.05; done")
    lab.request().close()
    shown = lab.await_state("w1", "preparing")
    assert (shown["reason"], shown["lease"]) == ("it is running --after-lease", None)
    (lab.folder / "gate").touch()
    lab.await_state("w1", "free")


def test_a_failed_before_lease_quarantines_until_it_passes(lab):
    lab.start_worker("w1", "--before-lease", "echo >> tries; test -e mended", "--probe-interval", 0.05)
    with pytest.raises(WaitTimeoutError):
        lab.request(wait_timeout=1)
    until(lambda: len((lab.folder / "tries").read_text()) > 5)
    assert lab.worker()["state"] == "quarantined"
    assert len(lab.client.leases()) == 1
    (lab.folder / "mended").touch()
    assert lab.request().worker == "w1"
