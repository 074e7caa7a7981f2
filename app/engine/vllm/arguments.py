"""Turns the settings into vLLM's configuration."""

import dataclasses
import typing
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from app.config.model import OUR_KEY
from app.config.settings import Settings, unknown_key
from app.engine.disk.setup import add_disk_tier
from app.protocol.errors import ConfigError
from app.util.quiet import quiet_warnings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Arguments = dict[str, Any]

SLOWEST_RANK_S = 7_200  # each node downloads and loads the weights at its own speed

_SET_BY_US = {
    "model": "set args.model",
    "served_model_name": "set args.served_model_name",
    "scheduler_cls": "this server needs its own",
    "reasoning_parser": "the Parser deployment does that",
    "tool_call_parser": "the Parser deployment does that",
    "enable_auto_tool_choice": "tool calls are always on",
    "disable_log_stats": "autoscaling and health checks need the statistics",
    # Only vLLM's HTTP front end reads these.
    "max_num_queued_reqs": "set args.max_waiting_requests",
    "max_num_queued_tokens": "set args.max_waiting_requests",
    "stream_interval": "set args.stream_interval_ms",
}
# A gang runs in vLLM's external load-balancing mode, with one replica per rank.
_SET_BY_THE_GANG = {
    "data_parallel_address", "data_parallel_backend", "data_parallel_external_lb",
    "data_parallel_hybrid_lb", "data_parallel_multi_port_external_lb", "data_parallel_rank",
    "data_parallel_rpc_port", "data_parallel_size_local", "data_parallel_start_rank",
    "enable_elastic_ep",
}  # fmt: skip


def plain_arguments(settings: Settings) -> Arguments:
    """`args.engine` over our defaults, as JSON values. A plugin's worker may select vLLM's
    platform, so call it before anything imports vLLM."""
    for key in settings.engine.keys() & _SET_BY_US.keys():
        raise ConfigError(f"args.engine.{key} cannot be set: {_SET_BY_US[key]}")
    if settings.topology.is_gang:
        for key in settings.engine.keys() & _SET_BY_THE_GANG:
            raise ConfigError(f"args.engine.{key} cannot be set: Serve places the ranks of a gang")
    arguments: Arguments = {
        "model": settings.model,
        "served_model_name": settings.model_name,
        "max_num_seqs": settings.max_running_requests,
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",  # among equals it is first come, first served
        "generation_config": "vllm",  # the Renderer fills in the family's defaults
        "distributed_timeout_seconds": SLOWEST_RANK_S,  # NCCL's
        "cpu_distributed_timeout_seconds": SLOWEST_RANK_S,  # Gloo's, over which a gang's ranks meet
    }
    if settings.reserved_gpus:
        arguments["distributed_executor_backend"] = "ray"
    elif settings.topology.is_gang:  # in a placement group, vLLM would choose Ray
        arguments["distributed_executor_backend"] = "uni" if settings.topology.gpus == 1 else "mp"
    arguments |= settings.engine
    if settings.tokenizer not in (None, settings.model) and "tokenizer" not in arguments:
        # That revision is args.tokenizer's, and vLLM reads the model's own tokenizer.
        arguments.pop("tokenizer_revision", None)
    transfer = arguments.get("kv_transfer_config") or {}
    if transfer or arguments.get("kv_offloading_size"):
        # By default vLLM fails a request whose KV cache cannot be loaded.
        arguments["kv_transfer_config"] = {"kv_load_failure_policy": "recompute"} | transfer
    ours = {"vocabulary": settings.vocabulary_source, "family": settings.family}
    arguments["additional_config"] = (arguments.get("additional_config") or {}) | {OUR_KEY: ours}
    return settings.engine_arguments(arguments)


def checked_arguments(settings: Settings) -> Arguments:
    """The keywords for `AsyncEngineArgs`, checked against its names and types. vLLM checks types
    only on its command line, and converts only some nested settings. No checkpoint is read."""
    arguments = plain_arguments(settings)
    from vllm.engine.arg_utils import AsyncEngineArgs

    _check_speculation(settings.engine.get("speculative_config") or {})
    return _converted_fields(arguments, AsyncEngineArgs, "args.engine")


def engine_config(settings: Settings, **rank_arguments: object) -> "VllmConfig":
    """Inside a replica, the result records the replica's placement group."""
    quiet_warnings()
    arguments: Arguments = checked_arguments(settings) | rank_arguments
    from huggingface_hub.errors import LocalEntryNotFoundError
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    from app.engine.vllm.images import make_room_for_any_image
    from app.engine.vllm.pins import pinned_revisions

    try:
        arguments |= pinned_revisions(arguments)
        config = AsyncEngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except LocalEntryNotFoundError as error:
        raise ConfigError(
            f"{settings.model} is not in the hub's cache, and the hub is out of reach. "
            "Download it first, or set args.model to a folder."
        ) from error
    except ValidationError as error:
        raise ConfigError(f"vLLM refuses args.engine: {error.errors()[0]['msg']}") from error
    make_room_for_any_image(config, settings.model_family)
    scheduler = (
        "AsyncKimiScheduler" if config.scheduler_config.async_scheduling else "KimiScheduler"
    )
    config.scheduler_config.scheduler_cls = f"app.engine.vllm.scheduler.{scheduler}"
    if settings.disk_cache:
        add_disk_tier(config, settings.disk_cache, settings.engine)
    parallel = config.parallel_config
    if runtime_env := parallel.ray_runtime_env:
        runtime_env["env_vars"] = settings.worker_environment() | runtime_env.get("env_vars", {})
    return config


def _check_speculation(speculation: Arguments) -> None:
    """vLLM checks these only after it has read the target model's config."""
    from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

    place = "args.engine.speculative_config"
    fields = {key.replace("-", "_"): value for key, value in speculation.items()}
    _converted_fields(fields, SpeculativeConfig, place)
    methods = typing.get_args(SpeculativeMethod)
    if (method := fields.get("method")) and method not in methods:
        load_general_plugins()  # a plugin may register another
        if method not in registered_speculative_methods():
            raise ConfigError(
                f"{place}.method: vLLM has no method {method!r}; Kimi's draft models use "
                "'eagle3' or 'dspark'"
            )


def _converted_fields(values: Arguments, config_class: Any, place: str) -> Arguments:
    types = {field.name: field.type for field in dataclasses.fields(config_class)}
    for key in values:
        if key not in types:
            raise ConfigError(unknown_key(key, types, place))
    return {key: _converted(value, types[key], f"{place}.{key}") for key, value in values.items()}


def _converted(value: object, annotation: Any, place: str) -> object:
    options = typing.get_args(annotation) or (annotation,)
    try:
        if isinstance(value, dict):
            nested: Any = next(filter(dataclasses.is_dataclass, options), None)
            return TypeAdapter(nested).validate_python(value) if nested else value
        if annotation in (int, float, bool) or set(options) <= {int, float, bool, type(None)}:
            return TypeAdapter(annotation).validate_python(value, strict=True)
        if typing.get_origin(annotation) is typing.Literal:
            return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        inner = ".".join(map(str, (place, *problem["loc"])))
        raise ConfigError(f"{inner}: {problem['msg']}") from None
    return value
