"""What the pages say is so."""

import re
import signal
import sqlite3
import time

import pytest
from playwright.sync_api import expect

from browser import shows, visit
from lab import until

pytestmark = pytest.mark.slow


def test_a_job_says_that_its_worker_is_gone_and_then_that_it_avoids_it(lab, page):
    first = lab.start_worker()
    job = lab.client.submit("board", ["sleep", "600"])
    lab.await_state("w1", "busy")
    lab.start_worker("w2")
    lab.closing.enter_context(lab.request())
    visit(page, lab, f"jobs/{job.id}")
    first.stop(signal.SIGKILL)
    shows(page, "its worker w1 is out of touch")
    lab.start_worker(state=None)
    shows(page, "all busy (workers with key 'board': 1 busy); it passes over w1")


def test_past_use_is_set_against_the_workers_of_that_time(lab, page):
    start = time.time() - 1800
    with sqlite3.connect(lab.folder / "state" / "tracker.db") as database:
        for name in "abc":
            row = name, name, start, start + 600
            database.execute(
                "INSERT INTO leases (id, worker, started, ended, key, user, outcome, detail) "
                "VALUES (?, ?, ?, ?, 'board', 'u', 'released', '')",
                row,
            )
    database.close()
    lab.start_worker()
    visit(page, lab, "?span=1h")
    expect(page.locator(".columns [title$=': 3 of 3 busy']").first).to_be_attached()
    expect(page.locator(".scale").first).to_have_text("30")


def test_a_request_for_several_kinds_is_shown_as_that_under_each(lab, page, threads):
    threads.submit(lab.connect().request_many, ["a100", "rpi4", "rpi4"])
    visit(page, lab, "queue?key=rpi4")
    expect(page.locator("[data-title=Wants] p")).to_have_text(["a100", "2 × rpi4"])  # noqa: RUF001
    expect(page.locator("[data-title=Place]")).to_have_text("–")  # noqa: RUF001


def test_a_quarantine_is_a_recent_failure_and_a_drain_does_not_hide_it(lab, page):
    lab.start_worker("w1", "--health-probe", "echo no power; false", state="quarantined")
    lab.run("drain", "w1", "--reason", "new fan")
    visit(page, lab, "workers/w1")
    expect(page.locator(".callout p")).to_have_text([re.compile("no power"), "drained by admin: new fan"])
    expect(page.locator(".card", has_text="Recent failures").locator("tbody tr")).to_contain_text(["no power"])
    expect(page.locator(".card", has_text="History of states").locator(".badge").first).to_have_text("drained")


def test_an_offline_worker_shows_the_reason_of_its_drain(lab, page):
    lab.start_worker().stop()
    lab.await_state("w1", "offline")
    lab.run("drain", "w1", "--reason", "sent for repair")
    visit(page, lab)
    shows(page, "drained by admin: sent for repair")


def test_a_stopping_worker_says_so(lab, page):
    worker = lab.start_worker()
    lab.closing.enter_context(lab.request())
    worker.send_signal(signal.SIGTERM)
    visit(page, lab, "workers")
    shows(page, "the worker is stopping")


def test_commands_that_failed_are_not_green(lab, page):
    lab.start_worker()
    for arguments in ["true"], ["--timeout", "0.1", "--", "sleep", "60"], ["--", "sh", "-c", "kill -SEGV $$"]:
        lab.run("run", "--key", "board", *arguments)
    job = lab.client.submit("board", ["false"])
    visit(page, lab, "timeline")
    expect(page.locator(".lane a")).to_have_class(["good", "bad", "bad", "bad"])
    page.goto(f"http://{lab.address}/#/jobs/{job.id}")
    expect(page.locator("[data-title=Outcome] .bad")).to_have_text("failed")


def test_lengths_of_time_are_not_cut_short(lab, page):
    visit(page, lab)
    written = "async (all) => all.map((await import('./dashboard/format.js')).duration)"
    assert page.evaluate(written, [0, 0.25, 9.5, 59.7, 179, 7140, 90000]) == [
        *("0 s", "250 ms", "9.5 s", "1 min", "2 min 59 s", "1 h 59 min", "1 d 1 h")
    ]


def test_a_job_without_outputs_offers_no_link(lab, page):
    lab.start_worker()
    job = lab.client.submit("board", ["true"], download=["absent"], timeout=179, retries=1, labels={"os!": "x"})
    visit(page, lab, f"jobs/{job.id}")
    shows(page, "none (it asked for absent)", "2 min 59 s", "0 of 1 used", "os!=x", "Ended")
    expect(page.get_by_role("link", name="absent")).to_have_count(0)


def test_a_block_of_the_timeline_opens_its_lease_with_the_date(lab, page):
    lab.start_worker()
    with lab.request() as session:
        lease = session.lease_id
    until(lambda: lab.api(f"leases/{lease}")["ended"])
    visit(page, lab, "timeline")
    page.locator(".lane a").click()
    shows(page, f"Lease {lease}", time.strftime("%b %-d, %Y", time.localtime(lab.api(f"leases/{lease}")["started"])))


def test_usage_is_shown_by_user_key_and_tag(lab, page):
    lab.start_worker()
    lab.connect(user="alice").submit("board", ["true"], tags={"sweep": "lr"}).wait()
    visit(page, lab, "usage")
    expect(page.locator(".meter a")).to_have_text("alice")
    page.get_by_role("link", name="By key").click()
    expect(page.locator(".meter a")).to_have_text("board")
    page.get_by_role("link", name="By tag").click()
    page.get_by_label("tag").fill("sweep")
    page.keyboard.press("Enter")
    expect(page.locator(".meter a")).to_have_text("lr")


def test_a_worker_shows_its_gpus_readings_and_outside_use(lab, page, gpus):
    gpus.set(temperature=71)
    gpus.start_worker()
    gpus.start_outsider()
    visit(page, lab, "workers")
    shows(page, "another process is using the GPU")
    page.get_by_role("link", name="w1", exact=True).click()
    shows(page, "GPU 0", "71 °C", "another process is using the GPU")
