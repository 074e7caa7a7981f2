"""vLLM's GPU worker, less what needs a device: its selection, memory pools and warm-up."""

import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own streams and events that do nothing

# isort: split
from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from app.standin.tiny.executor import wait_without_spinning
from app.standin.tiny.interpreter import tune_interpreter
from app.standin.tiny.kernels import replace_cuda_kernels


class InterpretedWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        config = self.vllm_config
        wait_without_spinning()
        replace_cuda_kernels()
        tune_interpreter(config.model_config.get_vocab_size())
        if config.kv_transfer_config and config.kv_transfer_config.kv_connector == "NixlConnector":
            from app.standin.replay.nixl import stop_busy_polling

            stop_busy_polling()
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            config, self.rank, self.distributed_init_method, self.local_rank, backend="gloo"
        )
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or 0

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)
