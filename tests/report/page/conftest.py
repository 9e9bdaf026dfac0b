"""Opens pages in Chromium and in Firefox. A test fails if its page logs an error or loads a URL."""

import os

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.browser import find_chromium, find_firefox

LAPTOP = {"width": 1366, "height": 768}
RESET = "history.replaceState({}, '', '#'); address.set({}); scrollTo(0, 0)"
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
    "dom.ipc.processPrelaunch.enabled": False,  # spare processes only cost time here
    "fission.autostart": False,
    # Playwright cannot follow Back into the page cache, which it turns off in Chromium too.
    "browser.sessionhistory.max_total_viewers": 0,
}


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request):
    """The tests of a file share one tab, since opening a window costs more than most of them."""
    program = find_chromium() if request.param == "chromium" else find_firefox()
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {request.param} on the PATH")
    # This channel drives an ordinary Firefox over WebDriver BiDi.
    firefox = {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_PREFERENCES}
    options = firefox if request.param == "firefox" else {}
    with sync_playwright() as playwright:
        browser = getattr(playwright, request.param).launch(executable_path=program, **options)
        page = browser.new_page(offline=True, viewport=LAPTOP)
        page.set_default_timeout(60_000)
        yield page
        browser.close()


@pytest.fixture
def visit(tab):
    faults, allowed = [], set()

    def requested(request):
        if request.url.partition("#")[0] not in allowed and not request.url.startswith("data:"):
            faults.append(request.url)

    listeners = {
        "console": lambda message: faults.append(message.text),
        "pageerror": lambda error: faults.append(str(error)),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
        "request": requested,
    }

    def visit(file, loads=(), address="", viewport=LAPTOP):
        """`loads` are the other files that the test may open, and `address` is a #fragment."""
        allowed.update(path.resolve().as_uri() for path in (file, *loads))
        if tab.viewport_size != viewport:
            tab.set_viewport_size(viewport)
        if tab.url.partition("#")[0] == file.as_uri():
            if not address:  # the address holds all of the page's state, so this resets the page
                tab.evaluate(RESET)
                return tab
            tab.goto("about:blank")  # or else only the fragment would change, with no load
        tab.goto(file.as_uri() + address)
        if tab.locator("script").count():
            tab.wait_for_selector("body[data-address=shown]", state="attached")
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []
