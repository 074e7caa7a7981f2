"""Real coding agents, unmodified and with the settings that `kimi-serve connect` prints."""

import itertools
import json
import shutil
from functools import cache

import pytest
from matplotlib.figure import Figure

from loadtest.harness.servers import shipped_config
from tests.e2e.agents.sandbox import HERE, PACKAGES, URL, scratch_sandbox
from tests.e2e.agents.script import ScriptedModel, Turn, forwarding_to
from tests.e2e.client import KEYS
from tests.support import Pipeline, tokenizer_for

FIRST, SECOND = "Look into the harbour report.", "Now sum up the harbour report."
BLOCK_TOKENS = 64  # the replay worker caches whole blocks of this size
NOTE = "The ferry leaves at dawn."
FIRST_ANSWER, SECOND_ANSWER = "I have looked into it.", "All is well in the harbour."


@cache
def server_pipeline():
    """Renders prompts as the server does."""
    args = shipped_config("replay", tokenizer=tokenizer_for("k2.6"))["applications"][0]["args"]
    return Pipeline(**args)


@pytest.fixture
def sandbox():
    with scratch_sandbox(KEYS[0]) as sandbox:
        (sandbox.project / "note.txt").write_text(f"{NOTE}\n")
        yield sandbox


@pytest.fixture
def forward(server):
    with forwarding_to(server) as forward:
        yield forward


@pytest.fixture
def play(sandbox, forward):
    """Runs shell commands against the scripted conversations, and returns their output."""

    def play(commands, *conversations):
        model = ScriptedModel(server_pipeline(), forward, conversations)
        with model.listening_on(sandbox.socket_path):
            try:
                output = sandbox.run(commands)
            finally:
                assert not model.refusals
        endings = [prompt[-1500:] for prompt in model.unscripted_prompts]
        for turn in itertools.chain(*conversations):
            assert turn.prompt, f"no prompt held {turn.cue!r}:\n{output[-1500:]}\n{endings}"
        assert FIRST_ANSWER in output
        assert SECOND_ANSWER in output
        return output

    return play


def assert_continuous(turns):
    """Each prompt holds the previous turn's reasoning, and the cache hit reaches into it."""
    for before, after in itertools.pairwise(turns):
        assert after.prompt.startswith(before.prompt + before.reasoning)
        assert after.cached_tokens > before.prompt_tokens


def assert_reasoning_dropped_at_the_second_message(turns):
    """K2.6's own rule, for a client that does not ask it to keep its reasoning."""
    place = [turn.cue for turn in turns].index(SECOND)
    assert_continuous(turns[:place])
    assert_continuous(turns[place:])
    assert turns[0].reasoning not in turns[place].prompt
    assert turns[place].cached_tokens >= turns[0].prompt_tokens - BLOCK_TOKENS


def two_messages(first, second):
    """The turns of two user messages. Each step is (tool, arguments, a part of its result)."""
    turns = []
    for cue, steps, answer in ((FIRST, first, FIRST_ANSWER), (SECOND, second, SECOND_ANSWER)):
        for tool, arguments, result in steps:
            turns.append(Turn(cue, tool=tool, arguments=arguments))
            cue = result
        turns.append(Turn(cue, text=answer))
    return turns


def test_codex_with_an_mcp_tool(sandbox, play):
    sandbox.provide("node", "codex")
    turns = two_messages(
        [
            ("exec_command", {"cmd": "cat note.txt"}, NOTE),
            ("find_ticket", {"number": 7}, "Ticket 7 is about the lighthouse."),
        ],
        [("find_ticket", {"number": 8}, "Ticket 8 is about the lighthouse.")],
    )
    # Codex's own sandbox needs further namespaces, which a CI container may not allow.
    commands = f"""
        git init -q
        mkdir ~/.codex
        echo 'sandbox_mode = "danger-full-access"' > ~/.codex/config.toml
        kimi-serve connect codex > ~/.codex/kimi.config.toml
        codex mcp add tracker -- python {HERE / "mcp_server.py"}
        codex --profile kimi exec '{FIRST}'
        codex --profile kimi exec resume --last '{SECOND}'
    """
    play(commands, turns)
    assert_reasoning_dropped_at_the_second_message(turns)
    (log,) = sandbox.home.glob(".codex/sessions/**/*.jsonl")
    assert f'"model_context_window":{262_144 * 95 // 100}' in log.read_text()  # it keeps 5% free


