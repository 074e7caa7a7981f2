"""GPUs, the sizes of Kimi's checkpoints, and the KV cache that a layout leaves room for.

These are estimates from published figures. `kimi-serve check` prints them, and the replay worker
takes its cache size from them.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from app.config.kv_transfer import NIXL, offload_bytes
from app.config.topology import Topology
from app.protocol.errors import ConfigError

GIB = 1 << 30
GPU_MEMORY_GIB = {
    "A100": 79.2, "H100": 79.6, "H800": 79.6, "H20": 95.0, "H200": 140.4, "B200": 179.0,
    "GB200": 185.0, "B300": 268.0, "GB300": 277.0, "MI300X": 192.0,
}  # fmt: skip
# Activations and communication buffers on each GPU. Fitted so that K2 Thinking on 8 H200 at a
# utilization of 0.9 gets the 715,072 tokens of cache in vLLM's published run.
OVERHEAD_GIB, PUBLISHED_UTILIZATION = 10.3, 0.9
# The CUDA context, CUDA graphs and vLLM's safety margin, which that run kept in the other 10%.
# A guess. It matters only as the utilization nears 1.
RESERVE_GIB = 4.0
MLA_BYTES_PER_LAYER = (512 + 64) * 2  # per token in BF16: the latent vector and the rotary key
# vLLM sizes a hybrid model's blocks to hold a recurrent state. A saved state takes three, and each
# turn leaves a new one until it is evicted.
_HYBRID_BLOCK_TOKENS, _STATE_BLOCKS = 1_536, 8
_REPORTED = re.compile(
    r"\w+_parallel_size|max_num_\w+|max_model_len|kv_cache_dtype|attention_backend|enforce_eager"
    r"|async_scheduling|enable_prefix_caching|enable_expert_parallel|mm_encoder_tp_mode"
)


@dataclass(frozen=True)
class ModelSize:
    weights_gb: int
    attention_layers: int  # those that keep a KV cache
    context_length: int = 0
    attention_heads: int | None = None
    dense_gb: int = 0  # all but the routed experts. Every data-parallel rank has a copy
    weight_format: str = "int4"  # of the routed experts
    recurrent_layers: int = 0  # they keep a state for each sequence, and nothing for each token
    index_bytes: int = 0  # per token and layer: the keys by which sparse attention picks its tokens


_K2_INT4 = ModelSize(
    595, attention_layers=61, context_length=262_144, attention_heads=64, dense_gb=23
)
# The size of its dense weights is a guess.
_K3 = ModelSize(
    1_560,
    24,
    context_length=1_048_576,
    attention_heads=96,
    dense_gb=100,
    recurrent_layers=69,
    weight_format="fp4",
)
MODELS = {
    "k2": replace(_K2_INT4, weights_gb=1_030, weight_format="fp8"),
    "k2-thinking": _K2_INT4,
    "k2.5": _K2_INT4,
    "k2.6": _K2_INT4,
    "k2.7": _K2_INT4,
    "k3": _K3,
    "k3.1": replace(_K3, index_bytes=128 + 4),  # FP8 and a scale, whatever `kv_cache_dtype` is
}
_K2_NVFP4_GB = 600  # what vLLM's recipe budgets; like INT4, it takes 4.5 bits per expert weight
# Draft models by `speculative_config.method`. The sizes are guesses from their architectures.
_DRAFTS = {"dspark": ModelSize(8, attention_layers=5), "eagle3": ModelSize(6, attention_layers=1)}
_NO_DRAFT = ModelSize(0, attention_layers=0)


def reported_arguments(engine: Mapping[str, Any]) -> dict[str, Any]:
    """The engine arguments that decide speed and answers. Others may hold secrets or paths."""
    reported = {key: value for key, value in engine.items() if _REPORTED.fullmatch(key)}
    if speculation := engine.get("speculative_config"):
        reported["speculative_config"] = {
            key: value
            for key, value in speculation.items()
            if key == "method" or key.startswith("num_speculative_tokens")
        }
    return reported


def gpu_memory_gib(gpu: str) -> float:
    """`gpu` is a name such as H200, or a number of GiB."""
    try:
        memory = GPU_MEMORY_GIB.get(gpu.upper()) or float(gpu)
    except ValueError:
        memory = 0
    if not 0 < memory < math.inf:
        raise ConfigError(
            f"{gpu!r} is no known GPU: give {', '.join(GPU_MEMORY_GIB)}, or its memory in GiB"
        )
    return memory


@dataclass(frozen=True)
class Layout:
    """A checkpoint with vLLM's engine arguments: what one Engine replica loads."""

    model: ModelSize
    engine: Mapping[str, Any]

    @classmethod
    def of(cls, family: str | None, checkpoint: str, engine: Mapping[str, Any]) -> Self:
        if family not in MODELS:
            raise ConfigError(f"the size of a model of the family {family} is not known")
        model = MODELS[family]
        if "nvfp4" in checkpoint.lower() and family.startswith("k2"):
            model = replace(model, weights_gb=_K2_NVFP4_GB, weight_format="fp4")
        return cls(model, engine)

    def with_arguments(self, **changes: object) -> Self:
        return replace(self, engine={**self.engine, **changes})

    @property
    def topology(self) -> Topology:
        return Topology.from_engine_args(self.engine)

    @property
    def draft(self) -> ModelSize:
        speculation = self.engine.get("speculative_config") or {}
        if not speculation.get("model") or speculation.get("method") == "ngram":
            return _NO_DRAFT
        return _DRAFTS.get(speculation.get("method", ""), _DRAFTS["eagle3"])

    @property
    def weights_gb(self) -> int:
        return self.model.weights_gb + self.draft.weights_gb

    @property
    def replica_weights_gb(self) -> float:
        """What one replica loads. A gang's ranks share only the routed experts."""
        experts_gb = self.model.weights_gb - self.model.dense_gb
        return self.weights_gb - experts_gb + experts_gb / self.topology.data_parallel_size

    @property
    def has_fp8_cache(self) -> bool:
        return str(self.engine.get("kv_cache_dtype", "")).startswith("fp8")

    @property
    def kv_bytes_per_token(self) -> int:
        """For one copy of the cache, the draft model's layers included."""
        layers = self.model.attention_layers + self.draft.attention_layers
        index_bytes = self.model.attention_layers * self.model.index_bytes
        return layers * MLA_BYTES_PER_LAYER // (2 if self.has_fp8_cache else 1) + index_bytes

    @property
    def state_tokens(self) -> int:
        """The cache that a conversation's recurrent states take, as a number of tokens."""
        blocks = _STATE_BLOCKS if self.model.recurrent_layers else 0
        return blocks * _HYBRID_BLOCK_TOKENS * self.topology.decode_context_parallel_size

    @property
    def cache_copies(self) -> int:
        """Under MLA each tensor-parallel rank keeps the whole cache, unless decode context
        parallelism shards it."""
        topology = self.topology
        return max(1, topology.tensor_parallel_size // topology.decode_context_parallel_size)

    @property
    def uses_nixl(self) -> bool:
        return (self.engine.get("kv_transfer_config") or {}).get("kv_connector") == NIXL

    @property
    def utilization(self) -> float:
        """vLLM's default on CUDA is the extensible KV cache, which takes all the free memory.
        With NIXL it is off, unless the GPUs have an IMEX channel."""
        is_extensible = self.engine.get("enable_extensible_kv_cache")
        if is_extensible is None:
            is_extensible = not self.uses_nixl
        return self.engine.get("gpu_memory_utilization") or (1.0 if is_extensible else 0.92)

    @property
    def planned_utilization(self) -> float:
        """No cache size has been published for vLLM's default, so that is not counted on."""
        return self.engine.get("gpu_memory_utilization") or PUBLISHED_UTILIZATION

    def free_gib(self, memory_gib: float) -> float:
        """What each GPU has left after the weights. It is negative if they do not fit."""
        usable = min(memory_gib * self.planned_utilization, memory_gib - RESERVE_GIB)
        return usable - self.replica_weights_gb * 1e9 / GIB / self.topology.gpus - OVERHEAD_GIB

    def gpu_cache_tokens(self, memory_gib: float) -> int:
        per_gpu = self.engine.get("kv_cache_memory_bytes") or self.free_gib(memory_gib) * GIB
        total = max(0, per_gpu) * self.topology.gpus
        return int(total / self.cache_copies / self.kv_bytes_per_token)

    @property
    def host_cache_tokens(self) -> int:
        """The offload tier keeps every rank's copy, except under vLLM's `mp` executor with
        plain tensor parallelism."""
        topology = self.topology
        keeps_one_copy = (
            self.engine.get("distributed_executor_backend") == "mp"
            and topology.gpus == self.cache_copies
        )
        copies = 1 if keeps_one_copy else self.cache_copies
        return offload_bytes(self.engine) // copies // self.kv_bytes_per_token

    def cache_tokens(self, memory_gib: float) -> int:
        """The tiers do not add up: host memory also holds what the GPUs hold."""
        return max(self.gpu_cache_tokens(memory_gib), self.host_cache_tokens)
