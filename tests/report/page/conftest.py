"""Opens pages in Chromium and in Firefox. A test fails if its page logs an error or loads a URL."""

import os

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.browser import find_chromium, find_firefox

# Firefox resolves no names, so its telemetry, updates and other services can reach nothing.
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.auto": False,
    "browser.region.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
    # Playwright cannot follow Back into the page cache, which it turns off in Chromium too.
    "browser.sessionhistory.max_total_viewers": 0,
}


@pytest.fixture(scope="module")
def driver():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, driver):
    program = find_chromium() if request.param == "chromium" else find_firefox()
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {request.param} on the PATH")
    # This channel drives an ordinary Firefox over WebDriver BiDi.
    firefox = {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_PREFERENCES}
    options = firefox if request.param == "firefox" else {}
    launched = getattr(driver, request.param).launch(executable_path=program, **options)
    yield launched
    launched.close()


@pytest.fixture
def visit(browser):
    faults, contexts = [], []

    def visit(file, loads=(), tolerates=None, address="", **options):
        """`loads` are the other files that the page may load, and `address` is its #fragment."""
        allowed = {path.resolve().as_uri() for path in (file, *loads)}
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)

        def logged(message):
            if not (tolerates and tolerates in message.text):
                faults.append(message.text)

        def requested(request):
            if request.url.partition("#")[0] not in allowed and request.url[:5] != "data:":
                faults.append(request.url)

        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", requested)
        page.goto(file.as_uri() + address)
        if page.locator("script").count():
            page.wait_for_selector("body[data-address=shown]")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
