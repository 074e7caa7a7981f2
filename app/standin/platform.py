"""A vLLM platform with no accelerator. The scheduler, prefix cache, grammar matcher and executors
around its workers are vLLM's own."""

import os
from typing import TYPE_CHECKING

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from app.standin import WORKER_VARIABLE, WORKERS

if TYPE_CHECKING:  # vllm.config imports the platform
    from vllm.config import VllmConfig


class CpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    ray_device_key = "GPU"  # a Ray node can be given GPUs that it does not have
    device_control_env_var = "KIMI_SERVE_VISIBLE_DEVICES"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        vllm_config.parallel_config.worker_cls = WORKERS[os.environ[WORKER_VARIABLE]]

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has kernels for CUDA only."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """No attention backend has a preference."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """The multi-process executors call this in their output thread."""

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """With none, NIXL's connector leaves the process's CPU affinity alone."""
        return []

    @classmethod
    def get_attn_backend_cls(cls, *_: object, **__: object) -> str:
        return "app.standin.replay.attention.NoAttention"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"
