import pytest
from playwright.sync_api import sync_playwright

from lab import program


@pytest.fixture
def context():
    """Playwright keeps an event loop running on this thread, so it must not outlast a test."""
    with sync_playwright() as playwright:
        path = program("chromium", "chromium-browser", "google-chrome")
        with playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"]) as browser:
            context, errors = browser.new_context(ignore_https_errors=True), []
            context.on("weberror", lambda problem: errors.append(problem.error))
            context.on("dialog", errors.append)
            context.on("console", lambda each: "Content Security Policy" in each.text and errors.append(each.text))
            yield context
            assert errors == []


@pytest.fixture
def page(lab, context):
    lab.start_tracker()
    return context.new_page()
