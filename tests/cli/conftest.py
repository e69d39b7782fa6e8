"""Headless Chromium, for the tests of pages."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
NO_LOOKUPS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, NO_LOOKUPS])


@pytest.fixture
def page(browser):
    """Its content policy is off, so that only the escaping stands between a name and the page."""
    context, loads = browser.new_context(bypass_csp=True), []
    context.on("request", lambda request: request.is_navigation_request() or loads.append(request.url))
    yield (opened := context.new_page())
    assert not opened.locator("script, #planted").count()
    assert opened.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert not [url for url in loads if not url.startswith("data:")]
    context.close()