def test_claude_code_with_a_pdf_and_a_subagent(sandbox, play):
    sandbox.provide("claude")
    page = Figure()
    page.text(0.1, 0.5, "Tonnage rose in March.")
    page.savefig(sandbox.project / "report.pdf")
    errand, finding = "Find out when the ferry leaves.", "It sails at first light."
    task = {"description": "Ferry", "prompt": errand, "run_in_background": False}
    turns = two_messages(
        [
            ("Read", {"file_path": str(sandbox.project / "report.pdf")}, "Tonnage rose in March."),
            ("Agent", task | {"model": "haiku"}, finding),
            ("ToolSearch", {"query": "select:NotebookEdit"}, "notebook_path"),
        ],
        [("Read", {"file_path": str(sandbox.project / "note.txt")}, NOTE)],
    )
    subagent = [
        Turn(errand, tool="Read", arguments={"file_path": str(sandbox.project / "note.txt")}),
        Turn(NOTE, text=finding),
    ]
    commands = f"""
        eval "$(kimi-serve connect claude-code)"
        claude -p '{FIRST}'
        claude -p --continue --output-format json '{SECOND}'
    """
    output = play(commands, turns, subagent)
    assert_continuous(turns)
    assert_continuous(subagent)
    assert json.loads(output.splitlines()[-1])["modelUsage"]["kimi"]["contextWindow"] == 262_144


def test_opencode(sandbox, play):
    sandbox.provide("opencode")
    turns = two_messages(
        [
            ("read", {"filePath": str(sandbox.project / "note.txt")}, NOTE),
            ("bash", {"command": "echo berth $((6 * 7))"}, "berth 42"),
        ],
        [("bash", {"command": "echo berth $((7 * 7))"}, "berth 49")],
    )
    commands = f"""
        kimi-serve connect opencode > opencode.json
        opencode run '{FIRST}'
        opencode run --continue '{SECOND}'
    """
    play(commands, turns)
    assert_continuous(turns)


def test_kimi_code(sandbox, play):
    sandbox.provide("node", "kimi")
    turns = two_messages(
        [
            ("Read", {"path": "note.txt"}, NOTE),
            ("Bash", {"command": "echo berth $((6 * 7))"}, "berth 42"),
        ],
        [("Bash", {"command": "echo berth $((7 * 7))"}, "berth 49")],
    )
    commands = f"""
        eval "$(kimi-serve connect kimi-code)"
        kimi -p '{FIRST}'
        kimi --continue -p '{SECOND}'
    """
    play(commands, turns)
    # Kimi Code leaves one tool out of its first request after a restart, and puts it back next.
    assert_continuous([turn for turn in turns if turn.cue != SECOND])
    assert all(turn.reasoning in turns[-1].prompt for turn in turns[:-1])


def play_ai_sdk(sandbox, play, provider):
    sandbox.provide("node")
    (sandbox.project / "node_modules").symlink_to(PACKAGES)
    shutil.copy(HERE / "ai_sdk_loop.mjs", sandbox.project)
    # The cities differ by provider, so that one case cannot fill the cache for another.
    steps = [
        ("get_weather", {"city": city}, f"Sleet in {city}")
        for city in (f"{name} ({provider})" for name in ("Oslo", "Bergen", "Bodø"))
    ]
    turns = two_messages(steps[:2], steps[2:])
    play(f"node ai_sdk_loop.mjs {URL} {provider} '{FIRST}' '{SECOND}'", turns)
    return turns


@pytest.mark.parametrize("provider", ["openai-without-store", "openai-compatible", "anthropic"])
def test_ai_sdk(sandbox, play, provider):
    assert_reasoning_dropped_at_the_second_message(play_ai_sdk(sandbox, play, provider))


def test_the_sandbox_has_only_loopback_and_none_of_our_environment(sandbox):
    code = "import socket; print(socket.if_nameindex())"
    output = sandbox.run(f"python -c '{code}'; echo ${{PYTEST_CURRENT_TEST:-unset}} $HOME")
    assert output.splitlines() == ["[(1, 'lo')]", f"unset {sandbox.home}"]
