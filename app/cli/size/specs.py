"""From a config's settings to the deployment that is simulated."""

from dataclasses import replace

from app.cli.size.cluster import ClusterSpec
from app.config.settings import Settings
from app.sizing.capacity import cache_report
from app.sizing.engine_model import EngineSpec
from app.sizing.hardware import GIB, Layout, gpu_memory_gib
from app.sizing.host_tier import TYPICAL_NODE_GIB, planned_layout
from app.sizing.step_time import StepTime, require_modelled

POLL_PERIOD_S = 4.0  # a quarter of the owner's rate, since polls are most of a run's time
_VLLM_BLOCK_TOKENS = 64


def layout_of(settings: Settings) -> Layout:
    return Layout.of(settings.family, settings.model, settings.engine)


def engine_spec(settings: Settings, gpu: str, node_gib: float) -> EngineSpec:
    require_modelled(layout_of(settings), gpu)
    layout, engine = planned_layout(settings, gpu, node_gib), settings.engine
    disk_gib = settings.disk_cache.gib if settings.disk_cache and layout.host_cache_tokens else 0
    list(cache_report(layout, gpu_memory_gib(gpu)))  # raises if the layout does not fit
    block_tokens = engine.get("block_size") or _VLLM_BLOCK_TOKENS
    return EngineSpec(
        step_time=StepTime(layout, gpu),
        gpu_tokens=layout.gpu_cache_tokens(gpu_memory_gib(gpu)),
        host_tokens=layout.host_cache_tokens,
        disk_tokens=int(disk_gib * GIB / layout.kv_bytes_per_token / layout.cache_copies),
        block_tokens=engine.get("prefix_match_unit")
        or block_tokens * layout.topology.decode_context_parallel_size,
        state_tokens=layout.state_tokens,
        max_sequences=settings.max_running_requests,
    )


def cluster_spec(settings: Settings, gpu: str, node_gib: float = TYPICAL_NODE_GIB) -> ClusterSpec:
    """One Engine or one gang, and one Prefill replica if the config has them."""
    prefill = settings.prefill
    return ClusterSpec(
        engine=engine_spec(settings, gpu, node_gib),
        ranks=settings.topology.data_parallel_size,
        prefill=engine_spec(settings.for_prefill(), gpu, node_gib) if prefill else None,
        min_prefill_tokens=prefill.min_tokens if prefill else 0,
        admits_all=not settings.admit_by_conversation,
        admission_wait_s=settings.admission_wait_s,
        poll_period_s=POLL_PERIOD_S,
    )


def as_vllm_serve(spec: ClusterSpec) -> ClusterSpec:
    """With no admission, and vLLM's own order of prefills."""
    return ClusterSpec(replace(spec.engine, long_prefills_in_turn=False), has_admission=False)
