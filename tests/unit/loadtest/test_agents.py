"""The requests of Locust's realistic agents, and a sweep of a mock server."""

import http.server
import itertools
import json
import operator
import subprocess
import sys
from random import Random

import PIL.Image
import pytest

from app.sizing.traces import TraceTurn
from app.sizing.traffic import AgentStep, StepKind
from loadtest.agents.behaviour import TraceAgent
from loadtest.agents.history import History
from loadtest.agents.session_names import opencode
from loadtest.inputs import workload
from tests.local_server import Handler, serving
from tests.support import ROOT, pipeline

FIELDS = {"model": "kimi", "tools": workload.tools(16)}


def shared_length(first, second):
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))


def test_rendered_prompts_have_the_sizes_and_repeated_prefixes_of_the_trace():
    turns = [
        TraceTurn(6_000, 0, 200, 0, True),
        TraceTurn(7_000, 5_952, 1_500, 0, False),
        TraceTurn(9_000, 6_976, 90, 0, True),
        *(TraceTurn(9_200 + 200 * n, 8_960 + 200 * n, 90, 0, n % 3 > 0) for n in range(30)),
        TraceTurn(10_000, 8_000, 90, 0, True),  # cut inside a message
        TraceTurn(12_000, 2_000, 90, 0, True),  # cut inside the system prompt
        TraceTurn(12_500, 11_968, 90, 0, False),
    ]
    history, previous = History(Random(0), 3_000, FIELDS), []
    for turn in turns:
        history.advance(turn)
        request = json.loads(history.body())
        prompt = pipeline("k2.6").prompt(request).token_ids
        assert len(prompt) == pytest.approx(turn.prompt_tokens, abs=8)
        assert shared_length(previous, prompt) == pytest.approx(turn.repeated_tokens, abs=64)
        assert request["max_tokens"] == turn.output_tokens
        assert ("call a tool" in request["messages"][-1]["content"]) == turn.ends_in_call
        previous = prompt


def test_a_fork_and_a_subagent_leave_the_main_conversation_as_it_was():
    steps = [
        AgentStep(StepKind.TURN, TraceTurn(6_000, 0, 50, 0, False), 1, 0, True, 3_000),
        AgentStep(StepKind.FORK, TraceTurn(6_300, 6_000, 50, 0, False), 1),
        AgentStep(StepKind.SUBAGENT, TraceTurn(4_000, 0, 50, 0, False), 1, 7, True, 3_000),
        AgentStep(StepKind.TURN, TraceTurn(7_000, 6_000, 50, 0, True), 1),
    ]
    agent = TraceAgent(FIELDS, iter(steps), opencode)
    sent = [agent.next_request() for _ in steps]
    first, *later = (pipeline("k2.6").prompt(json.loads(r.body)).token_ids for r in sent)
    assert list(map(len, later)) == pytest.approx([6_300, 4_000, 7_000], abs=8)
    assert [shared_length(first, ids) > 5_900 for ids in later] == [True, False, True]
    main, fork, subagent, last = (request.headers for request in sent)
    assert main == fork == last == {"x-session-id": subagent["x-parent-session-id"]}
    assert subagent["x-session-id"] != main["x-session-id"]


def test_a_sweeps_agents_retry_when_refused_and_run_beside_another_key(tmp_path, monkeypatch):
    answer = {"choices": [{"delta": {"content": "Done."}, "finish_reason": "stop"}]}
    replies, seen = [(429, {}), (200, {"error": {"code": "server_full"}})], {}

    def reply(method, path, headers, body):
        key = headers["authorization"].split()[1]
        seen.setdefault(key, []).append((headers["x-claude-code-session-id"], hash(body)))
        status, event = replies.pop(0) if replies and key == "agents" else (200, answer)
        return status, "text/event-stream", f": ping\n\ndata: {json.dumps(event)}\n\n".encode()

    monkeypatch.setenv("KIMI_API_KEY", "agents,others")
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler), reply) as server:
        command = [sys.executable, "-m", "loadtest.sweep", "--agents=1", "--mixed", "--speed=100"]
        command += [f"--host=http://127.0.0.1:{server.server_port}", f"--chart={tmp_path}/a.png"]
        run = subprocess.run([*command, "--window-s=600"], capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr[-3000:]
    first, second, third, fourth, *_ = seen["agents"]
    assert first == second == third != fourth and first[0]
    assert {session for session, _ in seen["others"]} == {None}
    assert "| 1 | no |" in run.stdout  # its replies have no tokens
    assert PIL.Image.open(tmp_path / "a.png").format == "PNG"
