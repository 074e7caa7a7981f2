"""Validate a config, and estimate the hardware that it needs."""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from app.cli import capacity
from app.cli.options import positive_integer
from app.config.settings import Settings, load_settings, unknown_key
from app.config.shipped import config_names, config_text
from app.engine.vllm.arguments import engine_arguments
from app.protocol.errors import ConfigError

IMPORT_PATH = "app.main:build"
DEFAULT_UTILIZATION = 0.92  # vLLM's
DEPLOYMENTS = ("Ingress", "Renderer", "Engine", "Parser")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or a shipped config's name")
    parser.add_argument("--gpu", metavar="TYPE", help="such as H200, or its memory in GiB")
    parser.add_argument("--gpus-per-node", type=positive_integer, default=8, metavar="N")


def run(arguments: argparse.Namespace) -> int:
    return check(arguments.config, arguments.gpu, arguments.gpus_per_node)


def check(config: str, gpu: str | None, gpus_per_node: int) -> int:
    memory_gib = capacity.gpu_memory_gib(gpu) if gpu else None
    settings = load_settings(_application(config).args)
    arguments = engine_arguments(settings)
    print(f"Model:    {settings.model} (family {settings.family})")
    if settings.worker != "gpu":
        print(f"Hardware: no GPU. The {settings.worker} worker is not Kimi.")
    elif model := capacity.MODELS.get(settings.family or ""):
        _check_layout(settings, model, gpus_per_node)
        if memory_gib:
            _check_fit(
                settings, model, memory_gib, arguments.gpu_memory_utilization or DEFAULT_UTILIZATION
            )
    print("The config is valid.")
    return 0


def _application(config: str) -> Any:
    from ray.serve.schema import DeploymentSchema, ServeApplicationSchema, ServeDeploySchema

    shipped = config in config_names() and not Path(config).is_file()
    try:
        document = yaml.safe_load(config_text(config) if shipped else Path(config).read_bytes())
        applications = ServeDeploySchema.model_validate(document).applications
    except OSError as error:
        raise ConfigError(f"cannot read {config}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{config} is not valid YAML: {error}") from None
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, e['loc'])) or 'the file'}: {e['msg']}" for e in error.errors()
        )
        raise ConfigError(f"{config} is not a Serve config: {'; '.join(problems)}") from None
    # Serve itself ignores a key that it does not know.
    _refuse_unknown(document, ServeDeploySchema.model_fields, "the config")
    for application in document["applications"]:
        _refuse_unknown(application, ServeApplicationSchema.model_fields, "the application")
        for deployment in application.get("deployments", ()):
            _refuse_unknown([deployment["name"]], DEPLOYMENTS, "deployments")
            _refuse_unknown(deployment, DeploymentSchema.model_fields, deployment["name"])
    for application in applications:
        if application.import_path == IMPORT_PATH:
            return application
    raise ConfigError(f"{config} has no application whose import_path is {IMPORT_PATH}")


def _refuse_unknown(keys: Any, known: Any, place: str) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(unknown_key(str(key), known, place))


def _check_layout(settings: Settings, model: capacity.Model, gpus_per_node: int) -> None:
    tensor, pipeline = (
        settings.topology.tensor_parallel_size,
        settings.topology.pipeline_parallel_size,
    )
    print(f"GPUs:     {settings.reserved_gpus} a replica (tensor {tensor} x pipeline {pipeline})")
    print(f"Nodes:    {math.ceil(settings.reserved_gpus / gpus_per_node)} a replica")
    print(f"Disk:     {math.ceil(model.weights_gb * 1.1)} GB, for {model.weights_gb} GB of weights")
    print("Memory:   700 GiB a GPU node is known to do, with 64 GiB of it shared; 8 GiB a CPU node")
    if faults := list(_faults(settings, model, gpus_per_node)):
        raise ConfigError("; ".join(faults))


def _faults(settings: Settings, model: capacity.Model, gpus_per_node: int) -> Iterator[str]:
    engine, tensor = settings.engine, settings.topology.tensor_parallel_size
    context_parallel = engine.get("decode_context_parallel_size", 1)
    if not engine.get("trust_remote_code"):
        yield "Kimi's checkpoints need their own code: set args.engine.trust_remote_code to true"
    if model.attention_heads and model.attention_heads % tensor:
        yield f"tensor_parallel_size must divide the {model.attention_heads} attention heads"
    if context_parallel < 1 or tensor % context_parallel:
        yield "decode_context_parallel_size must divide tensor_parallel_size"
    if tensor > gpus_per_node:
        yield (
            f"{tensor} tensor-parallel GPUs do not fit on one node: set tensor_parallel_size to "
            f"{gpus_per_node} and pipeline_parallel_size to "
            f"{math.ceil(settings.reserved_gpus / gpus_per_node)}"
        )
    if _context(settings, model) > model.context:
        yield f"the model's context is {model.context} tokens: lower max_model_len"
    if engine.get("language_model_only") and "mm_encoder_tp_mode" in engine:
        yield "set only one of mm_encoder_tp_mode and language_model_only"
    if not 0 < engine.get("gpu_memory_utilization", 1) <= 1:
        yield "gpu_memory_utilization must be above 0 and at most 1"


def _context(settings: Settings, model: capacity.Model) -> int:
    """-1 asks vLLM for the longest that fits."""
    context = settings.engine.get("max_model_len") or model.context
    if type(context) is not int:
        raise ConfigError("args.engine.max_model_len must be an integer")
    return context


def _check_fit(
    settings: Settings, model: capacity.Model, memory_gib: float, utilization: float
) -> None:
    gib = capacity.cache_gib(model, settings.reserved_gpus, memory_gib, utilization)
    if gib <= 0:
        if capacity.cache_gib(model, 1024, memory_gib, utilization) <= 0:
            raise ConfigError("the weights do not fit on any number of these GPUs: use larger ones")
        stages = next(
            stages
            for stages in itertools.count(settings.topology.pipeline_parallel_size)
            if capacity.cache_gib(
                model, stages * settings.topology.tensor_parallel_size, memory_gib, utilization
            )
            > 0
        )
        raise ConfigError(
            f"the weights do not fit: each GPU is {-gib:.0f} GiB short. Use larger GPUs, or raise "
            f"args.engine.pipeline_parallel_size to at least {stages}"
        )
    tokens, context = capacity.cache_tokens(model, settings, gib), _context(settings, model)
    print(f"Cache:    about {tokens:,} tokens ({gib:.0f} GiB a GPU, after the weights)")
    if tokens < context:
        raise ConfigError(
            f"one full context of {context:,} tokens does not fit in the cache. Lower "
            "max_model_len, set kv_cache_dtype to fp8, or raise decode_context_parallel_size"
        )
    if context > 0:
        print(
            f"Context:  {context:,} tokens fit, and {tokens - context:,} remain for other requests"
        )
