"""Browser fixtures. A test that uses `tab` runs once in Chromium and once in Firefox."""

from contextlib import closing

import pytest

from tests.support import require_program

_DISABLE_BFCACHE_PREFS = {"browser.sessionhistory.max_total_viewers": 0}
"""Playwright loses track of a page restored from the back/forward cache, and disables it only in Chromium."""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        if request.param == "chromium":
            instance = playwright.chromium.launch(executable_path=require_program("chromium"))
        else:  # This channel drives a stock Firefox, over WebDriver BiDi.
            instance = playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=require_program("firefox-esr"),
                firefox_user_prefs=_DISABLE_BFCACHE_PREFS,
            )
        with closing(instance):
            yield instance


@pytest.fixture
def tab(browser):
    """A page in a new browser context. An uncaught script error or a dialog in that context fails the test."""
    errors = []
    with closing(browser.new_context()) as context:
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("dialog", lambda dialog: errors.append(dialog.message))
        yield context.new_page()
    assert not errors
