"""Real Ray Serve and real vLLM. Ray's ports are fixed, so one server runs at a time."""

import contextlib

import pytest

from loadtest.servers import Product, shipped_config
from tests.e2e.client import KEYS
from tests.support import tokenizer_for


class Launcher:
    def __init__(self):
        self._name, self._running = None, contextlib.ExitStack()

    def fresh(self, environment=None):
        """A server that has not started yet. The one before it is ended."""
        self.close()
        self._product = self._running.enter_context(Product(environment))
        return self._product

    def shared(self, name, config, environment=None):
        """A running server, kept for as long as tests ask for the same one."""
        if name != self._name:
            self.fresh(environment).start(config)
            self._name = name
        return self._product

    def close(self):
        self._name = None
        self._running.close()


@pytest.fixture(scope="session")
def launcher():
    with contextlib.closing(Launcher()) as launcher:
        yield launcher


@pytest.fixture
def server(launcher):
    """`configs/replay.yaml`, with keys and a quicker step."""
    config = shipped_config(
        "replay", tokenizer=tokenizer_for("k2.6"), replay_step_ms=4, slow_client_timeout_s=5
    )
    return launcher.shared("replay", config, {"KIMI_API_KEYS": ",".join(KEYS)})
