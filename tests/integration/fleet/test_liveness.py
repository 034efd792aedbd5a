"""Silence, cut links and restarts."""

import signal

import pytest

from fleetrpc.client import WaitTimeoutError, WorkerLostError
from lab import until

pytestmark = pytest.mark.slow


def test_a_silent_worker_goes_offline_and_its_call_fails(lab, threads):
    lab.start_tracker(heartbeat=0.5)
    _, to_tracker, to_worker = lab.start_forwarded_worker("silent")
    lab.start_worker("healthy")
    call = threads.submit(lab.request(name="silent").get_function("sleep"), 600)
    to_tracker.stall()
    to_worker.stall()
    with pytest.raises(WorkerLostError, match=r"worker silent: .*3 heartbeats"):
        call.result()
    assert "silent for 3 heartbeats" in lab.await_state("silent", "offline")["reason"]
    assert lab.request().worker == "healthy"
    to_tracker.restore()
    to_worker.restore()
    assert lab.request().worker == "silent"


def test_a_frozen_worker_is_not_listed_as_free(lab):
    lab.start_tracker(heartbeat=0.5)
    worker = lab.start_worker()
    worker.send_signal(signal.SIGSTOP)
    lab.await_state("w1", "offline")
    worker.send_signal(signal.SIGCONT)
    assert lab.request().worker == "w1"


def test_a_busy_worker_is_never_offline(lab):
    lab.start_tracker(heartbeat=0.4)
    lab.start_worker()
    holds_the_interpreter = "ctypes.PyDLL(None).sleep(3)"
    assert lab.request().get_function("evaluate")(holds_the_interpreter) == 0
    assert "left" not in lab.tracker.err


def test_a_frozen_tracker_blames_no_worker_for_long(lab):
    lab.start_tracker(heartbeat=0.4)
    worker = lab.start_worker()
    session = lab.request()
    lab.tracker.send_signal(signal.SIGSTOP)
    worker.says("lost the tracker")
    assert session.get_function("scale")(1) == 2
    lab.tracker.send_signal(signal.SIGCONT)
    until(lambda: worker.err.count("joined") == 2)
    assert lab.await_state("w1", "busy")["lease"]["id"] == session.lease_id


def test_a_cut_link_is_its_own_error(lab):
    _, _, to_worker = lab.start_forwarded_worker()
    scale = lab.request().get_function("scale")
    to_worker.cut()
    with pytest.raises(WorkerLostError, match="worker w1"):
        scale(1)
    lab.await_state("w1", "free")


def test_a_lease_that_ends_during_an_outage_is_not_lost(lab):
    _, to_tracker, _ = lab.start_forwarded_worker()
    with lab.request():
        to_tracker.cut()
    lab.await_state("w1", "offline")
    to_tracker.restore()
    assert lab.request().worker == "w1"


def test_a_grant_to_a_frozen_client_is_taken_back(lab):
    lab.start_worker()
    with lab.request():
        frozen = lab.fleetrpc("call", "--key", "board", "scale", "4")
        lab.await_pending(1)
        frozen.send_signal(signal.SIGSTOP)
    lab.await_pending(0)
    with lab.request() as session:
        frozen.send_signal(signal.SIGCONT)
        lab.await_pending(1)
        assert session.get_function("scale")(1) == 2
    assert (frozen.wait(30), frozen.out) == (0, "8\n")


def test_a_tracker_restart_keeps_sessions_requests_and_their_order(lab, threads):
    lab.start_worker()
    holder, served = lab.connect(user="holder").request("board"), []

    def use(tracker, number):
        with tracker.request("board"):
            served.append(number)

    for number in range(5):
        threads.submit(use, lab.connect(), number)
        lab.await_pending(number + 1)
    lab.restart_tracker(meanwhile=holder.listdir)
    lab.await_pending(5)
    assert lab.await_state("w1", "busy")["lease"]["user"] == "holder"
    assert (holder.get_function("scale")(1), served) == (2, [])
    lab.restart_tracker(meanwhile=holder.close)
    until(lambda: len(served) == 5)
    assert served == list(range(5))


def test_a_wait_during_an_outage_says_so(lab):
    lab.start_tracker().stop()
    with pytest.raises(WaitTimeoutError, match="cannot reach the tracker"):
        lab.client.request("board", wait_timeout=0.5)


def test_a_restarted_worker_replaces_its_old_self(lab):
    lab.start_tracker(heartbeat=5)
    old, to_tracker, _ = lab.start_forwarded_worker("pi-1")
    to_tracker.stall()
    old.stop()
    lab.start_worker("pi-1", state=None).says("joined")
    to_tracker.restore()
    lab.tracker.says("replaced")
    assert lab.request().worker == "pi-1"
    assert [worker["state"] for worker in lab.client.summary()["workers"]] == ["busy"]


@pytest.mark.parametrize("work_dir", ["work", "as-on-another-host"])
def test_two_live_workers_cannot_share_a_name(lab, work_dir):
    lab.start_worker("pi-1")
    session = lab.request()
    twin = lab.start_worker("pi-1", "--work-dir", work_dir, state=None)
    assert twin.wait(30) != 0
    assert "a live worker is already named 'pi-1'" in twin.err
    assert session.get_function("scale")(1) == 2


def test_a_worker_may_start_before_its_tracker(lab):
    lab.start_tracker()
    lab.restart_tracker(lambda: lab.start_worker("w1", "--join-timeout", "0", state=None).says("still trying"))
    assert lab.request().worker == "w1"
