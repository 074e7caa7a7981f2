"""A program written against release 0.1.0 keeps working. The `k3` server runs that release's
`replay.yaml`, and tests/k8s has its Helm values."""

import importlib
import json
import subprocess

import pytest

from app.config.limits import Limits
from app.config.settings import Settings
from loadtest.harness.servers import BIN, wait_for
from tests.e2e.client import get, post
from tests.support import DATA, HELLO, WEATHER, tokenizer_for

RELEASE = DATA / "release-0.1.0"
PROMISED = json.loads((RELEASE / "interface.json").read_text())
CALL = {"tools": [WEATHER], "tool_choice": "required"}
BODIES = {
    "/v1/chat/completions": {"messages": HELLO} | CALL,
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 500},
}


def fields(value, prefix=""):
    """The dotted path of every key."""
    if isinstance(value, list):
        return {path for item in value for path in fields(item, prefix)}
    if not isinstance(value, dict):
        return set()
    nested = (fields(item, f"{prefix}{key}.") for key, item in value.items())
    return {prefix + key for key in value}.union(*nested)


@pytest.mark.parametrize("route", PROMISED["routes"])
def test_a_route_answers_with_its_fields(k3, route):
    method, path = route.split()
    body = {"model": "kimi"} | BODIES.get(path, {"messages": HELLO})
    response = get(k3, path) if method == "GET" else post(k3, body, path)
    assert response.status_code == 200
    assert set(PROMISED["routes"][route]) - fields(response.json()) == set()


def test_the_metrics_keep_their_names_and_labels(k3):
    assert post(k3, BODIES["/v1/chat/completions"]).status_code == 200

    def absent():
        lines = k3.metrics().splitlines()
        return [
            (name, labels)
            for name, *labels in map(str.split, PROMISED["metrics"])
            if not any(
                line.startswith(f"ray_{name}{{") and all(label in line for label in labels)
                for line in lines
            )
        ]

    try:
        wait_for(lambda: not absent(), 60, "the metrics")
    except TimeoutError:
        pytest.fail(f"absent: {absent()}")


def test_the_settings_and_import_paths_remain():
    assert set(PROMISED["args"]) <= Settings.model_fields.keys()
    assert set(PROMISED["limits"]) <= Limits.model_fields.keys()
    for module, name in (path.split(":") for path in PROMISED["imports"]):
        assert callable(getattr(importlib.import_module(module), name))


@pytest.mark.parametrize(("command", "line", "printed"), PROMISED["commands"])
def test_a_command_takes_its_flags(command, line, printed, monkeypatch):
    monkeypatch.setenv("KIMI_TOKENIZER", tokenizer_for("k2.6"))
    arguments = command.format(tokenizer=tokenizer_for("k2.6"), release=RELEASE).split()
    run = subprocess.run(
        [BIN / "kimi-serve", *arguments], input=json.dumps(line), capture_output=True, text=True
    )
    assert run.returncode == 0 and printed in run.stdout, run.stderr
