"""Validate a config, and estimate the hardware that it needs and the agents that it holds."""

import argparse
import math
import os
from collections.abc import Iterator

from app.cli import capacity
from app.cli.options import positive_integer
from app.config.document import load_config
from app.config.hardware import MODELS, Layout, gpu_memory_gib
from app.config.settings import Settings
from app.config.step_time import GPU_SPEEDS, StepTime
from app.protocol.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or a shipped config's name")
    parser.add_argument("--gpu", metavar="TYPE", help="such as H200, or its memory in GiB")
    parser.add_argument("--gpus-per-node", type=positive_integer, default=8, metavar="N")
    parser.add_argument(
        "--agents", type=positive_integer, metavar="N", help="say what N agents need; needs --gpu"
    )
    parser.add_argument(
        "--agent-tokens",
        type=positive_integer,
        default=capacity.AGENT_TOKENS,
        metavar="N",
        help="an agent's mean context; default %(default)s",
    )


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # it warns that this machine has no GPU
    from app.engine.vllm.arguments import checked_arguments
    from app.launch.validation import validate

    if arguments.gpu:
        gpu_memory_gib(arguments.gpu)
    elif arguments.agents:
        raise ConfigError("--agents needs --gpu")
    for settings in validate(load_config(arguments.config)):
        if problems := settings.ineffective_arguments:
            raise ConfigError("; ".join(problems))
        checked_arguments(settings)
        for line in _report(settings, arguments):
            print(line)
    print("The config is valid.")
    return 0


def _report(settings: Settings, arguments: argparse.Namespace) -> Iterator[str]:
    yield f"Model:    {settings.model} (family {settings.family})"
    if settings.worker != "gpu":
        yield f"Hardware: no GPU. The {settings.worker} worker is not Kimi."
    elif settings.family in MODELS:
        layout = Layout.of(settings.family, settings.model, settings.engine)
        yield from capacity.node_needs(layout, arguments.gpus_per_node)
        if faults := list(capacity.layout_faults(layout, arguments.gpus_per_node)):
            raise ConfigError("; ".join(faults))
        if arguments.gpu:
            yield from _estimates(settings, layout, arguments)
        else:
            yield "Cache:    give --gpu for its size, and for the number of agents that it holds"


def _estimates(settings: Settings, layout: Layout, arguments: argparse.Namespace) -> Iterator[str]:
    tokens = arguments.agent_tokens
    replica = capacity.Capacity(layout, gpu_memory_gib(arguments.gpu), tokens)
    yield from replica.report()
    if arguments.agents:
        if not replica.agents:
            raise ConfigError(f"the cache does not hold one agent of {tokens:,} tokens")
        replicas = math.ceil(arguments.agents / replica.agents)
        per_node = arguments.gpus_per_node / layout.topology.gpus
        nodes = math.ceil(replicas / (int(per_node) or per_node))
        yield f"Needed:   for {arguments.agents} agents, replicas: {replicas}; GPU nodes: {nodes}"
    if arguments.gpu.upper() in GPU_SPEEDS:
        time = StepTime.for_layout(settings, arguments.gpu)
        yield (
            f"Speed:    about {tokens / time.prefill_seconds(tokens):,.0f} tokens/s of prefill and "
            f"{1 / time.decode_seconds(1, tokens):.0f} of decode, for one such agent alone"
        )
    yield "These figures are modelled, not measured. They count agents by the cache alone; with a"
    yield "large cache, the GPUs' speed is the limit first (see docs/sizing.md)."
