"""What the small model cannot run."""

from typing import Any

from app.protocol.conversation import Request
from app.protocol.errors import ConfigError, invalid
from app.protocol.messages import Generation
from app.sizing.hardware import offload_bytes
from app.standin.cpu_worker.options import Options
from app.standin.settings import StandInSettings


class SmallModelSettings(StandInSettings):
    notice = "This is NOT Kimi: a small model runs on the CPU in its place."

    def worker_arguments(self, options: Options) -> dict[str, Any]:
        if offload_bytes(options.engine):
            raise ConfigError(
                "args.engine asks for KV offload, which needs the gpu or replay worker"
            )
        if self.prefill or self.topology.is_gang:
            raise ConfigError("args.prefill and data_parallel_size need the gpu or replay worker")
        return options.engine

    def adapt_generation(self, request: Request, constraints: Any, generation: Generation) -> None:
        if request.other_fields.get("replay") is not None:
            raise invalid("replay", "only a server with the replay worker takes this field")
