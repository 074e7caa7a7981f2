"""Builds vLLM's configuration on its CUDA platform, with NVML reporting GPUs that are not there.
No kernel runs. It is a program, since vLLM chooses its platform once per process.

Reads {name: [gpu, args]} on stdin, and writes {name: facts or error} to the file in argv[1].
"""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from app.config.settings import load_settings
from app.engine.vllm.arguments import engine_config
from app.sizing.hardware import GIB, GPU_MEMORY_GIB

CAPABILITIES = {"H200": (9, 0), "B200": (10, 0), "B300": (10, 3)}
node = SimpleNamespace(gpu="H200")


def pretend_to_have_gpus():
    sys.setdlopenflags(os.RTLD_LAZY)  # the test's libcuda has no functions
    nvml = importlib.import_module("vllm.third_party.pynvml")
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 8,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetName": lambda _: f"NVIDIA {node.gpu}",
        "nvmlDeviceGetCudaComputeCapability": lambda _: CAPABILITIES[node.gpu],
        "nvmlDeviceGetMemoryInfo": lambda _: mock.Mock(total=int(GPU_MEMORY_GIB[node.gpu] * GIB)),
        "nvmlDeviceGetP2PStatus": lambda *_: nvml.NVML_P2P_STATUS_OK,
        "nvmlSystemGetConfComputeState": lambda: mock.Mock(ccFeature=0),
    }
    vars(nvml).update(answers)
    # vLLM would inspect each model class in another process, which has no such GPUs.
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda function: function()


def build(gpu, settings):
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention import selector

    from app.engine.vllm.cache_size import cache_size

    node.gpu = gpu
    type(current_platform).get_device_capability.cache_clear()
    selector._cached_get_attn_backend.cache_clear()
    is_gang = settings.topology.data_parallel_size > 1
    config = engine_config(settings, **({"data_parallel_rank": 1} if is_gang else {}))
    parallel = config.parallel_config
    model, cache, transfer = config.model_config, config.cache_config, config.kv_transfer_config
    with set_current_vllm_config(config):
        backend = selector.get_attn_backend(
            model.get_head_size(),
            model.dtype,
            cache.cache_dtype,
            use_mla=model.use_mla,
            use_sparse=hasattr(model.hf_text_config, "index_topk"),
            num_heads=model.get_num_attention_heads(config.parallel_config),
        )
    cache.kv_cache_size_tokens = 1  # the engine core would report it
    return {
        "offload_tokens": cache_size(config).offload_tokens,
        "platform": current_platform.device_name,
        "capability": list(current_platform.get_device_capability()),
        "attention": backend.get_name(),
        "can_shard": backend.get_impl_cls().can_return_lse_for_decode,
        "gloo_timeout": parallel.cpu_distributed_timeout_seconds,
        "gpus": config.parallel_config.world_size,
        "dcp": config.parallel_config.decode_context_parallel_size,
        "utilization": cache.resolved_gpu_memory_utilization,
        "prefix_caching": cache.enable_prefix_caching,
        "policy": config.scheduler_config.policy,
        "scheduler": config.scheduler_config.scheduler_cls.rpartition(".")[2],
        "gang": [
            parallel.data_parallel_size,
            "external" if parallel.data_parallel_external_lb else "internal",
            "experts" if parallel.enable_expert_parallel else "tensors",
        ],
        "kv_role": transfer and transfer.kv_role,
        "connector": transfer and [transfer.kv_connector, transfer.kv_load_failure_policy],
        "drafts": config.num_speculative_tokens,
    }


if __name__ == "__main__":
    pretend_to_have_gpus()
    results = {}
    for name, (gpu, args) in json.load(sys.stdin).items():
        try:
            settings = load_settings(args)
            results[name] = build(gpu, settings)
            if settings.prefill:
                results[name]["prefill"] = build(gpu, settings.for_prefill())
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path(sys.argv[1]).write_text(json.dumps(results))
