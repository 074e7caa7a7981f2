"""The platform under which vLLM's GPU worker takes CPU tensors."""

import importlib
from typing import TYPE_CHECKING, Any

from app.standin.platform import CpuPlatform

if TYPE_CHECKING:  # vllm.config imports the platform
    from vllm.config import VllmConfig

_ATTENTION = {
    "TRITON_MLA": "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend",
    "FLASH_ATTN_MLA": "app.standin.tiny.attention.FlashAttnMLA",
    "FLASHMLA": "app.standin.tiny.attention.FlashMLA",
}


class InterpretedPlatform(CpuPlatform):
    ray_device_key = "memory"  # a byte of it for each worker: any node has that
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        super().check_and_update_config(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.distributed_executor_backend == "ray":
            from app.standin.tiny.executor import RayExecutorWithoutGpus

            parallel.distributed_executor_backend = RayExecutorWithoutGpus

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM calls this in the engine core too, whose scheduler asks what offload can do."""
        importlib.import_module("app.standin.tiny.host_copies")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any = None, *_: object, **__: object) -> str:
        name = selected_backend.name if selected_backend else "FLASH_ATTN_MLA"
        if name not in _ATTENTION:
            raise ValueError(f"the tiny worker has no {name}; use one of {', '.join(_ATTENTION)}")
        return _ATTENTION[name]

    @classmethod
    def get_mla_prefill_backend_cls(cls, _: object) -> type:
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        return CPUSDPAMLAPrefillBackend

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """There is no generator but the CPU's."""

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> float:
        return 0
