"""Real coding agents on a server that is kept full, with the settings that `connect` prints."""

import contextlib
import itertools
import json
import re
import threading
from dataclasses import dataclass

import pytest

from loadtest.harness.servers import shipped_config
from tests.e2e.agents.sandbox import scratch_sandbox
from tests.e2e.agents.script import ScriptedModel, Turn, forwarding_to
from tests.e2e.client import KEYS, post
from tests.e2e.test_api_agents import server_pipeline
from tests.support import tokenizer_for, tool

pytestmark = pytest.mark.soak

TASK, NEXT = "Look into the harbour report.", "Now finish the harbour report."
ERRAND, FINDING = "Find out when the ferry leaves.", "It sails at first light."
SUMMARY, ANSWER = "So far the ferry was timed.", "All is well in the harbour."


@dataclass
class Agent:
    programs: tuple[str, ...]
    set_up: str  # run before each command
    start: str
    resume: str
    compact_and_resume: str
    interactive: str


SMALL_CONTEXT = {"models": {"kimi": {"limit": {"context": 14_000, "output": 1_000}}}}
AGENTS = {
    "claude-code": Agent(
        ("claude",),
        set_up="""
            eval "$(kimi-serve connect claude-code)"
            trust='{"hasCompletedOnboarding":true,"projects":{"%s":{"hasTrustDialogAccepted":true}}}'
            [ -e ~/.claude.json ] || printf "$trust" "$PWD" > ~/.claude.json
        """,
        start="claude -p",
        resume="claude -p --continue",
        compact_and_resume="claude -p --continue /compact; claude -p --continue",
        interactive="claude",
    ),
    "codex": Agent(
        ("node", "codex"),
        set_up="""
            git init -q
            mkdir -p ~/.codex
            kimi-serve connect codex > ~/.codex/config.toml
            printf '[projects."%s"]\\ntrust_level = "trusted"\\n' "$PWD" >> ~/.codex/config.toml
        """,
        start="codex exec",
        resume="codex exec resume --last",
        compact_and_resume="codex -c model_auto_compact_token_limit=1000 exec resume --last",
        interactive="codex --no-daemon",
    ),
    "opencode": Agent(
        ("opencode",),
        set_up="kimi-serve connect opencode > opencode.json",
        start="opencode run",
        resume="opencode run --continue",
        compact_and_resume=(
            f"OPENCODE_CONFIG_CONTENT='{json.dumps({'provider': {'kimi-serve': SMALL_CONTEXT}})}'"
            " opencode run --continue"
        ),
        interactive="opencode --prompt",
    ),
}


def main_turns(name):
    """A subagent, an answer, a compaction, and an answer that needs its summary."""

    def codex_agent(prompt):
        return {"targets": re.findall(r'"agent_id":"(.+?)"', prompt)}

    task = {"description": "Ferry", "prompt": ERRAND}
    turns = {
        "claude-code": [
            Turn(TASK, tool="Agent", arguments=task | {"run_in_background": False}),
            Turn(FINDING, text="Done."),
            Turn("<summary>", text=f"<summary>{SUMMARY}</summary>"),
        ],
        "codex": [
            Turn(TASK, tool="spawn_agent", arguments={"message": ERRAND}),
            Turn('"agent_id"', tool="wait_agent", arguments=codex_agent),
            Turn(FINDING, text="Done."),
            Turn("COMPACTION", text=SUMMARY, has_tools=False),
        ],
        "opencode": [
            Turn(TASK, tool="task", arguments=task | {"subagent_type": "general"}),
            Turn(FINDING, tool="bash", arguments={"command": "seq 1000001 1001900"}),
            Turn("1001899", text="Done."),
            Turn("## Relevant Files", text=SUMMARY, has_tools=False),
        ],
    }
    return [*turns[name], Turn(SUMMARY, text=ANSWER)]


