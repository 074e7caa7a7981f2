"""Measures this product, `vllm serve` and its Rust front end, and prints what each costs.

python -m loadtest.benchmark --checkpoint moonshotai/Kimi-K2.5

On a shared host, the same work takes up to twice the CPU time from one minute to another. So the
servers that a target compares take turns, for several rounds.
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

from app.kimi.vocabulary import Vocabulary
from loadtest import measure
from loadtest.apis import Api
from loadtest.benchmark_report import OURS, RUST, VLLM, VLLM_GRAMMAR, report
from loadtest.grammar_cost import grammar_cost
from loadtest.lineup import OUR_VARIANTS, PEERS, Lineup, lineups
from loadtest.neighbours import neighbours
from loadtest.parser_cost import parser_cost
from loadtest.peers import add_checkpoint_option, text_model_folder
from loadtest.rounds import Results, add_round
from loadtest.turns import Json

ALIASES = {"ours, with the grammar": OURS}
PARSER, GRAMMAR = "parser", "grammar"
SERVERS = [*OUR_VARIANTS, *PEERS]

Workload = Callable[[measure.ScriptedServer], Coroutine[None, None, Json]]


def _workloads(round_: int, vocabulary: Vocabulary) -> Iterator[tuple[str, Workload, list[str]]]:
    """One round's workloads, each with its title and the servers that get it."""
    streams = partial(measure.streams, seed=round_)
    long_history = partial(measure.long_history, seed=round_)
    other_apis = Api.MESSAGES, Api.RESPONSES
    yield "streams", streams, SERVERS
    for api in other_apis:
        yield api.value, partial(streams, api=api), [OURS]
    # `vllm serve` takes minutes for it, and no target needs that figure.
    yield "long history", long_history, [OURS, RUST] if round_ else [OURS, RUST, VLLM]
    for api in other_apis:
        yield f"long history, {api}", partial(long_history, api=api), [OURS]
    yield "first use", partial(measure.first_use, seed=round_), [OURS, VLLM_GRAMMAR]
    if not round_:
        yield "first token", measure.first_token, [OURS, RUST, VLLM]
        yield "neighbours", lambda subject: neighbours(subject.server.port, vocabulary), [OURS]


def _take_turns(names: list[str], model: Path, rounds: int) -> Iterator[tuple[str, str, Json]]:
    """Yields a server's name, a workload's title and its figures, one turn at a time."""
    with Lineup(model) as lineup:
        lineup.start(names)
        for round_ in range(rounds):
            for title, workload, servers in _workloads(round_, lineup.vocabulary):
                for name in filter(servers.__contains__, names):
                    subject = lineup.server(name)
                    _say(f"{name}: {title}, round {round_ + 1} of {rounds}")
                    yield name, title, asyncio.run(workload(subject))


def _measure(names: list[str], model: Path, rounds: int) -> Iterator[Results]:
    """Yields the results so far, after each measurement."""
    results: Results = {}
    for group in lineups([name for name in names if name in SERVERS]):
        for name, title, figures in _take_turns(group, model, rounds if len(group) > 1 else 1):
            add_round(results.setdefault(name, {}), title, figures)
            yield results
    for name in filter(names.__contains__, (PARSER, GRAMMAR)):
        _say(f"the {name}")
        results[name] = parser_cost(model) if name == PARSER else grammar_cost(str(model))
        yield results


def _say(what: str) -> None:
    print(f"{time.strftime('%X')} Measuring {what}", file=sys.stderr)


def main() -> None:
    everything = [*SERVERS, PARSER, GRAMMAR]
    parser = argparse.ArgumentParser(description=__doc__)
    add_checkpoint_option(parser)
    parser.add_argument(
        "--only", action="append", choices=[*everything, *ALIASES], help="may be repeated"
    )
    parser.add_argument("--rounds", type=int, default=3, help="for the servers that take turns")
    parser.add_argument("--json", type=Path, help="also write every figure here, by process")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    asked = {name: ALIASES.get(name, name) for name in options.only or everything}
    with tempfile.TemporaryDirectory() as folder:
        model = text_model_folder(options.checkpoint, Path(folder))
        for results in _measure(list(asked.values()), model, options.rounds):
            if options.json:
                saved = {given: results[name] for given, name in asked.items() if name in results}
                options.json.write_text(json.dumps(saved, indent=1))
    report({name: results[name] for name in asked.values()})


if __name__ == "__main__":
    main()
