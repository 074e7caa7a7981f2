"""The settings of a server whose worker needs no GPU."""

from typing import Any

from app.config.settings import Settings
from app.kimi.families import FAMILIES
from app.protocol.conversation import Request
from app.protocol.errors import ConfigError, invalid
from app.protocol.messages import Generation
from app.sizing.hardware import offload_bytes
from app.standin import WORKER_VARIABLE
from app.standin.cpu_worker.options import Options
from app.standin.engine_args import standin_engine_args
from app.standin.small_model.family import SMOLLM2


class StandInSettings(Settings):
    needs_gpus = False
    notice = "This is NOT Kimi: a small model runs on the CPU in its place."

    @property
    def reserved_gpus(self) -> int:
        """None, unless it runs under vLLM's Ray executor, which asks Ray for them."""
        uses_ray = self.engine.get("distributed_executor_backend") == "ray"
        return self.topology.gpus if uses_ray else 0

    def engine_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return standin_engine_args(self, arguments)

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

    def worker_environment(self) -> dict[str, str]:
        return {WORKER_VARIABLE: self.worker}

    def nixl_environment(self, host: str) -> dict[str, str]:
        """Without GPUs, NIXL moves the blocks over TCP. A cluster on loopback stays there."""
        on_loopback = {"UCX_NET_DEVICES": "lo"} if host.startswith("127.") else {}
        return {"UCX_TLS": "tcp,self"} | on_loopback


FAMILIES[SMOLLM2.name] = SMOLLM2
