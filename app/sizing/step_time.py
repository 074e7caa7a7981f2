"""A model of how long one of vLLM's steps takes on GPUs, given the work scheduled in it.

Four constants are fitted to published runs. The other terms are roofline guesses.
`python -m app.standin.calibration` prints the error against those runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from app.config.model import ModelSettings
from app.protocol.errors import ConfigError
from app.sizing.hardware import Layout, gpu_memory_gib


@dataclass(frozen=True)
class GpuSpeed:
    bytes_per_s: float  # memory bandwidth
    flops: float  # dense BF16


GPU_SPEEDS = {
    name: GpuSpeed(terabytes * 1e12, teraflops * 1e12)
    for name, terabytes, teraflops in [  # the makers' peak figures
        ("A100", 2.0, 312), ("H100", 3.35, 989), ("H800", 3.35, 989), ("H20", 4.0, 148),
        ("H200", 4.8, 989), ("B200", 8.0, 2250), ("GB200", 8.0, 2500), ("B300", 8.0, 2250),
        ("GB300", 8.0, 2500), ("MI300X", 5.3, 1307),
    ]
}  # fmt: skip
_H200 = GPU_SPEEDS["H200"]


@dataclass(frozen=True)
class Architecture:
    layers: int
    active_parameters: float
    dense_parameters: float  # of those, the ones outside the routed experts
    expert_share: float  # of the routed experts, those that one token uses


_K2 = Architecture(layers=61, active_parameters=32e9, dense_parameters=11.5e9, expert_share=8 / 384)
# The active and dense parameters of K3 are guesses.
_K3 = Architecture(layers=93, active_parameters=100e9, dense_parameters=50e9, expert_share=16 / 896)

# Fitted.
LAYER_LATENCY_S = 118e-6  # kernel launches and all-reduces on H200; scaled by memory bandwidth
MATMUL_EFFICIENCY = 0.155  # of peak FLOPS, with the communication that grows with the tokens
EXPERT_BANDWIDTH = 0.9  # of the peak, while reading routed experts
DCP_TOKEN_S = 1.3e-6  # DCP's exchange of queries and outputs, per decoded token and layer

# Guessed.
ATTENTION_EFFICIENCY = 0.6  # of peak FLOPS
BANDWIDTH = 0.85  # of the peak, while reading dense weights and the KV cache
DCP_LATENCY_S = 60e-6  # three collectives per attention layer
ALL_TO_ALL_LATENCY_S = 100e-6  # a gang's dispatch and combine, per layer
LINK_BYTES_PER_S = 300e9  # between GPUs
HOST_BYTES_PER_S = 25e9  # from host memory to each GPU
DRAFT_LAYERS = 3  # one pass of a draft model takes as long as this many layers
DRAFT_ACCEPTANCE = 0.55  # the chance that a draft token is right, if those before it were

# MLA with 64 heads, per layer. Prefill expands the cached latents to keys and values, and attends
# to those. Decode attends to the latents.
_HEADS = 64
_EXPAND_FLOPS = 2 * 512 * _HEADS * (128 + 128)
_PREFILL_PAIR_FLOPS = 2 * _HEADS * (192 + 128)
_DECODE_PAIR_FLOPS = 2 * _HEADS * (576 + 512)


@dataclass
class Work:
    """What is scheduled in one step."""

    prefill_tokens: int = 0
    prefill_context: int = 0  # the tokens before each chunk, summed
    prefill_pairs: int = 0  # of a query and a key that it attends to
    sequences: int = 0  # that decode
    decode_context: int = 0  # their lengths, summed

    def add_prefill(self, tokens: int, context: int) -> Self:
        self.prefill_tokens += tokens
        self.prefill_context += context
        self.prefill_pairs += tokens * context + tokens * tokens // 2
        return self


@dataclass(frozen=True)
class DraftCounts:
    """How many tokens a `speculative_config` drafts for each sequence."""

    maximum: int
    by_batch_size: Sequence[Sequence[int]]  # rows of smallest batch, largest batch, drafts

    @classmethod
    def of(cls, speculation: Mapping[str, Any]) -> Self:
        return cls(
            speculation.get("num_speculative_tokens") or 0,
            speculation.get("num_speculative_tokens_per_batch_size") or (),
        )

    def for_batch(self, sequences: int) -> int:
        rows = [drafts for smallest, _, drafts in self.by_batch_size if smallest <= sequences]
        return min(self.maximum, rows[-1]) if rows else self.maximum


def is_modelled(layout: Layout, gpu: str) -> bool:
    return gpu.upper() in GPU_SPEEDS


class StepTime:
    def __init__(self, layout: Layout, family: str | None, gpu: str) -> None:
        if gpu.upper() not in GPU_SPEEDS:
            raise ConfigError(f"the speed of {gpu!r} is not known; use {', '.join(GPU_SPEEDS)}")
        speed, topology = GPU_SPEEDS[gpu.upper()], layout.topology
        shape = _K3 if layout.model.recurrent_layers else _K2
        attention_layers = layout.model.attention_layers
        # Pipeline stages count as evenly busy, which flatters a single request.
        bandwidth, flops = speed.bytes_per_s * topology.gpus, speed.flops * topology.gpus
        attention_s = attention_layers / (flops * ATTENTION_EFFICIENCY)
        cached_bytes = layout.kv_bytes_per_token * layout.cache_copies  # over all GPUs
        layer_s = LAYER_LATENCY_S * _H200.bytes_per_s / speed.bytes_per_s
        dense_bytes, ranks = layout.model.dense_gb * 1e9, topology.data_parallel_size
        expert_bytes = layout.model.weights_gb * 1e9 - dense_bytes
        parameter_s = 2 / (flops * MATMUL_EFFICIENCY)  # per token

        self._fixed_s = shape.layers * layer_s + dense_bytes / (bandwidth * BANDWIDTH)
        self._fixed_s += shape.layers * ALL_TO_ALL_LATENCY_S if ranks > 1 else 0
        self._all_experts_s = expert_bytes / ranks / (bandwidth * EXPERT_BANDWIDTH)
        self._expert_unused = 1 - shape.expert_share
        self._dense_token_s = shape.dense_parameters * parameter_s
        self._expert_token_s = shape.active_parameters * parameter_s - self._dense_token_s
        self._expert_token_s /= ranks
        self._prefill_pair_s = _PREFILL_PAIR_FLOPS * attention_s
        self._prefill_context_s = _EXPAND_FLOPS * attention_s
        self._cache_read_s = cached_bytes / (bandwidth * BANDWIDTH)
        self._decode_pair_s = _DECODE_PAIR_FLOPS * attention_s
        self._draft_s = DRAFT_LAYERS * layer_s
        self._dcp_token_s = 0.0
        if topology.decode_context_parallel_size > 1:
            self._fixed_s += attention_layers * DCP_LATENCY_S
            self._dcp_token_s = attention_layers * DCP_TOKEN_S
            self._prefill_context_s += layout.kv_bytes_per_token / LINK_BYTES_PER_S  # all-gather

        self.offloaded_bytes_per_token = cached_bytes
        self.restore_s_per_token = cached_bytes / topology.gpus / HOST_BYTES_PER_S
        default_batch = 16_384 if gpu_memory_gib(gpu) >= 160 else 8_192  # as `vllm serve` chooses
        self.batch_tokens: int = layout.engine.get("max_num_batched_tokens") or default_batch
        self.drafts = DraftCounts.of(layout.engine.get("speculative_config") or {})

    @classmethod
    def for_layout(cls, settings: ModelSettings, gpu: str) -> Self:
        layout = Layout.of(settings.family, settings.model, settings.engine)
        return cls(layout, settings.family, gpu)

    def seconds(self, *ranks: Work) -> float:
        """A gang's ranks meet at the experts of every layer, so the slowest sets the pace."""
        tokens = sum(work.prefill_tokens + self._decode_tokens(work) for work in ranks)
        return (
            self._fixed_s
            + self._all_experts_s * (1 - self._expert_unused**tokens)
            + self._expert_token_s * tokens
            + max(map(self._rank_seconds, ranks))
        )

    def prefill_seconds(self, prompt_tokens: int, cached: int = 0) -> float:
        """The time to first token of one prompt on an idle engine."""
        return sum(
            self.seconds(Work().add_prefill(min(self.batch_tokens, prompt_tokens - done), done))
            for done in range(cached, prompt_tokens, self.batch_tokens)
        )

    def decode_seconds(
        self, sequences: int, context: int, acceptance: float = DRAFT_ACCEPTANCE
    ) -> float:
        """The time per output token of each of `sequences` that are `context` tokens long."""
        drafts = self.drafts.for_batch(sequences)
        tokens = sum(acceptance**position for position in range(drafts + 1))
        return self.seconds(Work(sequences=sequences, decode_context=sequences * context)) / tokens

    def _decode_tokens(self, work: Work) -> int:
        return work.sequences * (1 + self.drafts.for_batch(work.sequences))

    def _rank_seconds(self, work: Work) -> float:
        """Attention, the dense layers and the draft model, which a rank runs by itself."""
        drafts, decode_tokens = self.drafts.for_batch(work.sequences), self._decode_tokens(work)
        return (
            self._dense_token_s * (work.prefill_tokens + decode_tokens)
            + self._prefill_pair_s * work.prefill_pairs
            + self._prefill_context_s * work.prefill_context
            + max(self._cache_read_s, self._decode_pair_s * (1 + drafts)) * work.decode_context
            + self._dcp_token_s * decode_tokens
            + self._draft_s * drafts
        )
