"""Starts this product, `vllm serve` and its Rust front end in turn, and prints what each costs.

python -m loadtest.benchmark --checkpoint moonshotai/Kimi-K2.5
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from pathlib import Path

from app.kimi.families import FAMILIES
from app.kimi.vocabulary import Vocabulary, load_vocabulary
from loadtest import measure
from loadtest.apis import Api
from loadtest.benchmark_report import NO_GRAMMAR, OURS, RUST, VLLM, VLLM_GRAMMAR, Results, report
from loadtest.grammar_cost import grammar_cost
from loadtest.neighbours import neighbours
from loadtest.parser_cost import parser_cost
from loadtest.peers import Peer, add_checkpoint_option, text_model_folder
from loadtest.scripts import write_file_script
from loadtest.servers import Product, shipped_config
from loadtest.turns import Json

_DRAFTS: Json = {"engine": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}}
# Changes to the `args` of configs/replay.yaml.
OUR_VARIANTS: dict[str, Json] = {
    OURS: {},
    NO_GRAMMAR: {"enforce_schemas": False},
    "ours, 3 drafts": _DRAFTS,
    "ours, 3 drafts, no grammar": _DRAFTS | {"enforce_schemas": False},
    "ours, every step": {"stream_interval_ms": 0},
}
# Flags of `vllm serve`. Under `tool_choice: auto` it uses no grammar unless it is told to.
PEERS: dict[str, Json] = {
    VLLM: {},
    VLLM_GRAMMAR: {"tool_strict_level": "parameter"},
    "vllm serve, interval 3": {"stream_interval": 3},
    RUST: {},
    "rust, interval 3": {"stream_interval": 3},
}
ALIASES = {"ours, with the grammar": OURS}
PARSER, GRAMMAR = "parser", "grammar"


Workload = Callable[[measure.ScriptedServer], Coroutine[None, None, Json]]


def _workloads(server: str, vocabulary: Vocabulary) -> dict[str, Workload]:
    workloads: dict[str, Workload] = {"streams": measure.streams}
    if server in (OURS, VLLM, RUST):
        workloads |= {"first token": measure.first_token, "long history": measure.long_history}
    if server == OURS:
        for api in (Api.MESSAGES, Api.RESPONSES):
            workloads[api.value] = partial(measure.streams, api=api)
            workloads[f"long history, {api}"] = partial(measure.long_history, api=api)
    if server in (OURS, VLLM_GRAMMAR):
        workloads["first use"] = measure.first_use
    if server == OURS:
        workloads["neighbours"] = lambda subject: neighbours(subject.server.port, vocabulary)
    return workloads


def _measure(name: str, model: Path) -> Iterator[Json]:
    """Yields the results of one workload at a time."""
    if name in (PARSER, GRAMMAR):
        print(f"Measuring the {name}", file=sys.stderr)
        yield parser_cost(model) if name == PARSER else grammar_cost(str(model))
        return
    vocabulary = load_vocabulary(str(model), FAMILIES["k2.5"])
    script = write_file_script(vocabulary, thinking_tokens=200, file_tokens=270)
    config = shipped_config("replay", tokenizer=str(model), **OUR_VARIANTS.get(name, {}))
    with Product() if name in OUR_VARIANTS else Peer(rust=name.startswith(RUST)) as server:
        if isinstance(server, Peer):
            server.play(script)
            server.start(config, model, **PEERS[name])
        else:
            server.start(config)
        subject = measure.ScriptedServer(server, script, script_in_request=name in OUR_VARIANTS)
        for title, workload in _workloads(name, vocabulary).items():
            print(f"{time.strftime('%X')} Measuring {name}: {title}", file=sys.stderr)
            yield {title: asyncio.run(workload(subject))}


def main() -> None:
    names = [*OUR_VARIANTS, *PEERS, PARSER, GRAMMAR]
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_option(parser)
    parser.add_argument(
        "--only", action="append", choices=[*names, *ALIASES], help="may be repeated"
    )
    parser.add_argument("--json", type=Path, help="also write every figure here, by process")
    options = parser.parse_args()
    results: Results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = text_model_folder(options.checkpoint, Path(folder))
        for name in options.only or names:
            for figures in _measure(ALIASES.get(name, name), model):
                results.setdefault(name, {}).update(figures)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))
    report({ALIASES.get(name, name): figures for name, figures in results.items()})


if __name__ == "__main__":
    main()
