"""Starts this product, `vllm serve` and its Rust front end in turn, and prints what each costs.

python -m loadtest.benchmark --checkpoint moonshotai/Kimi-K2.5
"""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

from app.kimi.families import FAMILIES
from app.kimi.vocabulary import load_vocabulary
from loadtest import measure
from loadtest.apis import Api
from loadtest.benchmark_report import NO_GRAMMAR, OURS, RUST, VLLM, VLLM_GRAMMAR, Results, report
from loadtest.neighbours import neighbours
from loadtest.parser_cost import parser_cost
from loadtest.peers import Peer, add_checkpoint_option, text_model_folder
from loadtest.scripts import write_file_script
from loadtest.servers import Product, shipped_config
from loadtest.turns import Json

# Changes to the `args` of configs/replay.yaml.
OUR_VARIANTS: dict[str, Json] = {
    OURS: {},
    NO_GRAMMAR: {"enforce_schemas": False},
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


async def _run_workloads(name: str, subject: measure.ScriptedServer, model: Path) -> Json:
    results = {"streams": await measure.streams(subject)}
    if name in (OURS, VLLM, RUST):
        results["first token"] = await measure.first_token(subject)
        results["long history"] = await measure.long_history(subject)
    if name == OURS:
        for api in (Api.MESSAGES, Api.RESPONSES):
            results[api] = await measure.streams(subject, api)
            results[f"long history, {api}"] = await measure.long_history(subject, api)
    if name in (OURS, VLLM_GRAMMAR):
        results["first use"] = await measure.first_use(subject)
    if name == OURS:
        vocabulary = load_vocabulary(str(model), FAMILIES["k2.5"])
        results["neighbours"] = await neighbours(subject.server.port, vocabulary)
    return results


def _measure(name: str, model: Path) -> Json:
    print(f"Measuring {name}", file=sys.stderr)
    if name == PARSER:
        return parser_cost(model)
    if name == GRAMMAR:
        from loadtest.grammar_cost import grammar_cost

        return grammar_cost(str(model))
    script = write_file_script(load_vocabulary(str(model), FAMILIES["k2.5"]), 200, 270)
    config = shipped_config("replay", tokenizer=str(model), **OUR_VARIANTS.get(name, {}))
    with Product() if name in OUR_VARIANTS else Peer(rust=name.startswith(RUST)) as server:
        if isinstance(server, Peer):
            server.play(script)
            server.start(config, model, **PEERS[name])
        else:
            server.start(config)
        subject = measure.ScriptedServer(server, script, script_in_request=name in OUR_VARIANTS)
        return asyncio.run(_run_workloads(name, subject, model))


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
            results[name] = _measure(ALIASES.get(name, name), model)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    report({ALIASES.get(name, name): figures for name, figures in results.items()})


if __name__ == "__main__":
    main()