class Crowd:
    """Sessions of another key, each in the middle of a task."""

    def __init__(self, server):
        self._server, self._admitted, self._lock = server, 0, threading.Lock()

    def fill(self):
        """Starts sessions until one is refused."""
        with self._lock:
            while (reply := self._send(self._admitted, 5_000)).status_code == 200:
                self._admitted += 1
                assert self._admitted < 100, "the server never fills"
            assert reply.json()["error"]["code"] == "server_full"

    def grow(self):
        """Takes the whole cache, so that no room comes free when the sessions go idle."""
        self.fill()
        for number in range(3):
            self._send(number, 80_000).raise_for_status()

    def _send(self, number, words):
        request = {
            "messages": [{"role": "user", "content": f"{number}:" + " word" * words}],
            "tools": [tool("wait")],
            "replay": {"token_ids": server_pipeline().turn_ids("wait", "{}")},
        }
        return post(self._server, request, key=KEYS[1], headers={"session-id": f"crowd-{number}"})


@pytest.fixture(scope="module")
def server(launcher):
    engine = {"max_model_len": 131_072, "num_gpu_blocks_override": 4_096}
    config = shipped_config(
        "replay", tokenizer=tokenizer_for("k2.6"), replay_step_ms=4, engine=engine
    )
    return launcher.shared("full", config, {"KIMI_API_KEYS": ",".join(KEYS)})


@pytest.fixture(scope="module")
def admitted(server):
    """Each agent's sandbox, with a session that began while there was room."""
    with contextlib.ExitStack() as stack, forwarding_to(server) as forward:
        sandboxes = {name: stack.enter_context(scratch_sandbox(KEYS[0])) for name in AGENTS}
        for name, sandbox in sandboxes.items():
            agent = AGENTS[name]
            sandbox.provide(*agent.programs)
            with ScriptedModel(server_pipeline(), forward, []).listening_on(sandbox.socket_path):
                sandbox.run(f"{agent.set_up}\n{agent.start} Hello.")
        yield sandboxes


@pytest.fixture(scope="module")
def crowd(server):
    return Crowd(server)


@pytest.mark.parametrize("name", AGENTS)
def test_an_admitted_agent_finishes_with_a_subagent_and_a_compaction(server, admitted, crowd, name):
    agent, sandbox = AGENTS[name], admitted[name]
    conversations = main_turns(name), [Turn(ERRAND, text=FINDING)]

    def forward_when_full(*request):
        crowd.fill()
        return forward(*request)

    model = ScriptedModel(server_pipeline(), forward_when_full, conversations)
    with forwarding_to(server) as forward, model.listening_on(sandbox.socket_path):
        commands = [
            agent.set_up,
            f"{agent.resume} '{TASK}'",
            f"{agent.compact_and_resume} '{NEXT}'",
        ]
        try:
            output = sandbox.run("\n".join(commands))
        finally:
            assert not model.refusals
    for turn in itertools.chain(*conversations):
        assert turn.prompt_tokens, f"no prompt held {turn.cue!r}:\n{output[-1500:]}"
    assert ANSWER in output
    assert conversations[0][0].reasoning not in conversations[0][-1].prompt


@pytest.mark.parametrize("name", AGENTS)
def test_a_new_agent_shows_on_its_screen_why_it_waits(server, crowd, name):
    agent = AGENTS[name]
    crowd.grow()
    # A terminal's escape codes can stand for the spaces.
    commands = f"""{agent.set_up}
        TERM=xterm script -qfc "stty cols 250 rows 40; {agent.interactive} 'A new task.'" \\
            ~/screen < <(sleep infinity) > /dev/null &
        until grep -saoE 'server.{{1,12}}is.{{1,12}}full.*' ~/screen; do
            sleep 1
            [ $SECONDS -lt 170 ] || {{ tail -c 3000 ~/screen; exit 1; }}
        done
        kill $!
    """
    with scratch_sandbox(KEYS[0]) as sandbox, sandbox.connected_to(server):
        sandbox.provide(*agent.programs)
        screen = sandbox.run(commands)
    assert "queue" in screen
