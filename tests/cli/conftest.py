"""Headless Chromium, for the tests of pages."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from dopafed_common.reports.rendering import RENEWING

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

    def note(request):
        is_renewal = (request.resource_type, request.url) == ("fetch", request.frame.url)
        if not (request.is_navigation_request() or is_renewal):
            loads.append(request.url)

    context.on("request", note)
    yield (opened := context.new_page())
    assert opened.locator("script, #planted").all_text_contents() in ([], [RENEWING])
    assert opened.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert not [url for url in loads if not url.startswith("data:")]
    context.close()
