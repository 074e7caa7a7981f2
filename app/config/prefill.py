"""`args.prefill`, which moves long prefills to a deployment of their own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field

from app.config.kv_transfer import NIXL, offload_bytes
from app.config.model import StrictModel
from app.protocol.errors import ConfigError

# The Engine fetches the Prefill's KV cache, so both need the same checkpoint and the same cache.
_SHARED_KEYS = ("revision", "tokenizer", "tokenizer_revision", "dtype", "kv_cache_dtype")


class PrefillSettings(StrictModel):
    engine: dict[str, Any] = {}  # replaces keys of `args.engine`; a null removes one
    min_tokens: int = Field(8_192, ge=1)
    max_open_requests: int = Field(16, ge=1)

    def engine_arguments(self, engine: Mapping[str, Any]) -> dict[str, Any]:
        """The Prefill's, given the Engine's."""
        own = {key: value for key, value in {**engine, **self.engine}.items() if value is not None}
        for key in _SHARED_KEYS:
            if own.get(key) != engine.get(key):
                raise ConfigError(f"args.prefill.engine.{key} must be the same as in args.engine")
        return own


def with_nixl(engine: Mapping[str, Any], role: str) -> dict[str, Any]:
    """The engine arguments, with the KV connector of one side of the split."""
    given = engine.get("kv_transfer_config") or {}
    if offload_bytes(engine) or given.get("kv_connector", NIXL) != NIXL:
        raise ConfigError(
            "args.engine asks for KV offload or for another kv_connector, but args.prefill needs "
            f"vLLM's {NIXL} alone"
        )
    return {**engine, "kv_transfer_config": given | {"kv_connector": NIXL, "kv_role": role}}


@contextlib.contextmanager
def blaming_prefill() -> Iterator[None]:
    """For checks of the Prefill's engine arguments, which are written for `args.engine`."""
    try:
        yield
    except ConfigError as error:
        message = str(error).replace("args.engine", "args.prefill.engine")
        raise ConfigError(message if "args.prefill" in message else f"Prefill: {message}") from None
