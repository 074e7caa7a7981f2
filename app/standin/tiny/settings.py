"""What `worker: tiny` changes in the settings."""

import os
from typing import Any

from app.config.model import HubRepository
from app.kimi.vocabulary import is_hub_name, load_vocabulary
from app.protocol.errors import ConfigError
from app.standin.settings import StandInSettings

_ARCHITECTURE_OF = ("k2.5", "k2.6", "k2.7")


class TinySettings(StandInSettings):
    notice = "This is NOT Kimi: its architecture runs on the CPU, with tiny random weights."

    @property
    def reserved_gpus(self) -> int:
        """None: `tiny/executor.py` places the workers without any."""
        return 0

    @property
    def hub_repositories(self) -> list[HubRepository]:
        """The checkpoint is made here, so only the vocabulary is read."""
        name = self.tokenizer or self.model
        return [HubRepository(name, self.tokenizer_revision, False)] if is_hub_name(name) else []

    def worker_environment(self) -> dict[str, str]:
        """Triton and PyTorch read these when they are imported."""
        interpreted = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
        return super().worker_environment() | interpreted

    def engine_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        from app.standin.tiny.checkpoint import DRAFT, checkpoint_for

        if self.family not in _ARCHITECTURE_OF:
            raise ConfigError(
                f"args.family is {self.family!r}, but the tiny worker has the architecture of "
                + ", ".join(_ARCHITECTURE_OF)
            )
        os.environ.update(self.worker_environment())
        folder = checkpoint_for(load_vocabulary(self.vocabulary_source, self.model_family))
        defaults = {"kv_cache_memory_bytes": 32 << 20, "block_size": 16}
        ours: dict[str, Any] = {"model": str(folder), "dtype": "float32", "enforce_eager": True}
        if speculation := arguments.get("speculative_config"):
            ours["speculative_config"] = speculation | {"model": str(folder / DRAFT)}
        if self.prefill:
            ours["kv_transfer_config"] = arguments["kv_transfer_config"] | {
                "kv_buffer_device": "cpu",
                "kv_connector_extra_config": {"num_threads": 0},
            }
        return defaults | arguments | ours
