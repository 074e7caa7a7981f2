"""Measures this product, `vllm serve` and its Rust front end, and prints what each costs.

python -m loadtest.benchmark --checkpoint moonshotai/Kimi-K2.5

On a shared host, the same work takes up to twice the CPU time from one minute to another. So the
servers that are compared take turns, for several rounds.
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
from app.protocol.conversation import Json
from loadtest.benchmark import measure
from loadtest.benchmark.apis import ApiName
from loadtest.benchmark.lineup import OUR_VARIANTS, PEERS, Lineup, lineups
from loadtest.benchmark.neighbours import neighbours
from loadtest.benchmark.parser_cost import parser_cost
from loadtest.benchmark.peers import add_checkpoint_option, text_model_folder
from loadtest.benchmark.report import CHECKOUT, OURS, RUST, VLLM, VLLM_GRAMMAR, report
from loadtest.benchmark.rounds import Results, add_round
from loadtest.grammar_cost import grammar_cost

PARSER, GRAMMAR = "parser", "grammar"
SERVERS = [*OUR_VARIANTS, *PEERS]
WORKLOADS = ["streams", "messages", "responses", "long history", "long history, messages"]
WORKLOADS += [
    "long history, responses",
    "long history, chained",
    "first use",
    "first token",
    "neighbours",
]

Workload = Callable[[measure.ScriptedServer], Coroutine[None, None, Json]]


def _workloads(
    round_: int, vocabulary: Vocabulary, checkouts: list[str]
) -> Iterator[tuple[str, Workload, list[str]]]:
    """One round's workloads, each with its title and the servers that get it."""
    streams = partial(measure.streams, seed=round_)
    long_history = partial(measure.long_history, seed=round_)
    other_apis = ApiName.MESSAGES, ApiName.RESPONSES
    yield "streams", streams, [*SERVERS, *checkouts]
    for api in other_apis:
        yield api.value, partial(streams, api=api), [OURS]
    slow = [] if round_ else [VLLM]  # it takes minutes
    yield "long history", long_history, [OURS, RUST, *slow, *checkouts]
    for api in other_apis:
        yield f"long history, {api}", partial(long_history, api=api), [OURS]
    yield "long history, chained", partial(measure.chained_history, seed=round_), [OURS]
    yield "first use", partial(measure.first_use, seed=round_), [OURS, VLLM_GRAMMAR]
    if not round_:
        yield "first token", measure.first_token, [OURS, RUST, VLLM]
        yield "neighbours", lambda subject: neighbours(subject.server.port, vocabulary), [OURS]


def _take_turns(
    names: list[str], model: Path, rounds: int, titles: list[str] | None
) -> Iterator[tuple[str, str, Json]]:
    """Yields a server's name, a workload's title and its figures, one turn at a time."""
    checkouts = [name for name in names if name.startswith(CHECKOUT)]
    with Lineup(model) as lineup:
        lineup.start(names)
        for round_ in range(rounds):
            for title, workload, servers in _workloads(round_, lineup.vocabulary, checkouts):
                if titles and title not in titles:
                    continue
                for name in filter(servers.__contains__, names):
                    subject = lineup.server(name)
                    _say(f"{name}: {title}, round {round_ + 1} of {rounds}")
                    yield name, title, asyncio.run(workload(subject))


def _measure(
    names: list[str], model: Path, rounds: int, titles: list[str] | None
) -> Iterator[Results]:
    """Yields the results so far, after each measurement."""
    results: Results = {}
    for group in lineups([name for name in names if name not in (PARSER, GRAMMAR)]):
        turns = _take_turns(group, model, rounds if len(group) > 1 else 1, titles)
        for name, title, figures in turns:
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
    add = parser.add_argument
    add("--only", action="append", choices=everything, help="a server; may be repeated")
    add("--workload", action="append", choices=WORKLOADS, help="only this; may be repeated")
    add("--checkout", type=_checkout, help="also measure this checkout, which has its own .venv")
    add("--rounds", type=int, default=3, help="for the servers that take turns")
    add("--json", type=Path, help="also write every figure here, by process")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = (options.only or everything) + ([options.checkout] if options.checkout else [])
    results: Results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = options.checkpoint
        if not Path(model).is_dir() or set(names) & {*PEERS, PARSER}:
            model = text_model_folder(model, Path(folder))
        for results in _measure(names, Path(model).absolute(), options.rounds, options.workload):
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    report(results)


def _checkout(folder: str) -> str:
    if not Path(folder, ".venv", "bin", "serve").exists():
        raise argparse.ArgumentTypeError(f"{folder} has no .venv: run its ./install")
    return f"{CHECKOUT}{Path(folder).absolute()}"


if __name__ == "__main__":
    main()
