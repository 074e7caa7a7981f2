"""What Kimi needs of its hardware. These are estimates from published figures."""

import math
from dataclasses import dataclass

from app.config.settings import Settings
from app.protocol.errors import ConfigError

GIB = 1 << 30
# Activations, CUDA graphs and communication buffers. With it, the estimate for K2 Thinking on
# 8 H200 GPUs gives the 715,072 tokens of cache in vLLM's published run.
OVERHEAD_GIB = 10.3
GPU_MEMORY_GIB = {
    "A100": 79.2, "H100": 79.6, "H800": 79.6, "H20": 95.0, "H200": 140.4, "B200": 179.0,
    "GB200": 185.0, "B300": 268.0, "GB300": 277.0, "MI300X": 192.0,
}  # fmt: skip


@dataclass(frozen=True)
class Model:
    weights_gb: int
    cache_bytes_a_token: int  # in BF16: attention layers x (512 + 64) x 2
    context: int
    attention_heads: int | None


_INT4 = Model(595, 70_272, 262_144, 64)
MODELS = {
    "k2": Model(1_030, 70_272, 262_144, 64),
    "k2-thinking": _INT4,
    "k2.5": _INT4,
    "k2.6": _INT4,
    "k2.7": _INT4,
    "k3": Model(1_560, 27_648, 1_048_576, None),
}


def gpu_memory_gib(gpu: str) -> float:
    try:
        memory = GPU_MEMORY_GIB.get(gpu.upper()) or float(gpu)
    except ValueError:
        memory = 0
    if not 0 < memory < math.inf:
        raise ConfigError(
            f"--gpu takes one of {', '.join(GPU_MEMORY_GIB)}, or a GPU's memory in GiB"
        )
    return memory


def cache_gib(model: Model, gpus: int, memory_gib: float, utilization: float) -> float:
    """What is left for the KV cache on each GPU."""
    return memory_gib * utilization - model.weights_gb * 1e9 / GIB / gpus - OVERHEAD_GIB


def cache_tokens(model: Model, settings: Settings, gib: float) -> int:
    """Each tensor-parallel rank holds it all. Pipeline and context parallelism split it."""
    halved = str(settings.engine.get("kv_cache_dtype", "")).startswith("fp8")
    shards = settings.topology.pipeline_parallel_size * settings.engine.get(
        "decode_context_parallel_size", 1
    )
    return int(gib * GIB * shards / (model.cache_bytes_a_token / (2 if halved else 1)))
