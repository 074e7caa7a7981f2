"""Validate a config, and estimate the hardware that it needs."""

import argparse
import os
from collections.abc import Iterator

from app.cli.options import positive_integer
from app.config.document import load_config
from app.config.prefill import blaming_prefill
from app.config.settings import Settings
from app.protocol.errors import ConfigError
from app.sizing import capacity
from app.sizing.hardware import MODELS, Layout, gpu_memory_gib
from app.sizing.step_time import StepTime, is_modelled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or a shipped config's name")
    parser.add_argument("--gpu", metavar="TYPE", help="such as H200, or its memory in GiB")
    parser.add_argument("--gpus-per-node", type=positive_integer, default=8, metavar="N")


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # it warns that this machine has no GPU
    from app.launch.validation import validate

    if arguments.gpu:
        gpu_memory_gib(arguments.gpu)
    for settings in validate(load_config(arguments.config)):
        for line in _report(settings, arguments):
            print(line)
    print("The config is valid.")
    return 0


def _report(settings: Settings, arguments: argparse.Namespace) -> Iterator[str]:
    from app.engine.vllm.arguments import checked_arguments

    is_sized = settings.needs_gpus and settings.family in MODELS
    checked_arguments(settings)
    yield f"Model:    {settings.model} (family {settings.family})"
    if not settings.needs_gpus:
        yield f"Hardware: no GPU. The {settings.worker} worker is not Kimi."
    if is_sized:
        yield from _hardware(settings, arguments)
        if arguments.gpu:
            yield from _speed(settings, arguments)
        else:
            yield "Cache:    give --gpu for its size"
    if settings.prefill:
        prefill = settings.for_prefill()
        with blaming_prefill():
            checked_arguments(prefill)
            if is_sized:
                yield "The Prefill deployment needs this too:"
                yield from _hardware(prefill, arguments)
                yield from _speed(prefill, arguments) if arguments.gpu else ()
    if is_sized and arguments.gpu:
        yield "These figures are modelled. `kimi-serve size` says how many agents it serves."


def _hardware(settings: Settings, arguments: argparse.Namespace) -> Iterator[str]:
    layout = _layout(settings)
    yield from capacity.node_needs(layout, arguments.gpus_per_node)
    if faults := list(capacity.layout_faults(layout, arguments.gpus_per_node)):
        raise ConfigError("; ".join(faults))
    if arguments.gpu:
        yield from capacity.cache_report(layout, gpu_memory_gib(arguments.gpu))


def _speed(settings: Settings, arguments: argparse.Namespace) -> Iterator[str]:
    if is_modelled(_layout(settings), arguments.gpu):
        time, tokens = StepTime.for_layout(settings, arguments.gpu), capacity.AGENT_TOKENS
        yield (
            f"Speed:    about {tokens / time.prefill_seconds(tokens):,.0f} tokens/s of prefill and "
            f"{1 / time.decode_seconds(1, tokens):.0f} of decode, for one agent alone"
        )


def _layout(settings: Settings) -> Layout:
    return Layout.of(settings.family, settings.model, settings.engine)
