"""The tracker keeps a lease through an outage, and settles it from the worker's report."""

import signal
import time

import pytest

from fleetrpc.client import LeaseRevokedError, SessionCrashedError
from lab import until

pytestmark = pytest.mark.slow


@pytest.fixture
def to_tracker(lab):
    """The link between the tracker and w1, whose clients do not need it."""
    return lab.start_forwarded_worker()[1]


def cut_off(lab, to_tracker):
    to_tracker.cut()
    return lab.await_state("w1", "offline")


def ended(lab, session):
    (lease,) = until(lambda: [each for each in lab.client.leases() if each["id"] == session.lease_id and each["ended"]])
    return lease


def test_a_lease_is_unconfirmed_while_its_worker_is_cut_off(lab, to_tracker):
    session = lab.request()
    assert cut_off(lab, to_tracker)["lease"]["unconfirmed_since"]
    assert "the lease is unconfirmed" in lab.run("status").out
    to_tracker.restore()
    assert lab.await_state("w1", "busy")["lease"]["unconfirmed_since"] is None
    assert [(each["id"], each["ended"]) for each in lab.client.leases()] == [(session.lease_id, None)]


@pytest.mark.parametrize("restarts", [False, True], ids=["the tracker runs on", "the tracker is killed"])
def test_a_token_that_is_revoked_meanwhile_ends_the_lease_when_the_worker_returns(lab, to_tracker, restarts):
    with lab.connect(token=lab.token("leaver")).request("board") as session:
        cut_off(lab, to_tracker)
        lab.http("DELETE", "/api/v1/tokens/leaver")
        if restarts:
            lab.restart_tracker()
        to_tracker.restore()
        with pytest.raises(LeaseRevokedError, match="revoked the token leaver"):
            session.get_function("spin")()


def test_an_unconfirmed_lease_can_be_revoked(lab, to_tracker):
    session = lab.request()
    cut_off(lab, to_tracker)
    lab.client.revoke(session.lease_id, "needed")
    to_tracker.restore()
    assert ended(lab, session)["outcome"] == "revoked"


def test_a_new_token_of_the_same_name_is_not_revoked(lab):
    lab.start_worker()
    lab.token("ci")
    lab.http("DELETE", "/api/v1/tokens/ci")
    with lab.connect(token=lab.token("ci")).request("board") as session:
        seen = lab.worker()["last_seen"]
        until(lambda: lab.worker()["last_seen"] > seen + 1)
        assert session.get_function("scale")(1) == 2


def test_a_lease_that_ends_while_cut_off_gets_its_true_outcome_and_length_once(lab, to_tracker):
    before = time.monotonic()
    session = lab.request()
    cut_off(lab, to_tracker)
    session.get_function("sleep")(1.5)
    session.close()
    longest = time.monotonic() - before
    lab.run("status")  # time passes before the worker returns
    to_tracker.restore()
    lease = ended(lab, session)
    assert lease["outcome"] == "released"
    assert 1.5 <= lease["age"] <= longest
    counts = [line for line in lab.http("GET", "/metrics").body.decode().splitlines() if "ended_total{" in line]
    assert counts == ['fleetrpc_leases_ended_total{key="board",reason="released"} 1.0']


@pytest.mark.parametrize("is_stored", [False, True], ids=["not yet stored", "stored"])
def test_a_lease_that_ends_while_the_tracker_is_down(lab, is_stored):
    lab.start_worker()
    before, lengths = time.monotonic(), []
    session = lab.request()
    if is_stored:
        lab.client.leases()

    def crash():
        with pytest.raises(SessionCrashedError):
            session.get_function("abort")()
        lengths.append(time.monotonic() - before)

    lab.restart_tracker(meanwhile=crash)
    lease = ended(lab, session)
    assert lease["outcome"] == "crashed"
    assert 0 < lease["age"] <= lengths[0]


def test_an_ending_outlasts_a_restart_of_the_worker_too(lab):
    worker = lab.start_worker()
    session = lab.request()
    lab.client.leases()

    def release_and_restart():
        session.close()
        worker.stop(signal.SIGTERM)

    lab.restart_tracker(meanwhile=release_and_restart)
    lab.start_worker()
    assert ended(lab, session)["outcome"] == "released"


@pytest.mark.parametrize("settle", [lambda lab: lab.start_worker(), lambda lab: lab.client.forget("w1")])
def test_a_killed_workers_lease_is_lost_once_it_restarts_or_is_forgotten(lab, settle):
    worker = lab.start_worker()
    session = lab.request()
    worker.stop()
    last_alive = lab.await_state("w1", "offline")["lease"]["unconfirmed_since"]
    settle(lab)
    lease = ended(lab, session)
    assert (lease["outcome"], lease["ended"]) == ("lost", pytest.approx(last_alive, abs=0.001))
