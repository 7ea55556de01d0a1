"""The system's Chromium, driven by Playwright, with no way out of this machine."""

import shutil
from contextlib import contextmanager

import pytest

_OFFLINE = (
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium():
    """Skips the test if Playwright or Chromium is missing. No browser is downloaded."""
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright: pip install playwright")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium: apt-get install chromium")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """A page, with all that it asked for and complained of since it was last sent to a file or a server."""

    def __init__(self, browser, offline=True, **options):
        self.page = browser.new_page(offline=offline, **options)
        self.requests, self.errors = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda message: self.errors.append(message.text))

    def visit(self, place):
        self.requests.clear()
        self.errors.clear()
        self.page.goto(place if isinstance(place, str) else place.as_uri())
        return self.page
