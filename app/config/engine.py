"""The keys of `args` that only the Engine and the Prefill deployment read."""

from pydantic import Field

from app.config.model import ModelSettings
from app.config.prefill import PrefillSettings
from app.config.topology import Topology, positive_integer

DEFAULT_MAX_NUM_SEQS = 256


class EngineSettings(ModelSettings):
    stream_interval_ms: float = Field(65, ge=0, le=2_000)
    max_waiting_requests: int = Field(64, ge=0)
    stall_timeout_s: float = Field(330, gt=0)
    admit_by_conversation: bool = True
    target_tokens_per_s: float = Field(30, ge=0)
    load_timeout_s: float = Field(4 * 3_600, gt=0)
    prefill: PrefillSettings | None = None

    @property
    def topology(self) -> Topology:
        return Topology.from_engine_args(self.engine)

    @property
    def reserved_gpus(self) -> int:
        """The GPUs that Ray sets aside for one replica."""
        return self.topology.gpus

    @property
    def max_running_requests(self) -> int:
        return positive_integer(self.engine, "max_num_seqs", DEFAULT_MAX_NUM_SEQS)
