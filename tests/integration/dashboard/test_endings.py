"""A destructive action shows what it will end, ends that and nothing else, and then shows that it has."""

import signal
import sqlite3

import pytest
from playwright.sync_api import expect

from browser import act, ask, confirm, shows, visit
from lab import until

pytestmark = pytest.mark.slow

SWEEP = {"sweep": "a"}
CHANGED = "This has changed meanwhile, so nothing was done."


def lists(page, *texts):
    expect(page.locator("dialog li")).to_contain_text(texts)
    expect(page.locator("dialog li")).to_have_count(len(texts))


def states(*jobs):
    return [job.info()["state"] for job in jobs]


def start_running(client, **options):
    job = client.submit("board", ["sleep", "600"], **options)
    until(lambda: states(job) == ["running"])
    return job


def test_cancelling_the_queued_jobs_of_a_sweep_spares_running_and_later_ones(lab, page):
    lab.start_worker()
    alice, bob = lab.connect(user="alice"), lab.connect(user="bob")
    running = start_running(alice, tags=SWEEP)
    queued = [each.submit("absent", ["true"], tags=SWEEP) for each in (alice, bob)]
    visit(page, lab, "jobs?tag=sweep%3Da&state=queued")
    ask(page, "Cancel all")
    shows(page, "2 jobs: 1 queued of bob, 1 queued of alice.")
    later = bob.submit("absent", ["true"], tags=SWEEP)
    confirm(page, "Cancel all")
    shows(page, "Cancelled 2 jobs")
    assert states(running, *queued, later) == ["running", "cancelled", "cancelled", "queued"]


def test_a_sweep_is_not_cancelled_with_a_follower_that_was_not_shown(lab, page):
    first = lab.client.submit("absent", ["true"], tags=SWEEP)
    visit(page, lab, "jobs?tag=sweep%3Da")
    ask(page, "Cancel all")
    lists(page, first.id)
    second = lab.client.submit("absent", ["true"], tags=SWEEP, after=first)
    confirm(page, "Cancel all")
    shows(page, CHANGED)
    lists(page, first.id, second.id)
    assert states(first, second) == ["queued", "queued"]


def test_a_job_that_was_listed_as_queued_and_has_begun_is_spared(lab, page):
    job = lab.client.submit("board", ["sleep", "600"], tags=SWEEP)
    visit(page, lab, "jobs?tag=sweep%3Da&state=queued")
    ask(page, "Cancel all")
    lists(page, job.id)
    lab.start_worker(state="busy")
    until(lambda: states(job) == ["running"])
    confirm(page, "Cancel all")
    shows(page, "Cancelled 0 jobs", "had begun or ended meanwhile")
    assert states(job) == ["running"]


def test_a_user_is_told_that_the_jobs_of_others_are_left(lab, page):
    token = lab.token("alice")
    own, other = (each.submit("absent", ["true"], tags=SWEEP) for each in (lab.connect(token=token), lab.client))
    visit(page, lab, "jobs?tag=sweep%3Da", token)
    ask(page, "Cancel all")
    shows(page, "That leaves 1 job of other users.")
    lists(page, own.id)
    confirm(page, "Cancel all")
    shows(page, "Cancelled 1 job")
    assert states(own, other) == ["cancelled", "queued"]


def test_cancelling_a_job_names_all_that_follow_it(lab, page):
    first = lab.client.submit("absent", ["true"])
    second = lab.client.submit("absent", ["true"], after=first)
    third = lab.client.submit("absent", ["true"], after=second)
    visit(page, lab, f"jobs/{first.id}")
    shows(page, "Waiting for it", second.id)
    ask(page, "Cancel job")
    lists(page, first.id, second.id, third.id)


@pytest.mark.parametrize("place", ["", "workers", "workers/w1", "leases"])
def test_revoking_a_lease_names_its_job(lab, page, place):
    lab.start_worker()
    job = start_running(lab.connect(user="alice"))
    visit(page, lab, place)
    ask(page, "Revoke")
    lists(page, "alice's lease", f"alice's running job {job.id}")


def test_a_drains_deadline_is_not_set_for_a_lease_that_was_not_shown(lab, page):
    lab.start_worker()
    first = lab.acquire()
    visit(page, lab, "workers")
    ask(page, "Drain")
    page.locator("dialog [name=minutes]").fill("0")
    lists(page, first)
    lab.client.release(first)
    second = lab.acquire()
    confirm(page, "Drain")
    shows(page, CHANGED)
    lists(page, second)
    assert lab.worker()["drain"] is None


