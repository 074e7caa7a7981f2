"""The console in Chromium, and the commands that print the same, on a running server."""

import json
import subprocess

from playwright.sync_api import expect

from loadtest.harness.servers import BIN, wait_for
from tests.browser import card, console, open_view, screenshot
from tests.e2e.client import KEYS, get, post, sdk
from tests.support import HELLO, WEATHER, pipeline


def test_a_person_tries_the_model_cancels_a_request_and_reads_the_usage(server):
    with console(server.url, KEYS[1]) as page:
        expect(card(page, "Replicas").get_by_text("1 running")).to_have_count(4)
        expect(page.get_by_text("healthy")).to_be_visible()

        open_view(page, "Try it")
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".prompt")).to_contain_text("Lisbon?<|im_end|>")
        expect(page.locator(".reasoning")).to_be_visible()
        expect(page.locator(".call").first).to_contain_text('get_weather({"city"')
        screenshot(page, "try")
        page.get_by_role("button", name="Send the result").click()
        expect(page.locator(".prompt")).to_contain_text("temperature_c")
        expect(page.get_by_role("button", name="New chat")).to_be_enabled()

        endless = {"replay": {"token_ids": pipeline("k2.6").ids(" on and on") * 30_000}}
        with sdk(server, KEYS[1]).chat.completions.with_streaming_response.create(
            model="kimi",
            messages=HELLO,
            tools=[WEATHER],
            stream=True,
            extra_body=endless | {"repetition_detection": {}},
            extra_headers={"x-session-id": "console"},
        ) as stream:
            open_view(page, "Sessions")
            expect(card(page, "Sessions")).to_contain_text("working")
            screenshot(page, "sessions")
            page.once("dialog", lambda question: question.accept())
            page.get_by_role("button", name="Cancel").click()
            assert '"code":"cancelled"' in stream.read().decode()

        open_view(page, "Usage")
        expect(card(page, "By key").get_by_role("button")).to_have_text(["env-2"])


def test_the_commands_and_the_metrics_show_a_key_only_its_own(server):
    def run(command, *options):
        line = [BIN / "kimi-serve", command, server.url, "--api-key", KEYS[1], *options]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout

    for key in KEYS:
        post(server, {"messages": HELLO, "max_tokens": 1}, key=key)
    assert run("status").startswith("Healthy: moonshotai/Kimi-K2.6")
    assert "env-2" in run("usage") and '"env-2"' in run("usage", "--csv")
    assert {row["key"] for row in json.loads(run("usage", "--json"))["rows"]} == {"env-2"}
    wait_for(lambda: 'key="env-1"' in get(server, "/metrics").text, 60, "the first key's series")
    assert 'key="env-1"' not in get(server, "/metrics", KEYS[1]).text
