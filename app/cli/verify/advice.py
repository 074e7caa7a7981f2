"""Which engine argument to change first when the model's answers are wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from app.protocol.conversation import Json


@dataclass(frozen=True)
class Suspect:
    argument: str
    safe_value: str
    is_on: Callable[[Any], object] = bool  # of its value, which is None if it is not set


# vLLM has had reports of gibberish from Kimi under decode context parallelism, and of NaN under
# load, so those paths come first.
_SHARDED = Suspect("decode_context_parallel_size", "1", lambda size: (size or 1) > 1)
_DRAFTS = Suspect("speculative_config", "null")
_FP8 = Suspect("kv_cache_dtype", "auto", lambda dtype: dtype not in (None, "auto"))
_BACKEND = Suspect("attention_backend", "null")
_GRAPHS = Suspect("enforce_eager", "true", lambda eager: not eager)
_ASYNC = Suspect("async_scheduling", "false", lambda is_async: is_async is not False)
_CACHING = Suspect("enable_prefix_caching", "false", lambda caching: caching is not False)
_OFFLOAD = Suspect("kv_offloading_size", "null", lambda _: True)
_ENCODER = Suspect("mm_encoder_tp_mode", "weights", lambda mode: mode == "data")

_KERNELS = (_SHARDED, _DRAFTS, _FP8, _BACKEND, _GRAPHS)
_SUSPECTS = {
    "vision": (_ENCODER, *_KERNELS),
    "coherence": _KERNELS,
    "recall": (_SHARDED, _FP8, _DRAFTS, _BACKEND, _GRAPHS),
    "cached-recall": (_SHARDED, _FP8, _DRAFTS, _CACHING),
    "concurrent-recall": (_SHARDED, _DRAFTS, _ASYNC, _GRAPHS),
    "host-recall": (_OFFLOAD,),
}


def first_to_try(check: str, is_garbled: bool, arguments: Json | None) -> str:
    """`arguments` are the server's, if they are known. Returns "" for a fault of another kind."""
    for suspect in _SUSPECTS.get(check, _KERNELS if is_garbled else ()):
        if arguments is None or suspect.is_on(arguments.get(suspect.argument)):
            return f"args.engine.{suspect.argument}: {suspect.safe_value}"
    return ""
