"""The servers that the sweep compares, on one or two modelled nodes of 8 H200 GPUs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from app.config.document import load_config
from app.protocol.conversation import Json
from app.standin import LAG_VARIABLE
from loadtest.benchmark.peers import Peer
from loadtest.harness.servers import Product, Server, shipped_config

HARDWARE = "H200"
_LAG_FILE = "worker-lag"
TENSOR_ONLY, KIMI, OFFLOAD = "tp8", "kimi", "kimi-offload"
VLLM_LIGHT, VLLM_OVERLOADED = "vllm-serve", "vllm-serve-overloaded"
TWO_REPLICAS, GANG, SPLIT = "two-replicas", "gang", "split"


@dataclass(frozen=True)
class SweptServer:
    label: str
    config: str  # the name of a shipped config
    agents: tuple[int, ...]  # tried in turn, until one is not served
    args: Json = field(default_factory=dict)
    is_peer: bool = False
    max_speed: float = 1_000
    window_factor: float = 1  # few agents need longer to give as many turns
    replicas: dict[str, int] = field(default_factory=lambda: {"Engine": 1})  # a node each

    @property
    def nodes(self) -> int:
        return sum(self.replicas.values())

    @contextlib.contextmanager
    def serve(self, model: Path, speed: float) -> Iterator[Server]:
        one_replica = {"num_replicas": 1, "ray_actor_options": {"num_cpus": 0}}
        args = dict(self.args)
        if self.nodes > 1:  # their gaps between tokens are compared, so the interval is scaled too
            shipped = load_config(self.config).settings
            args["stream_interval_ms"] = shipped.stream_interval_ms / speed
        config = shipped_config(
            self.config,
            dict.fromkeys(("Ingress", "Renderer", "Parser"), one_replica)
            | {stage: {"num_replicas": count} for stage, count in self.replicas.items()},
            tokenizer=str(model),
            worker="replay",
            replay_hardware=HARDWARE,
            replay_speed=speed,
            **args,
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
    """The real time that the replay workers have lost so far because the CPU did not keep up."""
    path = server.folder / _LAG_FILE
    return sum(map(float, path.read_text().split())) if path.exists() else 0.0


def _on_two_nodes(label: str, config: str, replicas: dict[str, int], **args: object) -> SweptServer:
    return SweptServer(label, config, (48, 96), args, max_speed=5, replicas=replicas)


# The front end of `vllm serve` tokenizes every prompt whole, which takes half a second of CPU for
# a typical one. Its speed is limited so that this does not hold the modelled GPUs back.
LAYOUTS = {
    KIMI: SweptServer("kimi.yaml", "kimi", agents=(16, 40, 48, 56, 64, 72, 80)),
    TENSOR_ONLY: SweptServer(
        "tensor parallelism alone",
        "kimi",
        agents=(6, 8, 10, 12, 16),
        args={"engine": {"decode_context_parallel_size": 1}, "admit_by_conversation": False},
        window_factor=1.5,
    ),
    OFFLOAD: SweptServer("kimi-offload.yaml", "kimi-offload", agents=(64, 80, 88, 96, 112, 128)),
    VLLM_LIGHT: SweptServer("vllm serve", "kimi", agents=(16,), is_peer=True, max_speed=2.5),
    VLLM_OVERLOADED: SweptServer("vllm serve", "kimi", agents=(), is_peer=True, max_speed=8),
    TWO_REPLICAS: _on_two_nodes("two plain replicas", "kimi", {"Engine": 2}),
    # The shipped gang has 16 ranks of one GPU, each of which would need a CPU core here.
    GANG: _on_two_nodes(
        "a gang of two ranks",
        "kimi",
        {"Engine": 2},
        engine={"data_parallel_size": 2, "enable_expert_parallel": True},
    ),
    SPLIT: _on_two_nodes("kimi-split.yaml", "kimi-split", {"Engine": 1, "Prefill": 1}),
}


def nodes_of(name: str) -> int:
    """Zero for a server that is not one of these layouts."""
    return LAYOUTS[name].nodes if name in LAYOUTS else 0
