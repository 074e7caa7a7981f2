"""Simulate agents against a config on modelled GPUs, and say how many it serves."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace

from app.cli.options import positive_integer
from app.config.document import load_config
from app.config.settings import Settings
from app.protocol.conversation import Json
from app.protocol.errors import ConfigError
from app.sizing.host_tier import TYPICAL_NODE_GIB
from app.sizing.service import FIRST_TOKEN_LIMIT_S, SERVED_TOKENS_PER_S, Service
from app.sizing.traces import BUILT_IN, load_traces

AGENT_PAUSE_S, PERSON_PAUSE_S = 60, 3_600
MAX_PAUSE_S = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a file, or a shipped config's name")
    add("--gpu", metavar="TYPE", help="default: H200 for INT4 weights, and B300 for FP4")
    add("--traces", metavar="FILE", default=BUILT_IN, help="default: generated traces")
    add(
        "--max-pause-s",
        type=float,
        metavar="S",
        help=f"longer pauses are cut to this: {AGENT_PAUSE_S}, or {PERSON_PAUSE_S} with --people",
    )
    add("--people", type=positive_integer, metavar="N", help="say how many nodes N people need")
    add("--agents", type=positive_integer, metavar="N", help="simulate only this number")
    add("--mixed", action="store_true", help="add forks, subagents and one-shot requests")
    add("--cache-tokens", type=positive_integer, metavar="N", help="as a ready server prints it")
    add("--gpus-per-node", type=positive_integer, default=8, metavar="N")
    add("--node-memory-gib", type=positive_integer, default=TYPICAL_NODE_GIB, metavar="N")
    add("--vllm-serve", action="store_true", help="model that, with the same engine arguments")
    add("--seed", type=int, default=0)
    add("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    from app.cli.size.curve import SPEEDS, Curve
    from app.cli.size.simulation import Simulation, Workload
    from app.cli.size.specs import as_vllm_serve, cluster_spec, layout_of

    settings, pause_s = load_config(arguments.config).settings, _max_pause_s(arguments)
    gpu = arguments.gpu or ("B300" if layout_of(settings).model.weight_format == "fp4" else "H200")
    if arguments.vllm_serve:  # it has only `args.engine`
        settings.host_cache, settings.disk_cache = False, None
    spec = cluster_spec(settings, gpu, arguments.node_memory_gib)
    if arguments.cache_tokens:
        spec = replace(spec, engine=replace(spec.engine, gpu_tokens=arguments.cache_tokens))
    if arguments.vllm_serve:
        if spec.ranks > 1 or spec.prefill:
            raise ConfigError("--vllm-serve models one replica, and neither a gang nor a split")
        spec = as_vllm_serve(spec)
    workload = Workload(load_traces(arguments.traces), pause_s, arguments.mixed, arguments.seed)
    longest = max(t.prompt_tokens + t.output_tokens for c in workload.traces for t in c.turns)
    if longest > spec.engine.gpu_tokens:
        raise ConfigError(f"the traces have a turn of {longest:,} tokens, which fits in no cache")

    def simulate(agents: int) -> Service:
        print(f"Simulating {agents} agents", file=sys.stderr, flush=True)
        return Simulation(spec, workload, agents).run()

    curve, counts = Curve(simulate), {}
    if arguments.agents:
        served = arguments.agents * curve.at(arguments.agents).is_served()
    else:
        counts = {speed: curve.most_agents(speed) for speed in SPEEDS}
        served = counts[SERVED_TOKENS_PER_S]
    results = {
        "model": settings.model,
        "gpu": gpu.upper(),
        "gpus": _gpus(settings),
        "gpu_cache_tokens": spec.engine.gpu_tokens,
        "host_cache_tokens": spec.engine.host_tokens,
        "max_pause_s": pause_s,
        "agents_served": served,
        "agents_by_tokens_per_s": counts,
        "points": [asdict(point) | {"served": point.is_served()} for point in curve.points],
    }
    if arguments.people and served:
        gpus = math.ceil(arguments.people / served) * _gpus(settings)
        results |= {"people": arguments.people, "nodes": math.ceil(gpus / arguments.gpus_per_node)}
    print(json.dumps(results, indent=2) if arguments.json else "\n".join(_lines(results)))
    return 0


def _max_pause_s(arguments: argparse.Namespace) -> float:
    if arguments.max_pause_s is None:
        return PERSON_PAUSE_S if arguments.people else AGENT_PAUSE_S
    if not 0 <= arguments.max_pause_s <= MAX_PAUSE_S:
        raise ConfigError(f"--max-pause-s must be between 0 and {MAX_PAUSE_S:,}")
    return arguments.max_pause_s


def _gpus(settings: Settings) -> int:
    prefill_gpus = settings.for_prefill().topology.gpus if settings.prefill else 0
    return settings.topology.gang_gpus + prefill_gpus


def _lines(results: Json) -> Iterator[str]:
    yield (
        "{model} on {gpus} {gpu}, with {gpu_cache_tokens:,} tokens of cache on a replica's GPUs "
        "and {host_cache_tokens:,} in host memory.\nPauses are cut to {max_pause_s:g} s.\n"
    ).format_map(results)
    yield "Agents  Turns/min  Tokens/s p50  First token p90  Cached  Left out  Served"
    for point in results["points"]:
        yield (
            "{agents:6}  {turns_per_minute:9.1f}  {tokens_per_s_p50:12.1f}  "
            "{first_token_p90_s:13.1f} s  {hit_rate:6.0%}  {agents_left_out:8}  "
        ).format_map(point) + ("yes" if point["served"] else "no")
    yield ""
    for speed, agents in results["agents_by_tokens_per_s"].items():
        yield f"At {speed} tokens/s: {agents} agents" + " (served)" * (speed == SERVED_TOKENS_PER_S)
    if "nodes" in results:
        yield "{people} people need {nodes} GPU nodes.".format_map(results)
    yield (
        f"Served: the median turn decodes at {SERVED_TOKENS_PER_S} tokens/s, the p90 first token "
        f"is within {FIRST_TOKEN_LIMIT_S} s, and nobody is left out.\nThese figures are modelled, "
        "not measured. `kimi-serve verify --report` compares the model with your GPUs."
    )
