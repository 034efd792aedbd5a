"""In real Chromium, against a live fleet."""

import contextlib
import http.server
import re
import threading

import pytest
from playwright.sync_api import expect

from browser import MARKUP, act, shows, sign_in, visit
from fleetrpc.client import LeaseRevokedError, SessionCrashedError


def test_from_an_empty_fleet_to_a_busy_one_and_an_admins_actions(lab, page, threads):
    sign_in(page, f"http://{lab.address}/", "wrong")
    shows(page, "does not accept")
    sign_in(page, f"http://{lab.address}/")
    shows(page, f"fleetrpc worker --tracker http://{lab.address} ")
    assert (page.evaluate("document.cookie + JSON.stringify(localStorage)"), page.context.cookies()[0]["httpOnly"]) == (
        "{}",
        True,
    )

    lab.start_worker(MARKUP + "/?#", "--label", f"note={MARKUP}")
    shows(page, "1free of 1")
    with pytest.raises(SessionCrashedError), lab.client.request("board") as session:
        session.get_function("abort")()
    session = lab.closing.enter_context(lab.connect(user="holder").request("board"))
    waiting = threads.submit(lab.connect(user="waiter").request, "board")
    shows(page, "holder", "waiter", "all busy")
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".lane a")).to_have_class(["bad", "active"])
    page.get_by_role("link", name=MARKUP).click()
    shows(page, "SIGABRT", f"note={MARKUP}", "Memory")
    page.reload()
    act(page, "Drain", reason="fan")
    shows(page, "draining by admin: fan")
    act(page, "Revoke", reason="fan")
    shows(page, "drained by admin: fan")
    with pytest.raises(LeaseRevokedError, match="fan"):
        session.get_function("sleep")(600)
    act(page, "Resume")
    waiting.result().close()

    lab.restart_tracker(meanwhile=lambda: shows(page, "Lost the tracker"))
    expect(page.get_by_role("alert")).to_be_empty()
    page.get_by_role("button", name="Sign out").click()
    shows(page, "Paste a token")


@pytest.mark.slow
def test_a_viewer_on_a_phone_behind_a_prefix_follows_a_job(lab, page):
    lab.start_worker()
    script = f"echo '{MARKUP}'; until [ -e {lab.folder}/gate ]; do sleep 0.1; done; echo finally >&2"
    job, url = lab.client.submit("board", ["sh", "-c", script]), lab.behind_nginx()
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    sign_in(page, f"{url}#/jobs/{job.id}", lab.token("screen", "viewer"))
    expect(page.locator(".log")).to_have_text(MARKUP)
    expect(page.locator("main button")).to_have_count(0)
    (lab.folder / "gate").touch()
    expect(page.locator(".log .stderr")).to_have_text("finally")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 24)"
    for place, title in (
        ("", "Overview"),
        ("workers", "Workers"),
        ("workers/w1", "w1"),
        ("timeline", "Timeline"),
        ("jobs", "Jobs"),
    ):
        page.goto(f"{url}#/{place}")
        expect(page.locator("h1")).to_have_text(re.compile(f"^{title}"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, place


def test_long_lists_are_paged_and_filters_are_in_the_address(lab, page):
    for _ in range(60):
        lab.client.submit("absent", ["true"])
    lab.client.submit("rare", ["true"])
    sign_in(page, f"http://{lab.address}/#/queue")
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody tr")).to_have_count(11)
    page.get_by_label("key").select_option("rare")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert page.url.endswith("#/queue?key=rare")


class Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


ATTEMPTS = """async (base) => {
    const drain = `http://${base}/api/v1/workers/w1/drain`;
    const socket = `ws://${base}/ws/client`;
    const settle = (promise) => promise.then(() => "allowed", () => "blocked");
    await settle(fetch(drain, { method: "POST", credentials: "include", mode: "no-cors", body: "{}" }));
    return Promise.all([
        settle(fetch(drain, { method: "POST", credentials: "include", headers: { "X-Requested-With": "x" } })),
        settle(fetch(`http://${base}/api/v1/summary`, { credentials: "include" })),
        settle(new Promise((onopen, onerror) => Object.assign(new WebSocket(socket), { onopen, onerror }))),
    ]);
}"""


def test_another_origin_on_the_same_host_can_do_nothing(lab, page):
    lab.start_worker()
    sign_in(page, f"http://{lab.address}/")
    shows(page, "Overview")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other, contextlib.ExitStack() as stack:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        stack.callback(other.shutdown)
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert page.evaluate(ATTEMPTS, lab.address) == ["blocked"] * 3
    assert lab.worker()["state"] == "free"


def test_a_held_lease_shows_its_end_and_who_is_attached(lab, page):
    lab.start_worker()
    lease = lab.acquire()
    sign_in(page, f"http://{lab.address}/#/workers")
    expect(page.locator("main")).to_contain_text(re.compile(r"until \w+ \d+, \d\d:\d\d \(in .*\), attached: nobody"))
    lab.closing.enter_context(lab.connect(user=MARKUP).attach(lease))
    shows(page, f"attached: {MARKUP}")


def test_jobs_show_their_tags_and_are_filtered_by_them(lab, page):
    tagged, other = (lab.client.submit("board", ["true"], tags={"sweep": each}).id for each in (MARKUP, "other"))
    sign_in(page, f"http://{lab.address}/#/jobs")
    shows(page, f"sweep={MARKUP}", other)
    page.get_by_label("tag").fill(f"sweep={MARKUP}")
    page.keyboard.press("Enter")
    expect(page.locator("main")).not_to_contain_text(other)
    shows(page, tagged)


def test_back_puts_a_filter_box_back_too(lab, page):
    job = lab.client.submit("board", ["true"])
    visit(page, lab, "jobs")
    page.get_by_label("search").fill("nothing like it")
    page.keyboard.press("Enter")
    shows(page, "No job matches")
    page.go_back()
    shows(page, job.id)
    expect(page.get_by_label("search")).to_have_value("")


def test_a_slow_page_says_that_it_is_loading_and_blocks_no_other(lab, page):
    unanswered = []
    page.route("**/api/v1/jobs?*", lambda route: unanswered.append(route))
    visit(page, lab, "queue")
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("status")).to_be_visible()
    page.get_by_role("link", name="Leases").click()
    shows(page, "Nobody has leased a device yet")
    assert len(unanswered) == 1
