"""How much of a node's memory an Engine takes as a KV cache, under `args.host_cache`."""

from app.config.model import ModelSettings
from app.sizing.capacity import HOST_MEMORY_GIB, SHARED_MEMORY_GIB, replicas_per_node
from app.sizing.hardware import Layout, gpu_memory_gib

TYPICAL_NODE_GIB, TYPICAL_NODE_GPUS = 2_048, 8
MIN_GAIN = 1.5  # the tier also holds what the GPUs hold, so a small one adds nothing


def host_tier_gib(
    layout: Layout, gpu_gib: float, gpus: int, memory_gib: float, shared_gib: float
) -> int:
    """For one replica on a node of `gpus`. Zero if that is too little to be of use."""
    spare_gib = min(memory_gib - HOST_MEMORY_GIB, shared_gib - SHARED_MEMORY_GIB)
    gib = max(0, int(spare_gib / max(1, replicas_per_node(layout, gpus))))
    tokens = layout.with_arguments(kv_offloading_size=gib).host_cache_tokens
    return gib if tokens >= MIN_GAIN * layout.gpu_cache_tokens(gpu_gib) else 0


def planned_layout(settings: ModelSettings, gpu: str, node_gib: float = TYPICAL_NODE_GIB) -> Layout:
    """On a node whose /dev/shm is half of its memory, as Linux makes it."""
    layout = Layout.of(settings.family, settings.model, settings.engine)
    if not settings.sizes_host_tier:
        return layout
    gib = host_tier_gib(layout, gpu_memory_gib(gpu), TYPICAL_NODE_GPUS, node_gib, node_gib / 2)
    return layout.with_arguments(kv_offloading_size=gib) if gib else layout
