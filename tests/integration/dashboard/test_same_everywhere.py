"""One fact, and one person, reads the same on every page and in the terminal, within seconds."""

import getpass
import re
import signal

import pytest
from playwright.sync_api import expect

from browser import act, confirm, go, shows, visit
from lab import until

pytestmark = pytest.mark.slow


def places_of(lease):
    return "", "workers", "workers/w1", "leases", f"leases/{lease}"


def test_the_trackers_own_token_is_the_same_person_as_in_the_terminal(lab, page):
    lab.start_worker()
    lease = lab.run("acquire", "--key", "board", "--for", "10m").out.strip()
    visit(page, lab, "workers/w1")
    expect(page.locator(".copyable")).to_contain_text(f"--lease {lease}")
    go(page, "leases")
    page.get_by_role("link", name="Mine").click()
    expect(page.locator("[data-title=Lease]")).to_have_text([lease])
    act(page, "Release")
    assert lab.await_end(lease)["detail"] == f"{getpass.getuser()} released the lease"


def test_another_holder_of_that_token_says_who_they_are(lab, page):
    lab.start_worker()
    lab.connect(user="alice").acquire("board", duration=600)
    visit(page, lab, "leases")
    page.get_by_role("button", name="Change name").click()
    confirm(page, "Change name", user="alice")
    shows(page, "alice (admin)")
    page.reload()
    expect(page.get_by_role("button", name="Release")).to_be_visible()


def test_the_lease_of_a_killed_worker_is_unconfirmed_everywhere(lab, page):
    worker = lab.start_worker()
    lease = lab.acquire()
    visit(page, lab)
    worker.stop(signal.SIGKILL)
    for place in places_of(lease):
        go(page, place)
        shows(page, "unconfirmed", "at least")
        expect(page.locator("main")).not_to_contain_text("nobody")
    status = lab.run("status").out
    assert "unconfirmed" in status
    assert "at least" in status


def test_a_drains_deadline_is_the_end_of_a_lease_everywhere(lab, page):
    lab.start_worker()
    lease = lab.acquire(7200)
    visit(page, lab)
    shows(page, "(in 1 h 59 min")
    lab.client.drain("w1", reason="move", deadline=600)
    for place in places_of(lease):
        go(page, place)
        shows(page, "(in 9 min", "by a drain")
    assert re.search(r"\(in (9|10) ?m", lab.run("status").out)


def test_a_part_shows_the_end_of_its_lease(lab, page):
    lab.start_workers(2)
    (part,) = lab.api(f"leases/{lab.acquire(7200, same_host=2)}")["parts"]
    visit(page, lab, f"workers/{part}")
    shows(page, "(in 1 h 59 min")


def test_a_drain_of_one_part_is_the_end_of_the_whole_lease(lab, page):
    lab.start_workers(2)
    lease = lab.acquire(7200, same_host=2)
    (part,) = lab.api(f"leases/{lease}")["parts"]
    lab.client.drain(part, deadline=600)
    visit(page, lab, f"leases/{lease}")
    shows(page, "Workers", "w1", "w2", "by a drain")


def test_the_overview_of_a_quiet_fleet_follows_changes_that_have_no_event(lab, page):
    """Each of them would otherwise take the minute after which the page is loaded anyway."""
    lab.start_worker("gone").stop()
    lab.start_worker()
    lease = lab.acquire(7200)
    visit(page, lab)
    shows(page, "attached: nobody", "gone")
    lab.client.extend(lease, 7200)
    shows(page, "(in 3 h")
    lab.attach(lease)
    shows(page, f"attached: {getpass.getuser()}")
    lab.client.forget("gone")
    shows(page, "Every worker is in service.")


def test_a_request_for_one_worker_has_its_true_place(lab, page, threads):
    lab.start_workers(2)
    for name in "w1", "w2":
        lab.acquire(name=name)
    for name in "w1", "w1":
        lab.client.submit("board", ["true"], name=name)
    places = []
    threads.submit(lab.connect().request, "board", name="w2", on_wait=lambda place: places.append(place.position))
    lab.await_pending(3)
    visit(page, lab, "queue?search=board")
    expect(page.locator("[data-title=Place]")).to_have_text(["1", "2", "1"])
    assert until(lambda: places) == [1]


def test_usage_has_the_waiting_of_jobs_that_got_no_device(lab, page):
    lab.client.submit("absent", ["true"], tags={"team": "a"}, wait_timeout=0.2).wait()
    visit(page, lab, "usage?by=tag&tag=team%3Da")
    shows(page, "every value of team", "1 job without a device waited")
    expect(page.locator(".meter a")).to_have_text("a")
    assert "1, waited" in lab.run("usage").out


def test_a_job_names_only_the_outputs_that_it_made(lab, page):
    lab.start_worker()
    job = lab.client.submit("board", ["touch", "one"], download=["one", "two"])
    until(lambda: job.info()["result"])
    visit(page, lab, f"jobs/{job.id}")
    expect(page.locator("dd[data-key=Outputs]")).to_have_text("one")
    expect(page.locator("dd[data-key='Not made']")).to_have_text("two")
