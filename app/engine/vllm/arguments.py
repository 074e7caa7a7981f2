"""Settings to vLLM's configuration."""

import dataclasses
import json
import os
import tempfile
import typing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from app.config.model import OUR_KEY
from app.config.settings import Settings, unknown_key
from app.kimi.vocabulary import load_vocabulary
from app.protocol.errors import ConfigError
from app.standin import WORKER_VARIABLE

_SET_BY_US = {
    "model": "set args.model",
    "served_model_name": "set args.served_model_name",
    "scheduler_cls": "this server needs its own",
    "reasoning_parser": "the Parser deployment does that",
    "tool_call_parser": "the Parser deployment does that",
    "enable_auto_tool_choice": "tool calls are always on",
    "disable_log_stats": "autoscaling and health checks need the statistics",
    "data_parallel_size": "add Engine replicas",
}


def engine_arguments(settings: Settings) -> Any:
    """vLLM's `AsyncEngineArgs`. Call this before anything else imports vLLM: the choice of
    platform is made once."""
    if settings.worker != "gpu":
        os.environ[WORKER_VARIABLE] = settings.worker
    from vllm.engine.arg_utils import AsyncEngineArgs

    types = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
    given = {}
    for key, value in _recomputing_failed_loads(settings.engine).items():
        if key in _SET_BY_US:
            raise ConfigError(f"args.engine.{key} cannot be set: {_SET_BY_US[key]}")
        if key not in types:
            raise ConfigError(unknown_key(key, types, "args.engine"))
        given[key] = _converted(key, value, types[key])

    defaults: dict[str, Any] = {
        "model": _replay_model(settings) if settings.worker == "replay" else settings.model,
        "served_model_name": settings.model_name,
        "max_num_seqs": settings.max_running_requests,
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",
        "generation_config": "vllm",  # the Renderer fills in the family's defaults
    }
    if settings.reserved_gpus:
        defaults["distributed_executor_backend"] = "ray"
    if settings.worker != "gpu":
        defaults |= {"skip_tokenizer_init": True, "enforce_eager": True}
    ours = {
        "vocabulary": settings.vocabulary_source,
        "family": settings.family,
        "step_ms": settings.replay_step_ms,
    }
    given["additional_config"] = given.get("additional_config", {}) | {OUR_KEY: ours}
    return AsyncEngineArgs(**defaults | given)


def engine_config(settings: Settings) -> Any:
    """vLLM's `VllmConfig`. Inside a replica, it records the replica's placement group."""
    arguments = engine_arguments(settings)
    from vllm.usage.usage_lib import UsageContext

    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    scheduler = (
        "AsyncKimiScheduler" if config.scheduler_config.async_scheduling else "KimiScheduler"
    )
    config.scheduler_config.scheduler_cls = f"app.engine.vllm.scheduler.{scheduler}"
    parallel = config.parallel_config
    if settings.worker != "gpu" and parallel.ray_runtime_env:  # its actors choose a platform too
        parallel.ray_runtime_env.setdefault("env_vars", {})[WORKER_VARIABLE] = settings.worker
    return config


def _recomputing_failed_loads(engine: dict[str, Any]) -> dict[str, Any]:
    """By default vLLM fails a request whose offloaded KV cache cannot be loaded."""
    transfer = engine.get("kv_transfer_config") or {}
    if not isinstance(transfer, dict) or not (transfer or engine.get("kv_offloading_size")):
        return engine
    return engine | {"kv_transfer_config": {"kv_load_failure_policy": "recompute"} | transfer}


def _converted(key: str, value: Any, annotation: Any) -> Any:
    """vLLM checks types only on its command line, and converts only some nested settings."""
    options = typing.get_args(annotation) or (annotation,)
    try:
        if isinstance(value, dict):
            nested: Any = next(filter(dataclasses.is_dataclass, options), None)
            return TypeAdapter(nested).validate_python(value) if nested else value
        if annotation in (int, float, bool) or set(options) <= {int, float, bool, type(None)}:
            return TypeAdapter(annotation).validate_python(value, strict=True)
        if typing.get_origin(annotation) is typing.Literal:
            return TypeAdapter(annotation).validate_python(value)
    except ValueError as error:
        problem: Any = error.errors()[0] if hasattr(error, "errors") else {"loc": (), "msg": error}
        place = ".".join(map(str, ("args.engine", key, *problem["loc"])))
        raise ConfigError(f"{place}: {problem['msg']}") from None
    return value


def _replay_model(settings: Settings) -> str:
    """A model folder with no weights: vLLM reads only its shape."""
    size = len(load_vocabulary(settings.vocabulary_source, settings.model_family).pieces)
    folder = Path(tempfile.gettempdir()) / f"kimi-serve-replay-{os.getuid()}-{size}"
    folder.mkdir(exist_ok=True)
    shape = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": 1024,
        "num_attention_heads": 64,
        "num_hidden_layers": 64,
        "max_position_embeddings": 1 << 20,
        "eos_token_id": None,
    }
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
        json.dump(shape, draft)
    os.replace(draft.name, folder / "config.json")  # other replicas may be reading it
    return str(folder)
