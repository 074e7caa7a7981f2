"""The servers that the sweep compares, all on one modelled node of 8 H200 GPUs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from app.standin import LAG_VARIABLE
from loadtest.peers import Peer
from loadtest.servers import Product, Server, shipped_config
from loadtest.turns import Json

HARDWARE = "H200"
_LAG_FILE = "worker-lag"
FIRST_RELEASE, KIMI, OFFLOAD = "tp8", "kimi", "kimi-offload"
VLLM_LIGHT, VLLM_OVERLOADED = "vllm-serve", "vllm-serve-overloaded"


@dataclass(frozen=True)
class Layout:
    label: str
    config: str  # the name of a shipped config
    agents: tuple[int, ...]  # tried in turn, until one is not served
    args: Json = field(default_factory=dict)
    is_peer: bool = False
    max_speed: float = 1_000
    window_factor: float = 1  # few agents need longer to give as many turns

    @contextlib.contextmanager
    def serve(self, model: Path, speed: float) -> Iterator[Server]:
        one_replica = {"num_replicas": 1, "ray_actor_options": {"num_cpus": 0}}
        config = shipped_config(
            self.config,
            dict.fromkeys(("Ingress", "Renderer", "Parser"), one_replica)
            | {"Engine": {"num_replicas": 1}},
            tokenizer=str(model),
            worker="replay",
            replay_hardware=HARDWARE,
            replay_speed=speed,
            **self.args,
        )
        server = Peer() if self.is_peer else Product()
        with server:
            server.environment[LAG_VARIABLE] = str(server.folder / _LAG_FILE)
            if isinstance(server, Peer):
                server.start(config, model)
            else:
                server.start(config)
            yield server


def worker_lag_s(server: Server) -> float:
    """The real time that the replay worker has lost so far because the CPU did not keep up."""
    path = server.folder / _LAG_FILE
    return float(path.read_text()) if path.exists() else 0.0


# The front end of `vllm serve` tokenizes every prompt whole, which takes half a second of CPU for
# a typical one. Its speed is limited so that this does not hold the modelled GPUs back.
LAYOUTS = {
    KIMI: Layout("kimi.yaml", "kimi", agents=(16, 40, 48, 56, 64, 72, 80)),
    FIRST_RELEASE: Layout(
        "tensor parallelism alone",
        "kimi",
        agents=(6, 8, 10, 12, 16),
        args={"engine": {"decode_context_parallel_size": 1}, "admit_by_conversation": False},
        window_factor=1.5,
    ),
    OFFLOAD: Layout("kimi-offload.yaml", "kimi-offload", agents=(64, 80, 88, 96, 112, 128)),
    VLLM_LIGHT: Layout("vllm serve", "kimi", agents=(16,), is_peer=True, max_speed=2.5),
    VLLM_OVERLOADED: Layout("vllm serve", "kimi", agents=(), is_peer=True, max_speed=8),
}
