"""Live updates move neither the reader's place nor the focus, and the keyboard can do everything."""

import re
import sys

import pytest
from playwright.sync_api import expect

from browser import shows, visit
from lab import until

pytestmark = pytest.mark.slow

# The number of the line at the top of the log's window.
TOP_LINE = """(log) => {
    const { left, top } = log.getBoundingClientRect();
    const { startContainer, startOffset } = document.caretRangeFromPoint(left + 15, top + 30);
    return startContainer.data.slice(startOffset).match(/<(\\d+)>/)[1];
}"""
PRINTS_IN_BURSTS = """
import os, sys, time
for burst in range(3):
    for n in range(6000): print(f"<{burst * 6000 + n}>", "x" * 70)
    sys.stdout.flush()
    while not os.path.exists(f"{sys.argv[1]}/{burst}"): time.sleep(0.05)
"""


@pytest.mark.parametrize("place", ["", "workers", "leases"])
def test_the_focus_stays_with_its_lease_while_rows_come_and_go(lab, page, place):
    lab.start_worker("w2")
    lab.connect(user="alice").acquire("board", duration=600)
    visit(page, lab, place)
    page.locator("tr", has_text="alice").get_by_role("button", name="Revoke").focus()
    lab.start_worker("w1")
    lab.connect(user="bob").acquire("board", duration=600, tags={"a": "new column"})
    shows(page, "bob")
    page.keyboard.press("Enter")
    expect(page.locator("dialog h2")).to_have_text("End alice's lease on w2 now?")


@pytest.mark.parametrize("place", ["workers", "workers/w1"])
def test_a_focused_drain_does_not_turn_into_revoke(lab, page, place):
    lab.start_worker()
    visit(page, lab, place)
    page.get_by_role("button", name="Drain").focus()
    lab.connect(user="alice").acquire("board", duration=600)
    shows(page, "Revoke")
    expect(page.locator(":focus")).to_have_text("Drain")


@pytest.mark.parametrize("place", ["jobs", "queue"])
def test_the_focus_stays_with_its_job(lab, page, place):
    first = lab.client.submit("absent", ["true"])
    visit(page, lab, place)
    page.get_by_role("link", name=first.id).focus()
    shows(page, lab.client.submit("absent", ["true"], priority=5).id)
    expect(page.locator(":focus")).to_have_text(first.id)


def test_the_row_that_is_being_read_stays_where_it_is(lab, page):
    jobs = [lab.client.submit("absent", ["true"]) for _ in range(40)]
    visit(page, lab, "jobs")
    row = page.get_by_role("link", name=jobs[20].id)
    row.evaluate("(link) => link.scrollIntoView()")
    before = row.bounding_box()["y"]
    shows(page, [lab.client.submit("absent", ["true"]) for _ in range(3)][-1].id)
    assert row.bounding_box()["y"] == pytest.approx(before, abs=2)


def open_live_log(lab, page):
    lab.start_worker()
    job = lab.client.submit("board", [sys.executable, "-c", PRINTS_IN_BURSTS, str(lab.folder)])
    until(lambda: b"<5999>" in lab.http("GET", f"/api/v1/jobs/{job.id}/log.txt").body)
    visit(page, lab, f"jobs/{job.id}")
    (log := page.locator(".log")).scroll_into_view_if_needed()
    return log


def test_a_live_log_follows_its_end(lab, page):
    log = open_live_log(lab, page)
    (lab.folder / "0").touch()
    shows(page, "<11999>")
    assert int(log.evaluate(TOP_LINE)) > 11900


def test_a_live_log_stays_where_it_was_scrolled_to(lab, page):
    log = open_live_log(lab, page)
    log.evaluate("(log) => log.scrollBy(0, -5000)")
    before = log.evaluate(TOP_LINE)
    (lab.folder / "0").touch()
    shows(page, "It goes on when you scroll to its end.")
    assert log.evaluate(TOP_LINE) == before
    log.evaluate("(log) => log.scrollTo(0, log.scrollHeight)")
    (lab.folder / "1").touch()
    shows(page, "<17999>")


def test_earlier_lines_come_above_those_that_are_being_read(lab, page):
    log = open_live_log(lab, page)
    log.evaluate("(log) => log.scrollTo(0, 200)")
    before = log.evaluate(TOP_LINE)
    page.get_by_role("button", name="Show earlier").click()
    shows(page, f"<{int(before) - 100}>")
    assert log.evaluate(TOP_LINE) == before


def test_the_keyboard_copies_the_shell_command(lab, page, context):
    context.grant_permissions(["clipboard-read"])
    lab.start_worker()
    visit(page, lab, "workers/w1")
    page.get_by_role("button", name="Copy").press("Enter")
    assert page.evaluate("navigator.clipboard.readText()") == page.locator(".copyable").inner_text()


@pytest.mark.parametrize("place", ["?span=10m", "usage?span=10m"])
def test_the_keyboard_reads_a_plots_values(lab, page, place):
    lab.start_worker()
    visit(page, lab, place)
    plot, readout = page.locator(".columns").first, page.locator("output").first
    plot.press("Home")
    expect(readout).to_be_visible()
    expect(readout).to_have_text(re.compile(": 0 of 0 busy"))
    plot.press("End")
    expect(plot.locator(":scope > div").last).to_have_class("chosen")
