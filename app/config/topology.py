"""How many GPUs an Engine replica takes, and how vLLM splits the model over them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from app.protocol.errors import ConfigError


@dataclass(frozen=True)
class Topology:
    """The fields are named after vLLM's engine arguments."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    prefill_context_parallel_size: int = 1
    decode_context_parallel_size: int = 1  # shards the KV cache over the tensor-parallel GPUs
    data_parallel_size: int = 1  # the replicas of one gang, each of which is a rank

    def __post_init__(self) -> None:
        ranks = self.tensor_parallel_size * self.prefill_context_parallel_size
        if ranks % self.decode_context_parallel_size:
            raise ConfigError(
                f"args.engine.decode_context_parallel_size is {self.decode_context_parallel_size}, "
                f"but must divide the {ranks} tensor-parallel GPUs: set it to {ranks}"
            )

    @classmethod
    def from_engine_args(cls, engine: Mapping[str, object]) -> Self:
        return cls(*(positive_integer(engine, field.name, 1) for field in fields(cls)))

    @property
    def gpus(self) -> int:
        """Of one replica: vLLM's world size."""
        return (
            self.tensor_parallel_size
            * self.pipeline_parallel_size
            * self.prefill_context_parallel_size
        )

    @property
    def is_gang(self) -> bool:
        return self.data_parallel_size > 1

    @property
    def gang_gpus(self) -> int:
        """The GPUs over which one copy of the experts is sharded."""
        return self.gpus * self.data_parallel_size


def positive_integer(engine: Mapping[str, object], key: str, default: int) -> int:
    value = engine.get(key, default)
    if type(value) is not int or value < 1:
        raise ConfigError(f"args.engine.{key} must be a positive integer, not {value!r}")
    return value
