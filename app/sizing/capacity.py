"""What `check` says of a layout: whether it can run, and how large its cache is."""

import math
from collections.abc import Iterator

from app.protocol.errors import ConfigError
from app.sizing.hardware import GIB, Layout, offload_bytes

AGENT_TOKENS = 100_000  # the mean context of real coding agents; docs/sizing.md has the source
HOST_MEMORY_GIB = 700  # what a published K3 deployment gives each GPU node
SHARED_MEMORY_GIB = 64
MAX_PARALLEL_SIZE = 64


def layout_faults(layout: Layout, gpus_per_node: int) -> Iterator[str]:
    """What vLLM would refuse, whatever the GPU."""
    engine, model, topology = layout.engine, layout.model, layout.topology
    tensor = topology.tensor_parallel_size
    if not engine.get("trust_remote_code"):
        yield "Kimi's checkpoints need their own code: set args.engine.trust_remote_code to true"
    if model.attention_heads and model.attention_heads % tensor:
        yield f"tensor_parallel_size must divide the {model.attention_heads} attention heads"
    if layout.uses_nixl and topology.decode_context_parallel_size not in (1, tensor):
        yield "with args.prefill, decode_context_parallel_size must be 1 or tensor_parallel_size"
    if topology.is_gang and tensor < gpus_per_node and gpus_per_node % tensor:
        yield f"a gang's ranks of {tensor} GPUs do not fill nodes of {gpus_per_node}"
    if tensor > gpus_per_node:
        yield (
            f"{tensor} tensor-parallel GPUs do not fit on one node: set tensor_parallel_size to "
            f"{gpus_per_node} and pipeline_parallel_size to "
            f"{math.ceil(topology.gpus / gpus_per_node)}"
        )
    if context_length(layout) > model.context_length:
        yield f"the model's context is {model.context_length} tokens: lower max_model_len"
    if engine.get("language_model_only") and "mm_encoder_tp_mode" in engine:
        yield "set only one of mm_encoder_tp_mode and language_model_only"
    utilization = engine.get("gpu_memory_utilization")
    if utilization is not None and not 0 < utilization <= 1:
        yield "gpu_memory_utilization must be above 0 and at most 1"


def context_length(layout: Layout) -> int:
    """-1 asks vLLM for the longest that fits."""
    context = layout.engine.get("max_model_len") or layout.model.context_length
    if type(context) is not int:
        raise ConfigError("args.engine.max_model_len must be an integer")
    return context


def node_needs(layout: Layout, gpus_per_node: int) -> Iterator[str]:
    topology, unit = layout.topology, unit_of(layout)
    nodes = math.ceil(topology.gang_gpus / gpus_per_node)
    replicas = replicas_per_node(layout, gpus_per_node)
    offload_gib = math.ceil(offload_bytes(layout.engine) / GIB * replicas)
    ranks = f" x data {topology.data_parallel_size}" if unit == "gang" else ""
    yield (
        f"GPUs:     {topology.gang_gpus} per {unit} (tensor {topology.tensor_parallel_size} x "
        f"pipeline {topology.pipeline_parallel_size}{ranks})"
    )
    yield f"Nodes:    {nodes} per {unit}"
    yield (
        f"Disk:     {math.ceil(layout.weights_gb * 1.1)} GB, for {layout.weights_gb} GB of weights"
        + (", the draft model's included" if layout.draft.weights_gb else "")
    )
    yield (
        f"Memory:   {HOST_MEMORY_GIB + offload_gib:,} GiB per GPU node, "
        f"{SHARED_MEMORY_GIB + offload_gib:,} GiB of it shared; 8 GiB per CPU node"
    )


def replicas_per_node(layout: Layout, gpus_per_node: int) -> float:
    """A fraction for a replica that spans nodes."""
    gpus = layout.topology.gpus
    return gpus_per_node // gpus or 1 / math.ceil(gpus / gpus_per_node)


def unit_of(layout: Layout) -> str:
    """What the deployment grows by."""
    return "gang" if layout.topology.is_gang else "replica"


def cache_report(layout: Layout, memory_gib: float) -> Iterator[str]:
    """Raises a ConfigError with the fix if the weights or one full context do not fit."""
    free_gib = layout.free_gib(memory_gib)
    if free_gib <= 0:
        raise ConfigError(_fix_for_weights(layout, memory_gib))
    tokens, context = layout.gpu_cache_tokens(memory_gib), context_length(layout)
    yield (
        f"Cache:    about {tokens:,} tokens ({free_gib:.0f} GiB per GPU after the weights, "
        f"at a utilization of {layout.planned_utilization:g})"
    )
    if tokens < context:
        raise ConfigError(
            f"one full context of {context:,} tokens does not fit in the cache. Lower "
            "max_model_len, set kv_cache_dtype to fp8, or raise decode_context_parallel_size"
        )
    if layout.cache_copies > 1:
        yield (
            f"          {layout.cache_copies} times that with args.engine."
            f"decode_context_parallel_size: {layout.topology.tensor_parallel_size}"
        )
    if host_tokens := layout.host_cache_tokens:
        verdict = "" if host_tokens > tokens else ", which is too few to add anything"
        yield f"Offload:  about {host_tokens:,} tokens in host memory{verdict}"
    if context > 0:
        yield f"Context:  {context:,} tokens fit, and {tokens - context:,} remain for others"


def _fix_for_weights(layout: Layout, memory_gib: float) -> str:
    key = "data_parallel_size" if unit_of(layout) == "gang" else "pipeline_parallel_size"
    for size in range(getattr(layout.topology, key) + 1, MAX_PARALLEL_SIZE + 1):
        if layout.with_arguments(**{key: size}).free_gib(memory_gib) > 0:
            return (
                f"the weights do not fit: each GPU is {-layout.free_gib(memory_gib):.0f} "
                f"GiB short. Use larger GPUs, or raise args.engine.{key} to at least {size}"
            )
    return "the weights do not fit on any number of these GPUs: use larger ones"
