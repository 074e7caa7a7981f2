"""The store on real Ray Serve and vLLM: two Ingress replicas, `kill -9`, and a restart."""

import itertools
import json
import shlex
import shutil
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from loadtest.harness.servers import shipped_config, wait_for
from tests.e2e.agents.sandbox import HERE, PACKAGES, URL, installed, scratch_sandbox
from tests.e2e.agents.script import forwarding_to
from tests.e2e.client import KEYS, get, sdk
from tests.local_server import Handler, serving
from tests.support import pipeline, sse_events, tokenizer_for
from tests.unit.store.postgres import running_postgres

pytestmark = pytest.mark.soak
MESSAGES = shlex.join(["Hello.", "Use a tool.", "Thanks.", "Use a tool again.", "Goodbye."])
CALLING_TURNS, RESTART_BEFORE = (2, 5), 4  # of the model's seven turns


class Site:
    def __init__(self, launcher, url):
        self._launcher, self._variables = (
            launcher,
            {"KIMI_API_KEYS": KEYS[0], "KIMI_STORE_URL": url},
        )
        self.restart()

    def restart(self):
        args = {"tokenizer": tokenizer_for("k2.6"), "replay_step_ms": 10, "keep_reasoning": True}
        config = shipped_config("replay", {"Ingress": {"num_replicas": 2}}, **args)
        self.server = self._launcher.fresh(self._variables).start(config)


@pytest.fixture(scope="module")
def site(launcher):
    with running_postgres() as postgres:
        yield Site(launcher, str(postgres.new_database()))
        launcher.close()


def test_a_background_stream_outlives_every_ingress(site):
    kimi, server, text = pipeline("k2.6"), site.server, " ".join(map(str, range(600)))
    script = {"replay": {"token_ids": [*kimi.ids("Hm.", "</think>", text), kimi.stop]}}
    responses = sdk(server).responses
    first = responses.create(model="kimi", input="Hello.")
    fields = {"model": "kimi", "input": "Count.", "previous_response_id": first.id}
    with responses.create(**fields, background=True, stream=True, extra_body=script) as stream:
        events = list(itertools.islice(stream, 50))
        id = events[0].response.id
        assert responses.retrieve(id).status == "in_progress"
        for replica in server.replicas("Ingress"):
            psutil.Process(replica["pid"]).kill()
    wait_for(server.healthy, 300, "a new Ingress")
    responses = sdk(server).with_options(max_retries=20).responses
    events += responses.retrieve(id, stream=True, starting_after=49)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == text
    assert responses.retrieve(id) == events[-1].response
    server.wait_until_settled()


def converse(site, restarted, command):
    """Returns the client's last request and its response."""
    kimi, turns = pipeline("k2.6"), []

    def answer(method, path, headers, body):
        if (turn := len(turns) + 1) == RESTART_BEFORE:
            restarted.wait(600)
        ending = kimi.ids(f"Answer {turn}.")
        if turn in CALLING_TURNS:
            ending = kimi.call_ids("get_weather", '{"city": "Oslo"}', turn)
        request = json.loads(body)
        script = {"token_ids": [*kimi.ids(f"Thought {turn}.", "</think>"), *ending, kimi.stop]}
        with forwarding_to(site.server) as forward:
            reply = forward(method, path, headers, json.dumps(request | {"replay": script}))
        assert reply[0] == 200, reply
        is_stream = request.get("stream")
        response = sse_events(reply[2])[-1]["response"] if is_stream else json.loads(reply[2])
        turns.append((request, response))
        return reply

    with scratch_sandbox(KEYS[0]) as sandbox:
        sandbox.provide("node")
        (sandbox.project / "node_modules").symlink_to(PACKAGES)
        shutil.copy(HERE / "ai_sdk_loop.mjs", sandbox.project)
        proxy = socketserver.ThreadingUnixStreamServer(str(sandbox.socket_path), Handler)
        with serving(proxy, answer):
            variables = f"OPENAI_BASE_URL={URL}/v1 OPENAI_API_KEY={KEYS[0]}"
            sandbox.run(f"{variables} {command} {MESSAGES}", timeout_s=600)
    assert len(turns) == 7
    return turns[-1]


def test_real_sdks_on_their_defaults_keep_every_turn_across_a_restart(site):
    commands = [
        f"node ai_sdk_loop.mjs {URL} openai",
        f"{sys.executable} {HERE / 'openai_chain.py'}",
        f"{installed('agents/bin/python')} {HERE / 'agents_chain.py'}",
    ]
    restarted = threading.Barrier(len(commands), action=site.restart)
    with ThreadPoolExecutor() as pool:
        last_turns = list(pool.map(lambda command: converse(site, restarted, command), commands))
    kimi = pipeline("k2.6", keep_reasoning=True)
    for request, response in last_turns:
        path = f"/v1/responses/{response['id']}/input_items?order=asc&limit=100"
        whole = {"input": get(site.server, path).json()["data"], "tools": request["tools"]}
        assert kimi.prompt(whole, "responses").counted_tokens == response["usage"]["input_tokens"]
        prompt = kimi.text(whole, "responses")
        assert prompt.count("Sleet in Oslo") == 2
        assert all(f"Thought {turn}." in prompt for turn in range(1, 7))
        assert all(f"Answer {turn}." in prompt for turn in (1, 3, 4, 6))
