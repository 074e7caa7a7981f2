"""Translates vLLM's engine arguments for the replay worker, so that any GPU config runs on it."""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.config.settings import Settings
from app.kimi.vocabulary import load_vocabulary
from app.protocol.errors import ConfigError
from app.sizing.hardware import gpu_memory_gib, offload_bytes
from app.sizing.step_time import DraftCounts, StepTime
from app.standin.cpu_worker.options import HEAD_SIZE, KV_BYTES_PER_TOKEN, Options

if TYPE_CHECKING:
    from app.standin.replay.settings import ReplaySettings

Arguments = dict[str, Any]

# These choose kernels, weights or GPU memory. The hardware model reads those that it knows.
_GPU_ONLY = {
    "all2all_backend", "attention_backend", "attention_config", "code_revision",
    "compilation_config", "dcp_comm_backend", "dtype", "enable_expert_parallel",
    "enable_extensible_kv_cache", "enable_flashinfer_autotune", "gpu_memory_utilization",
    "kv_cache_dtype", "kv_cache_memory_bytes", "language_model_only", "load_format",
    "mm_encoder_tp_mode", "moe_backend", "prefix_match_unit", "quantization", "revision",
    "tokenizer_revision",
}  # fmt: skip
# vLLM steps data-parallel ranks together only if the model has experts.
_EXPERTS = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": 384,
}
_VLLM_BLOCK_SIZE = 64
# vLLM's loop keeps up with about three times the step rate of a GPU. Beyond that, steps are fused.
_SPEED_PER_FUSED_STEP = 3
_MAX_FUSED_STEPS = 8


def replay_arguments(settings: "ReplaySettings", options: Options) -> Arguments:
    """Also fills in the replay worker's part of `options`."""
    options.step_ms, options.speed = settings.replay_step_ms, settings.replay_speed
    options.draft_acceptance = settings.replay_draft_acceptance
    arguments = {key: value for key, value in options.engine.items() if key not in _GPU_ONLY}
    arguments["model"] = _weightless_model(settings)
    if gpu := settings.replay_hardware:
        options.hardware = gpu
        options.cache_tokens = _gpu_cache_tokens(options, gpu)
        options.fused_steps = min(
            _MAX_FUSED_STEPS, math.ceil(options.speed / _SPEED_PER_FUSED_STEP)
        )
        arguments |= _one_process(options, gpu)
    arguments.pop("speculative_config", None)
    arguments |= _speculation(options)
    if offload_bytes(arguments):
        arguments.pop("kv_offloading_size", None)
        arguments["kv_transfer_config"] = _offload(options)
    elif settings.prefill:
        arguments["kv_transfer_config"] = _nixl_on_cpu(arguments["kv_transfer_config"])
    return arguments


def _gpu_cache_tokens(options: Options, gpu: str) -> int:
    layout = options.layout
    if tokens := layout.gpu_cache_tokens(gpu_memory_gib(gpu)):
        return tokens
    raise ConfigError(
        f"args.replay_hardware: {layout.weights_gb} GB of weights leave no room for a KV cache "
        f"on {layout.topology.gang_gpus} {gpu}; raise args.engine.tensor_parallel_size, or name a "
        "larger GPU"
    )


def _one_process(options: Options, gpu: str) -> Arguments:
    """One worker stands for all ranks. The scheduler sees the blocks that it would on GPUs: DCP
    multiplies their size, because each rank holds a part of every block."""
    layout, engine = options.layout, options.engine
    block_size = engine.get("block_size") or _VLLM_BLOCK_SIZE
    return {
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
        "prefill_context_parallel_size": 1,
        "decode_context_parallel_size": 1,
        "distributed_executor_backend": "uni",
        "block_size": block_size * layout.topology.decode_context_parallel_size,
        "max_num_batched_tokens": StepTime(layout, gpu).batch_tokens,
        "max_model_len": engine.get("max_model_len") or layout.model.context_length,
    }


def _speculation(options: Options) -> Arguments:
    """The worker writes its own drafts, and `ngram` is the method that needs no checkpoint.
    Fused steps use draft slots too: they are vLLM's way to take several tokens from one step."""
    speculation = options.engine.get("speculative_config") or {}
    drafts = DraftCounts.of(speculation)
    if speculation and not drafts.maximum:
        raise ConfigError(
            "args.engine.speculative_config needs num_speculative_tokens: "
            "the replay worker reads no draft checkpoint"
        )
    slots = options.fused_steps * (1 + drafts.maximum) - 1
    config: Arguments = {"method": "ngram", "num_speculative_tokens": slots}
    if drafts.by_batch_size and options.fused_steps == 1:
        config["num_speculative_tokens_per_batch_size"] = drafts.by_batch_size
    return {"speculative_config": config} if slots else {}


def _offload(options: Options) -> Arguments:
    """vLLM's own connector, over a tier that holds as many tokens as the real one would."""
    layout = options.layout
    given = options.engine.get("kv_transfer_config") or {}
    copies = 1 if options.hardware else layout.cache_copies
    extra = (given.get("kv_connector_extra_config") or {}) | {
        "cpu_bytes_to_use": layout.host_cache_tokens * KV_BYTES_PER_TOKEN * copies,
        "spec_name": "HostTierSpec",
        "spec_module_path": "app.standin.replay.offload",
    }
    return given | {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


def _nixl_on_cpu(transfer: Arguments) -> Arguments:
    extra = {"num_threads": 0} | (transfer.get("kv_connector_extra_config") or {})
    return transfer | {"kv_buffer_device": "cpu", "kv_connector_extra_config": extra}


def _weightless_model(settings: Settings) -> str:
    """A model folder with only a config. Its KV cache is the one that the worker allocates."""
    size = len(load_vocabulary(settings.vocabulary_source, settings.model_family).pieces)
    is_gang = settings.topology.is_gang
    name = f"kimi-serve-weightless-{os.getuid()}-{size}" + ("-moe" if is_gang else "")
    folder = Path(tempfile.gettempdir()) / name
    folder.mkdir(exist_ok=True)
    shape = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float16",
        "vocab_size": size,
        "hidden_size": 1024,
        "num_hidden_layers": 1,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 1 << 20,
        "eos_token_id": None,
    }
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
        json.dump(shape | (_EXPERTS if is_gang else {}), draft)
    os.replace(draft.name, folder / "config.json")  # other replicas may be reading it
    return str(folder)
