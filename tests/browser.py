"""Real Chromium, for the console."""

import contextlib
import os
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support import missing

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def console(url, key=None, **options):
    """The page, signed in. It fails on a script's error, and on a request to another origin."""
    program = shutil.which("chromium") or missing("chromium is missing; run .ci/install-tools")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])
        page, faults = browser.new_page(viewport={"width": 1280, "height": 900}, **options), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
        page.on("request", lambda sent: url in sent.url or faults.append(sent.url))
        page.goto(f"{url}/console")
        if key:
            sign_in(page, key)
        yield page
        assert not faults


def sign_in(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def open_view(page, title):
    page.get_by_role("link", name=title).press("Enter")


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def screenshot(page, name):
    """Only if `KIMI_SCREENSHOTS` names a folder."""
    if folder := os.environ.get("KIMI_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
