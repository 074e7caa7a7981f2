"""The console in Chromium, at a size that the end-to-end test cannot reach."""

import asyncio
import socket
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import uvicorn
from playwright.sync_api import expect

from app.protocol.context import Caller
from app.store import usage
from tests.browser import card, console, open_view, screenshot, sign_in
from tests.stages.admin import HOSTILE, Replica, use_keys
from tests.stages.doubles import Cluster
from tests.support import WEATHER

SESSIONS, KEYS, DAYS = 1_000, 500, 365


def year_of_usage():
    today = datetime.now(UTC).date()
    return {
        usage.Bucket(today - timedelta(days=day), name, "kimi"): Counter(
            requests=1, prompt_tokens=(9 + day % 7) * (1 + number), completion_tokens=100
        )
        for day in range(DAYS)
        for number, name in enumerate([*(f"key-{n}" for n in range(KEYS - 2)), "alice", HOSTILE])
    }


async def fill(folder):
    cluster = await Cluster.start()
    replica = Replica(cluster, folder)
    await replica.store.run(lambda connection: usage.add(connection, year_of_usage()))
    for first in range(0, SESSIONS, 200):
        calls = [
            cluster.send(
                cluster.answer(1),
                caller=Caller(f"key-{n % KEYS}" if n else HOSTILE),
                session=(b"%d" % n,),
                tools=[WEATHER],
            )
            for n in range(first, first + 200)
        ]
        await asyncio.gather(*(call.task for call in calls))
    return replica


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The server's URL, and a function that stops it."""
    use_keys(tmp_path, monkeypatch)
    listener, ready = socket.create_server(("127.0.0.1", 0)), threading.Event()
    server = uvicorn.Server(uvicorn.Config(None, log_config=None, timeout_graceful_shutdown=0.01))

    async def serve():
        try:
            server.config.app = (await fill(tmp_path)).application
        finally:
            ready.set()
        await server.serve([listener])

    def stop():
        server.should_exit = True
        thread.join()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    ready.wait()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}", stop
    stop()


def test_a_thousand_sessions_and_a_year_of_usage_with_a_hostile_name(served):
    url, stop = served
    with console(url, "wrong", color_scheme="dark") as page:
        expect(page.get_by_role("alert")).to_contain_text("missing or wrong")
        screenshot(page, "sign-in")
        sign_in(page, "root")
        expect(page.locator(".figure", has_text="Live sessions")).to_contain_text("1,000")

        open_view(page, "Sessions")
        sessions = card(page, "Sessions")
        expect(sessions).to_contain_text("1 to 15 of 1,000")
        page.get_by_label("Filter").fill("onerror")
        expect(sessions.locator("tbody tr")).to_have_count(1)
        expect(sessions.locator("td").first).to_have_text(HOSTILE)
        page.once("dialog", lambda question: question.accept())
        sessions.get_by_role("button", name="End").click()
        expect(sessions).to_contain_text("Nothing matches")

        open_view(page, "Usage")
        page.get_by_label("From").fill("2020-01-01")
        expect(card(page, "By day")).to_contain_text(f"1 to 10 of {DAYS}")
        expect(card(page, "By key")).to_contain_text(f"1 to 10 of {KEYS}")
        screenshot(page, "usage")
        page.get_by_role("button", name=HOSTILE).click()
        expect(card(page, "By key").locator("tbody tr")).to_have_count(1)
        with page.expect_download() as download:
            page.get_by_role("button", name="Export CSV").click()
        assert Path(download.value.path()).read_text().count(f'"\'{HOSTILE}"') == DAYS
        assert page.locator("main img").count() == 0

        stop()
        open_view(page, "Now")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
