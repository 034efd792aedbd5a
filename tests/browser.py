"""What a person does in the dashboard."""

from playwright.sync_api import expect

from lab import TOKEN, WAIT_SECONDS

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=WAIT_SECONDS * 1000)


def sign_in(page, url, token=TOKEN):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def visit(page, lab, place="", token=TOKEN):
    sign_in(page, f"http://{lab.address}/#/{place}", token)
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def go(page, place):
    """Follow a link within the dashboard, and wait until its page is drawn."""
    page.evaluate(
        """async (hash) => {
            if (hash === location.hash) return;
            location.hash = hash;
            await new Promise((resolve) => addEventListener("hashchange", resolve));
        }""",
        f"#/{place}",
    )
    expect(page.locator("h1")).to_be_visible()


def shows(page, *texts):
    for text in texts:
        expect(page.locator("body")).to_contain_text(text)


def ask(page, action):
    page.locator("main").get_by_role("button", name=action, exact=True).click()


def confirm(page, action, **fields):
    for name, value in fields.items():
        page.locator(f"dialog [name={name}]").fill(value)
    page.locator("dialog").get_by_role("button", name=action, exact=True).click()


def act(page, action, **fields):
    ask(page, action)
    confirm(page, action, **fields)


def download(page, link):
    with page.expect_download() as started:
        page.get_by_role("link", name=link, exact=True).click()
    return started.value.path()
