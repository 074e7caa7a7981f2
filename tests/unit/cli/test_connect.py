"""What `kimi-serve connect` prints. The end-to-end tests give it to the real agents."""

import json
import subprocess
import sys
import tomllib

import pytest

from app.cli.agents import AGENTS
from app.cli.main import main
from loadtest.harness.servers import free_port
from tests.local_server import LocalServer
from tests.support import pipeline

NAME = "a 'model' \"named\" $(echo oddly) 月"
KEY = "a-secret-key"


@pytest.fixture
def connect(monkeypatch, capsys):
    def run(agent, key="", url="{}/v1/", **listing):
        server = LocalServer(pipeline("k2"), **{"id": NAME, "context_length": 65_536} | listing)
        server.key = key
        with server.running() as real:
            monkeypatch.setenv("KIMI_API_KEY", key)
            arguments = ["kimi-serve", "connect", agent, "--url", url.format(real)]
            monkeypatch.setattr(sys, "argv", arguments)
            status = main()
        output, errors = capsys.readouterr()
        return (errors if status else output).replace(real, "http://server")

    return run


def exported(script, **environment):
    shell = subprocess.run(["/bin/sh", "-c", f"{script}env"], env=environment, capture_output=True)
    return dict(line.split("=", 1) for line in shell.stdout.decode().splitlines())


def test_claude_code_gets_the_real_context_and_one_model_for_every_tier(connect):
    variables = exported(connect("claude-code", KEY), KIMI_API_KEY=KEY, ANTHROPIC_API_KEY="own")
    assert "ANTHROPIC_API_KEY" not in variables
    assert variables["ANTHROPIC_BASE_URL"] == "http://server"
    assert variables["ANTHROPIC_AUTH_TOKEN"] == KEY
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == NAME
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    assert variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "16384"


def test_kimi_code_is_told_what_the_model_lacks(connect):
    variables = exported(connect("kimi-code"))
    assert variables["KIMI_MODEL_CAPABILITIES"] == "tool_use"
    assert variables["KIMI_MODEL_MAX_CONTEXT_SIZE"] == "65536"
    assert variables["KIMI_MODEL_API_KEY"] == "none"


def test_codex_needs_no_key_where_the_server_has_none(connect):
    config = tomllib.loads(connect("codex"))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (NAME, 65_536)
    assert provider["base_url"] == "http://server/v1"
    assert "env_key" not in provider


def test_opencode_gets_the_limits(connect):
    model = json.loads(connect("opencode"))["provider"]["kimi-serve"]["models"][NAME]
    assert model["limit"] == {"context": 65_536, "output": 16_384}
    assert model["modalities"]["input"] == ["text"]


@pytest.mark.parametrize("agent", AGENTS)
def test_the_key_is_named_and_never_printed(connect, agent):
    settings = connect(agent, KEY)
    assert "KIMI_API_KEY" in settings
    assert KEY not in settings


def test_a_server_that_cannot_be_read_is_explained(connect):
    assert "still loading" in connect("codex", context_length=None)
    assert "must start with http" in connect("codex", url="localhost:8000")
    assert "no password" in connect("codex", url="http://me:secret@127.0.0.1")
    assert "ConnectError" in connect("codex", url=f"http://127.0.0.1:{free_port()}")
