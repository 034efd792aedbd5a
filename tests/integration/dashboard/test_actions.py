import shlex

import pytest
from playwright.sync_api import expect

from browser import act, ask, confirm, shows, visit
from lab import until

pytestmark = pytest.mark.slow


def test_an_admin_removes_a_dead_worker(lab, page):
    lab.start_worker().stop()
    visit(page, lab, "workers/w1")
    act(page, "Forget")
    shows(page, "No workers yet")


def test_a_drain_shows_its_deadline(lab, page):
    lab.start_worker()
    lab.acquire()
    visit(page, lab, "workers")
    act(page, "Drain", reason="move", minutes="5")
    shows(page, "draining by admin: move; its lease ends by")
    drain = lab.worker()["drain"]
    assert drain["deadline"] - drain["since"] == pytest.approx(300, abs=1)


def test_a_user_finds_extends_and_releases_their_held_lease(lab, page):
    lab.start_workers(2)
    token = lab.token("alice")
    lab.acquire()
    lease = lab.run("acquire", "--key", "board", "--for", "10m", env={"FLEETRPC_TOKEN": token}).out.strip()
    visit(page, lab, "leases?state=held", token)
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_role("link", name="Mine").click()
    expect(page.locator("[data-title=Lease]")).to_have_text([lease])
    act(page, "Extend", minutes="120")
    shows(page, "(in 2 h")
    act(page, "Release")
    assert until(lambda: lab.api(f"leases/{lease}")["outcome"]) == "released"


def test_a_tag_leads_to_its_sweeps_progress_and_cancels_it(lab, page):
    lab.start_worker()
    lab.client.submit("board", ["true"], tags={"sweep": "a"}).wait()
    *_, other = (lab.client.submit("absent", ["true"], tags={"sweep": name}) for name in "aab")
    visit(page, lab, "jobs")
    page.get_by_role("link", name="sweep=a").first.click()
    shows(page, "1 of 3 jobs finished")
    act(page, "Cancel all")
    shows(page, "Cancelled 2 jobs", "3 of 3 jobs finished")
    assert other.info()["state"] == "queued"


def test_cancelling_a_job_that_has_just_finished_says_so(lab, page):
    job = lab.client.submit("board", ["true"])
    visit(page, lab, f"jobs/{job.id}")
    ask(page, "Cancel job")
    lab.start_worker(state=None)
    job.wait()
    confirm(page, "Cancel job")
    shows(page, f"Job {job.id} had already succeeded")


def test_an_admin_makes_limits_and_revokes_a_token(lab, page):
    visit(page, lab, "tokens")
    act(page, "New token", name="ci", devices="0", keys="a, b")
    token = page.locator("dialog pre").inner_text()
    confirm(page, "Close")
    act(page, "Set limits", minutes="90", keys="")
    shows(page, "1 h 30 min")
    limits = lab.http("GET", "/api/v1/whoami", token=token).json["limits"]
    assert limits == {"max_devices": 0, "max_priority": None, "max_time": 5400, "keys": None}
    act(page, "Revoke")
    shows(page, "only the tracker's own token")


def test_a_user_has_no_page_of_tokens(lab, page):
    visit(page, lab, "tokens", lab.token("alice"))
    shows(page, "this needs admin")
    expect(page.locator("header").get_by_role("link", name="Tokens")).to_have_count(0)


def test_the_command_on_a_workers_page_opens_a_shell_on_it(lab, page):
    lab.start_worker("it's odd")
    visit(page, lab, "workers")
    page.get_by_role("link", name="it's odd").click()
    _, *arguments = shlex.split(page.locator(".copyable").inner_text())
    (typed := lab.folder / "typed").write_text("printenv FLEETRPC_WORKER_NAME\n")
    with typed.open() as keyboard:
        assert "it's odd" in lab.run(*arguments, stdin=keyboard).out
