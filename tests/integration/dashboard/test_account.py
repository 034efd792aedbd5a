import tarfile
import time

import pytest
from playwright.sync_api import expect

from browser import act, ask, confirm, download, shows, sign_in, visit
from lab import TOKEN

pytestmark = pytest.mark.slow


def test_actions_and_signing_out_say_that_the_tracker_is_down(lab, page):
    lab.start_worker()
    visit(page, lab, "workers")
    shows(page, "w1")
    lab.tracker.stop()
    act(page, "Drain")
    shows(page, "The tracker cannot be reached. Nothing was done.")
    confirm(page, "Back")
    page.get_by_role("button", name="Sign out").click()
    shows(page, "You are still signed in")


def test_a_good_token_is_not_called_wrong_while_the_tracker_is_down(lab, page):
    page.goto(lab.behind_nginx())
    page.get_by_label("Token").fill(TOKEN)
    lab.tracker.stop()
    page.keyboard.press("Enter")
    shows(page, "The tracker cannot be reached.")


def test_a_tab_takes_the_name_that_another_signs_in_with(lab, page, context):
    visit(page, lab, token=lab.token("alice"))
    other = context.new_page()
    other.goto(page.url)
    other.get_by_role("button", name="Sign out").click()
    sign_in(other, page.url, lab.token("bob"))
    shows(page, "bob (user)")


def test_what_one_user_began_is_not_done_as_another(lab, page, context):
    token = lab.token("alice")
    job = lab.connect(token=token).submit("board", ["true"])
    visit(page, lab, f"jobs/{job.id}", token)
    ask(page, "Cancel job")
    context.request.post(f"http://{lab.address}/sign-in", headers={"Authorization": f"Bearer {TOKEN}"})
    confirm(page, "Cancel job")
    shows(page, "Another tab has signed in as admin")
    assert job.info()["state"] == "queued"


@pytest.mark.parametrize("way", ["tls", "prefix", "tls and prefix"])
def test_signing_in_downloading_and_signing_out(lab, context, monkeypatch, way):
    if way == "tls":
        flags = lab.make_certificate()
        monkeypatch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
        url = f"https://{lab.start_tracker(*flags).address}/"
    else:
        lab.start_tracker()
        url = lab.behind_nginx(tls="tls" in way)
    lab.start_worker()
    job, page = lab.client.submit("board", ["sh", "-c", "echo hi | tee out"], download=["out"]), context.new_page()
    sign_in(page, f"{url}#/jobs/{job.id}")
    with tarfile.open(download(page, "out")) as archive:
        assert archive.getmember("out").mtime == pytest.approx(time.time(), abs=600)
    assert download(page, "Download").read_text() == "hi\n"
    assert [cookie["secure"] for cookie in context.cookies()] == ["tls" in way]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert context.cookies() == []
