"""Playwright drives only a Firefox of its own making, so the system's is driven through Marionette."""

import json

import pytest
from marionette_driver import By, Keys
from marionette_driver.marionette import Marionette

from lab import TOKEN, WAIT_SECONDS, free_port, is_listening, program, until

pytestmark = pytest.mark.slow


@pytest.fixture
def firefox(lab):
    port, nowhere = free_port(), free_port()
    preferences = {"marionette.port": port, "network.proxy.type": 1, "network.proxy.failover_direct": False}
    for scheme in "http", "ssl":  # so that what Firefox fetches for itself goes nowhere; the loopback is never proxied
        preferences |= {f"network.proxy.{scheme}": "127.0.0.1", f"network.proxy.{scheme}_port": nowhere}
    (profile := lab.folder / "profile").mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    flags = "--headless", "--marionette", "--profile", profile
    process = lab.spawn(program("firefox-esr", "firefox"), *flags, env={"HOME": str(lab.folder)})
    until(lambda: is_listening(port))
    browser = Marionette(port=port)
    browser.start_session({"acceptInsecureCerts": True, "timeouts": {"implicit": round(1000 * WAIT_SECONDS)}})
    yield browser
    browser.delete_session()
    process.terminate()
    process.wait(WAIT_SECONDS)


def test_signing_in_and_a_live_page_with_tls_behind_a_prefix(lab, firefox):
    def find(path):
        return firefox.find_element(By.XPATH, path)

    lab.start_tracker()
    firefox.navigate(lab.behind_nginx(tls=True) + "#/workers")
    find("//input[@name='token']").send_keys(TOKEN + Keys.ENTER)
    find("//h1[.='No workers yet']")
    lab.start_worker()
    lease = lab.connect(user="alice").acquire("board", duration=600)
    find("//tr[contains(., 'alice')]//button[.='Revoke']").click()
    find(f"//dialog//li[contains(., '{lease}')]")
    find("//dialog//input").send_keys("from Firefox" + Keys.ENTER)
    assert "from Firefox" in lab.await_end(lease)["detail"]
