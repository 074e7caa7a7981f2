"""The benchmark's servers. Those that are compared stay up together, and take turns."""

import time
from contextlib import ExitStack
from pathlib import Path

from app.kimi.families import FAMILIES
from app.kimi.vocabulary import load_vocabulary
from app.protocol.conversation import Json
from loadtest.benchmark.checkout import Checkout
from loadtest.benchmark.measure import ScriptedServer
from loadtest.benchmark.peers import Peer
from loadtest.benchmark.report import CHECKOUT, NO_GRAMMAR, OURS, RUST, VLLM, VLLM_GRAMMAR
from loadtest.harness.servers import START_TIMEOUT_S, Product, shipped_config, title_of, wait_for
from loadtest.inputs.scripts import write_file_script

DRAFTS, DRAFTS_NO_GRAMMAR = "ours, 3 drafts", "ours, 3 drafts, no grammar"
_DRAFTS: Json = {"engine": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}}
# Changes to the `args` of configs/replay.yaml.
OUR_VARIANTS: dict[str, Json] = {
    OURS: {},
    NO_GRAMMAR: {"enforce_schemas": False},
    DRAFTS: _DRAFTS,
    DRAFTS_NO_GRAMMAR: _DRAFTS | {"enforce_schemas": False},
    "ours, every step": {"stream_interval_ms": 0},
}
# Flags of `vllm serve`. Under `tool_choice: auto` it uses no grammar unless it is told to.
PEERS: dict[str, Json] = {
    VLLM: {},
    VLLM_GRAMMAR: {"tool_strict_level": "parameter"},
    "vllm serve, interval 3": {"stream_interval": 3},
    RUST: {},
    "rust, interval 3": {"stream_interval": 3},
}
# In the order of their turns. Our variants in one lineup may differ only in the Renderer's keys.
_COMPARED = [[VLLM, RUST, OURS, NO_GRAMMAR], [DRAFTS, DRAFTS_NO_GRAMMAR]]
SETTLE_S = 5  # after a replica starts, Ray starts an idle worker in its place


def lineups(names: list[str]) -> list[list[str]]:
    """Groups the servers. One that is compared with no other has a lineup of its own."""
    groups = [[name for name in group if name in names] for group in _COMPARED]
    groups[0] += [name for name in names if name.startswith(CHECKOUT)]
    alone = [[name] for name in names if not any(name in group for group in groups)]
    return [group for group in groups + alone if group]


class Lineup(ExitStack):
    """Use it in a `with` block. Our variants share one Ray cluster,
    which is given each variant's config in its turn."""

    def __init__(self, model: Path) -> None:
        super().__init__()
        self._model = model
        self.vocabulary = load_vocabulary(str(model), FAMILIES["k2.5"])
        self.script = write_file_script(self.vocabulary, thinking_tokens=200, file_tokens=270)
        self._peers: dict[str, Peer] = {}
        self._checkouts: dict[str, Checkout] = {}
        self._deployed = ""

    def start(self, names: list[str]) -> None:
        for name in names:
            if name in PEERS:
                peer = self._peers[name] = self.enter_context(Peer(rust=name.startswith(RUST)))
                peer.play(self.script)
                peer.start(self._config(name), self._model, **PEERS[name])
            elif name.startswith(CHECKOUT):
                checkout = Checkout(Path(name.removeprefix(CHECKOUT)))
                self._checkouts[name] = self.enter_context(checkout)
                checkout.start(self._model)
            elif not self._deployed:
                self._product = self.enter_context(Product()).start(self._config(name))
                self._deployed = name
        time.sleep(SETTLE_S)

    def server(self, name: str) -> ScriptedServer:
        if name in PEERS:
            return ScriptedServer(self._peers[name], self.script, script_in_request=False)
        if name in self._checkouts:
            return ScriptedServer(self._checkouts[name], self.script, script_in_request=True)
        if name != self._deployed:
            self._deploy(name)
        return ScriptedServer(self._product, self.script, script_in_request=True)

    def _deploy(self, name: str) -> None:
        old = self._product.processes("ray::ServeReplica:kimi:Renderer")
        self._product.deploy(self._config(name))
        wait_for(lambda: not any(map(title_of, old)), START_TIMEOUT_S, "the old Renderers to stop")
        self._product.wait_until_settled()
        self._deployed = name
        time.sleep(SETTLE_S)

    def _config(self, name: str) -> Json:
        return shipped_config("replay", tokenizer=str(self._model), **OUR_VARIANTS.get(name, {}))
