"""Chromium on a page of the test's own server."""

import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")


@contextmanager
def open_tab():
    """Playwright keeps an event loop running on this thread until the block ends."""
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=120_000)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, timeout=120_000)
        tab = browser.new_page()
        tab.set_default_timeout(120_000)
        yield tab
        browser.close()


def ask_on(page, question):
    """Type into whatever has the focus, and return the exchange once it has ended."""
    exchange = page.locator(".exchange").nth(page.locator(".exchange").count())
    page.keyboard.insert_text(question)
    page.keyboard.press("Enter")
    exchange.wait_for()
    page.locator("#send").wait_for()
    return exchange