def test_a_drain_does_not_claim_to_end_a_job_that_has_a_checkpoint(lab, page):
    lab.start_worker()
    job = start_running(lab.client, checkpoint="saved")
    follower = lab.client.submit("absent", ["true"], after=job)
    visit(page, lab, "workers")
    ask(page, "Drain")
    page.locator("dialog [name=minutes]").fill("0")
    shows(page, f"Job {job.id} then goes back to the queue")
    lists(page, "lease")
    confirm(page, "Drain")
    until(lambda: states(job, follower) == ["queued", "queued"])


def test_forgetting_the_worker_of_a_part_ends_only_that_part(lab, page):
    workers = {name: lab.start_worker(name) for name in ("w1", "w2")}
    lease = lab.acquire(same_host=2)
    (part,) = lab.api(f"leases/{lease}")["parts"]
    workers[part].stop(signal.SIGKILL)
    lab.await_state(part, "offline")
    visit(page, lab, f"workers/{part}")
    ask(page, "Forget")
    lists(page, f"{part}'s part of")
    confirm(page, "Forget")
    until(lambda: lab.api("workers")["total"] == 1)
    assert lab.attach(lease).run(["echo", "on"]).stdout == b"on\n"


def test_forgetting_a_worker_says_that_its_drain_goes_too(lab, page):
    lab.start_worker().stop()
    lab.await_state("w1", "offline")
    lab.client.drain("w1", reason="smoke came out")
    visit(page, lab, "workers")
    ask(page, "Forget")
    lists(page, "its drain by admin (smoke came out)")


def test_a_release_on_an_offline_worker_is_shown_as_stored(lab, page):
    worker = lab.start_worker()
    lease = lab.acquire()
    worker.stop(signal.SIGKILL)
    lab.await_state("w1", "offline")
    visit(page, lab, f"leases/{lease}")
    act(page, "Release")
    shows(page, "The order is stored", "it is to end")
    assert "the lease is to end" in lab.run("status").out


def test_new_limits_first_name_unknown_keys_and_what_they_end(lab, page):
    lab.start_worker()
    lease = lab.connect(token=lab.token("alice")).acquire("board", duration=600)
    visit(page, lab, "tokens")
    ask(page, "Set limits")
    page.locator("dialog [name=keys]").fill("board gpu")
    shows(page, 'No worker has the key "board gpu".')
    lists(page, f"alice's lease {lease} on w1")
    assert lab.api("tokens")["items"][0]["limits"]["keys"] is None


def test_only_the_limit_that_was_edited_is_sent(lab, page):
    lab.token("alice", max_time=100)
    visit(page, lab, "tokens")
    ask(page, "Set limits")
    lab.run("token", "update", "alice", "--max-priority", "3", "--max-time", "1h")
    confirm(page, "Set limits", devices="2")
    expect(page.locator("dialog")).to_be_hidden()
    limits = lab.api("tokens")["items"][0]["limits"]
    assert limits == {"max_devices": 2, "max_priority": 3, "max_time": 3600, "keys": None}


def test_a_token_is_not_revoked_with_work_that_was_not_shown(lab, page):
    alice = lab.connect(token=lab.token("alice"))
    first = alice.submit("absent", ["true"])
    visit(page, lab, "tokens")
    ask(page, "Revoke")
    lists(page, first.id)
    second = alice.submit("absent", ["true"])
    confirm(page, "Revoke")
    shows(page, CHANGED)
    lists(page, first.id, second.id)
    confirm(page, "Revoke")
    shows(page, "only the tracker's own token")


@pytest.mark.parametrize("name", ["alice ", " ", ".", ".."])
def test_an_oddly_named_token_of_an_earlier_release_can_be_revoked(lab, page, name):
    def rename():
        with sqlite3.connect(lab.folder / "state" / "tracker.db") as database:
            database.execute("UPDATE tokens SET name = ?", [name])
        database.close()

    lab.token("old")
    lab.restart_tracker(rename)
    visit(page, lab, "tokens")
    act(page, "Revoke")
    shows(page, "only the tracker's own token")


def test_a_dialog_closes_when_its_token_is_revoked(lab, page):
    token = lab.token("alice", "admin")
    visit(page, lab, "tokens", token)
    ask(page, "New token")
    lab.run("token", "revoke", "alice")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    expect(page.locator("dialog")).to_be_hidden()


def test_going_back_while_the_tracker_is_slow_calls_the_action_off(lab, page):
    job = lab.client.submit("absent", ["true"])
    visit(page, lab, f"jobs/{job.id}")
    ask(page, "Cancel job")
    lists(page, job.id)
    held = []
    page.route("**/whoami", lambda route: held.append(route))
    confirm(page, "Cancel job")
    confirm(page, "Back")
    page.unroute("**/whoami")  # which lets them go on
    expect(page.locator("dialog .refusal")).to_have_text("It was called off.")
    assert states(job) == ["queued"]
