"""The AI SDK on its default settings, with a new Ingress for every request."""

import shlex
import shutil
import socketserver

import pytest

from tests.e2e.agents.sandbox import HERE, PACKAGES, URL, scratch_sandbox
from tests.e2e.agents.script import forwarding_to
from tests.local_server import Handler, serving

MESSAGES = shlex.join(["Hello.", "Use a tool.", "Thanks.", "Use a tool again.", "Goodbye."])
pytestmark = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def assert_remembers_everything(site, sandbox, command):
    def answer(*request):
        server = site.start()
        try:
            with forwarding_to(server) as forward:
                return forward(*request)
        finally:
            server.stop()

    with serving(socketserver.ThreadingUnixStreamServer(str(sandbox.socket_path), Handler), answer):
        sandbox.run(command)
    prompts = list(map(site.model.text_of, site.model.jobs))
    assert len(prompts) == 7 and prompts[-1].count("Sleet in Oslo") == 2
    assert all(f"Thought {turn}." in prompts[-1] for turn in range(1, 7))
    assert all(f"Answer {turn}." in prompts[-1] for turn in (1, 3, 4, 6))


def test_the_ai_sdk(site):
    with scratch_sandbox("mine") as sandbox:
        sandbox.provide("node")
        (sandbox.project / "node_modules").symlink_to(PACKAGES)
        shutil.copy(HERE / "ai_sdk_loop.mjs", sandbox.project)
        assert_remembers_everything(site, sandbox, f"node ai_sdk_loop.mjs {URL} openai {MESSAGES}")
