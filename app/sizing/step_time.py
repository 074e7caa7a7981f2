"""A model of how long one of vLLM's steps takes on GPUs, given the work scheduled in it.

Four constants are fitted for each GPU and weight format that has published runs of a whole server.
`python -m app.standin.calibration` prints the errors, and `docs/sizing.md` has each term's source.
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


@dataclass(frozen=True)
class Architecture:
    layers: int
    active_parameters: float
    dense_parameters: float  # of those, the ones outside the routed experts
    expert_share: float  # of the routed experts, those that one token uses


_K2 = Architecture(layers=61, active_parameters=32e9, dense_parameters=11.5e9, expert_share=8 / 384)
# The dense parameters of K3 are a guess.
_K3 = Architecture(layers=93, active_parameters=104e9, dense_parameters=50e9, expert_share=16 / 896)


@dataclass(frozen=True)
class Fit:
    layer_latency_s: float  # kernel launches and all-reduces
    expert_bandwidth: float  # of the peak, were routing even; skewed routing can put it above 1
    matmul_efficiency: float  # of peak BF16 FLOPS, with the communication that grows with tokens
    prefill_latency_s: float  # a step with a prefill runs outside the CUDA graph


FITS = {  # by GPU and weight format
    ("H200", "int4"): Fit(123.5e-6, 0.727, 0.1617, 0.00178),
    ("B200", "int4"): Fit(131.7e-6, 0.518, 0.0987, 0.0229),
    ("B200", "fp4"): Fit(98.6e-6, 1.026, 0.683, 0.0586),
    ("B300", "fp4"): Fit(96.9e-6, 1.065, 0.653, 0.0233),
}

# From NVIDIA's tables of kernel times, in its `aisimulate` package.
PREFILL_ATTENTION_EFFICIENCY = 0.62  # of peak FLOPS
DECODE_ATTENTION_EFFICIENCY = 0.74
H200_CACHE_BANDWIDTH, BLACKWELL_CACHE_BANDWIDTH, FP8_CACHE_BANDWIDTH = 0.93, 0.72, 0.66  # of peak
DCP_LATENCY_S, DCP_TOKEN_S = 42e-6, 0.9e-6  # three collectives per layer, and per decoded token
ALL_TO_ALL_LATENCY_S, ALL_TO_ALL_TOKEN_S = 100e-6, 0.62e-6  # a gang's exchange, per layer

# The chance that a draft token is right, if those before it were. Three EAGLE-3 drafts then yield
# the 2.49 tokens a step that NVIDIA's Dynamo recipe reports for K2.6.
DRAFT_ACCEPTANCE = 0.69

# Guessed.
DENSE_BANDWIDTH = 0.85  # of the peak
LINK_BYTES_PER_S = 300e9  # between GPUs
HOST_BYTES_PER_S = 25e9  # from host memory to each GPU
DRAFT_LAYERS = 3  # one pass of a draft model takes as long as this many layers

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
        if not self.by_batch_size:
            return self.maximum
        rows = [drafts for smallest, _, drafts in self.by_batch_size if smallest <= sequences]
        return min(self.maximum, rows[-1]) if rows else self.maximum


def is_modelled(layout: Layout, gpu: str) -> bool:
    """Whether measurements stand behind the model. It runs pipeline stages far too fast."""
    is_measured = (gpu.upper(), layout.model.weight_format) in FITS
    return is_measured and layout.topology.pipeline_parallel_size == 1


def require_modelled(layout: Layout, gpu: str) -> None:
    if not is_modelled(layout, gpu):
        measured = ", ".join(f"{weights} on {name}" for name, weights in FITS)
        raise ConfigError(
            f"no speed is known for {layout.model.weight_format} weights on {gpu!r} in this "
            f"layout. There are measurements, without pipeline parallelism, of {measured}"
        )


class StepTime:
    def __init__(self, layout: Layout, gpu: str, fit: Fit | None = None) -> None:
        """A GPU without a fit borrows the H200's. That can pace a stand-in, and says no more."""
        gpu = gpu.upper()
        if gpu not in GPU_SPEEDS:
            raise ConfigError(f"the speed of {gpu!r} is not known; use {', '.join(GPU_SPEEDS)}")
        model, topology = layout.model, layout.topology
        fit = fit or FITS.get((gpu, model.weight_format), FITS["H200", "int4"])
        speed, shape = GPU_SPEEDS[gpu], _K3 if model.recurrent_layers else _K2
        bandwidth, flops = speed.bytes_per_s * topology.gpus, speed.flops * topology.gpus
        attention_s = model.attention_layers * (model.attention_heads or _HEADS) / _HEADS / flops
        cached_bytes = layout.kv_bytes_per_token * layout.cache_copies  # over all GPUs
        cache_bandwidth = H200_CACHE_BANDWIDTH if gpu == "H200" else BLACKWELL_CACHE_BANDWIDTH
        dense_bytes, ranks = model.dense_gb * 1e9, topology.data_parallel_size
        expert_bytes = model.weights_gb * 1e9 - dense_bytes
        parameter_s = 2 / (flops * fit.matmul_efficiency)  # per token

        self._fixed_s = shape.layers * fit.layer_latency_s
        self._fixed_s += dense_bytes / (bandwidth * DENSE_BANDWIDTH)
        self._prefill_latency_s = fit.prefill_latency_s
        self._all_experts_s = expert_bytes / ranks / (bandwidth * fit.expert_bandwidth)
        self._expert_unused = 1 - shape.expert_share
        self._dense_token_s = shape.dense_parameters * parameter_s
        self._expert_token_s = (shape.active_parameters * parameter_s - self._dense_token_s) / ranks
        self._prefill_pair_s = _PREFILL_PAIR_FLOPS * attention_s / PREFILL_ATTENTION_EFFICIENCY
        self._prefill_context_s = _EXPAND_FLOPS * attention_s / PREFILL_ATTENTION_EFFICIENCY
        self._cache_read_s = cached_bytes / bandwidth
        self._cache_read_s /= FP8_CACHE_BANDWIDTH if layout.has_fp8_cache else cache_bandwidth
        self._decode_pair_s = _DECODE_PAIR_FLOPS * attention_s / DECODE_ATTENTION_EFFICIENCY
        self._draft_s = DRAFT_LAYERS * fit.layer_latency_s
        self._dcp_token_s = 0.0
        if ranks > 1:
            self._fixed_s += shape.layers * ALL_TO_ALL_LATENCY_S
            self._dense_token_s += shape.layers * ALL_TO_ALL_TOKEN_S
        if topology.decode_context_parallel_size > 1:
            self._fixed_s += model.attention_layers * DCP_LATENCY_S
            self._dcp_token_s = model.attention_layers * DCP_TOKEN_S
            self._prefill_context_s += layout.kv_bytes_per_token / LINK_BYTES_PER_S  # all-gather

        self.acceptance = DRAFT_ACCEPTANCE
        self.offloaded_bytes_per_token = cached_bytes
        self.restore_s_per_token = cached_bytes / topology.gpus / HOST_BYTES_PER_S
        default_batch = 16_384 if gpu_memory_gib(gpu) >= 160 else 8_192  # as `vllm serve` chooses
        self.batch_tokens: int = layout.engine.get("max_num_batched_tokens") or default_batch
        self.drafts = DraftCounts.of(layout.engine.get("speculative_config") or {})

    @classmethod
    def for_layout(cls, settings: ModelSettings, gpu: str) -> Self:
        return cls(Layout.of(settings.family, settings.model, settings.engine), gpu)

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

    def decode_seconds(self, sequences: int, context: int) -> float:
        """The time per output token of each of `sequences` that are `context` tokens long."""
        work = Work(sequences=sequences, decode_context=sequences * context)
        return self.seconds(work) / self.tokens_per_step(sequences)

    def tokens_per_step(self, sequences: int) -> float:
        """What each sequence gains, on average."""
        drafts = self.drafts.for_batch(sequences)
        return sum(self.acceptance**position for position in range(drafts + 1)) if drafts else 1

    def _decode_tokens(self, work: Work) -> int:
        return work.sequences * (1 + self.drafts.for_batch(work.sequences))

    def _rank_seconds(self, work: Work) -> float:
        """Attention, the dense layers and the draft model, which a rank runs by itself."""
        drafts, decode_tokens = self.drafts.for_batch(work.sequences), self._decode_tokens(work)
        return (
            self._dense_token_s * (work.prefill_tokens + decode_tokens)
            + self._prefill_latency_s * (work.prefill_tokens > 0)
            + self._prefill_pair_s * work.prefill_pairs
            + self._prefill_context_s * work.prefill_context
            + max(self._cache_read_s, self._decode_pair_s * (1 + drafts)) * work.decode_context
            + self._dcp_token_s * decode_tokens
            + self._draft_s * drafts
        )
