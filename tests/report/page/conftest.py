"""Opens pages in headless Chromium, and fails a test whose page logs a fault or asks for a URL."""

import os

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.browser import find_chromium


@pytest.fixture(scope="module")
def browser():
    if (program := find_chromium()) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    faults, contexts = [], []

    def visit(file, loads=(), tolerates=None, **options):
        """`loads` are the files that the page may ask for beside itself."""
        allowed = {path.resolve().as_uri() for path in (file, *loads)}
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)

        def logged(message):
            if not (tolerates and tolerates in message.text):
                faults.append(message.text)

        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url in allowed or faults.append(request.url))
        page.goto(file.as_uri())
        if page.locator("#chart-specs").count():
            page.wait_for_selector("body[data-charts=drawn]")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
