"""`--force`, with which an admin leases a worker that is out of service."""

import pytest

from fleetrpc.client import AuthError, WaitTimeoutError


@pytest.fixture
def broken(lab):
    """A worker whose probe fails while this file exists, and whose --before-lease does too."""
    fault = lab.folder / "fault"
    fault.touch()
    check = f"test ! -e {fault}"
    lab.start_worker("w1", "--health-probe", check, "--before-lease", check, "--probe-interval", 1, state="quarantined")
    return fault


def test_an_admin_repairs_a_quarantined_worker(lab, broken):
    assert lab.run("run", "--name", "w1", "--force", "rm", broken).returncode == 0
    lab.await_state("w1", "free")


def test_a_repair_that_fails_leaves_the_quarantine_and_serves_nobody_else(lab, broken):
    job = lab.client.submit("board", ["true"], priority=9)
    lab.request(force=True).close()
    assert "--health-probe" in lab.await_state("w1", "quarantined")["reason"]
    assert job.info()["attempts"] == []


def test_a_drained_worker_stays_drained_and_its_deadline_spares_the_repair(lab):
    lab.start_worker()
    lab.client.drain("w1", "new fan", deadline=0)
    lease = lab.acquire(force=True)
    lab.restart_tracker()
    assert lab.attach(lease).run(["true"]).returncode == 0
    lab.client.release(lease)
    lab.await_state("w1", "drained")
    with pytest.raises(WaitTimeoutError, match="1 drained"):
        lab.client.request("board", wait_timeout=0.1)


@pytest.mark.parametrize("ask", ["request", "submit"])
def test_only_an_admin_may_force(shared_lab, ask):
    with shared_lab.connect(token=shared_lab.token(ask)) as user, pytest.raises(AuthError, match="--force"):
        user.request("board", force=True) if ask == "request" else user.submit("board", ["true"], force=True)


def test_resume_says_that_a_quarantine_goes_on(lab):
    lab.start_worker("w1", "--health-probe", "echo no card; false", state="quarantined")
    said = lab.run("resume", "w1").out
    assert "it is quarantined" in said
    assert "no card" in said


def test_a_deadline_that_is_added_keeps_the_drains_reason(lab):
    lab.start_worker()
    lab.client.drain("w1", "new card")
    lab.client.drain("w1", deadline=60)
    assert lab.worker()["drain"]["reason"] == "new card"
