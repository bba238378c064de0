"""Chromium, and a page in it that must show the dashboard without a fault."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.fleet_waiting import DEADLINE_SECONDS

expect.set_options(timeout=DEADLINE_SECONDS * 1000)


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic", "--disable-sync"]
        )


@contextmanager
def opened(browser, origin, **device):
    """Fails the test if the page logs a fault, opens a dialog or asks anyone but the operator."""
    page = browser.new_page(**device)
    faults = page.faults = []
    page.set_default_timeout(DEADLINE_SECONDS * 1000)
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
    page.goto(origin)
    yield page
    page.close()
    assert faults == []


def chart(page, title):
    return page.locator(f'[data-chart="{title}"]')
