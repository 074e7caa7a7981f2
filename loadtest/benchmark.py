"""Starts this product, `vllm serve` and its Rust front end in turn, and prints what each costs.

python -m loadtest.benchmark --checkpoint moonshotai/Kimi-K2.5
"""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from app.kimi.families import FAMILIES
from app.kimi.vocabulary import load_vocabulary
from loadtest import measure
from loadtest.parser_cost import parser_cost
from loadtest.peers import Peer, text_model_folder
from loadtest.scripts import Script, write_file_script
from loadtest.servers import Product, shipped_config

Results = dict[str, dict[str, Any]]
# The peers use no grammar under `auto`, so ours is off wherever it is compared with them.
OURS: dict[str, dict[str, Any]] = {
    "ours": {"enforce_schemas": False},
    "ours, every step": {"enforce_schemas": False, "stream_interval_ms": 0},
    "ours, with the grammar": {},
}
PEERS = {
    "vllm serve": (False, 1),
    "vllm serve, interval 3": (False, 3),
    "rust": (True, 1),
    "rust, interval 3": (True, 3),
}
_ALL_WORKLOADS = ("ours", "vllm serve", "rust")


async def _workloads(name: str, target: measure.Target) -> dict[str, Any]:
    results = {"streams": await measure.streams(target)}
    if name in _ALL_WORKLOADS:
        results["first token"] = await measure.first_token(target)
        results["long history"] = await measure.long_history(target)
    if name == "ours":
        results |= {api: await measure.streams(target, api) for api in ("messages", "responses")}
    return results


def _measure(name: str, model: Path, script: Script) -> dict[str, Any]:
    print(f"Measuring {name}", file=sys.stderr)
    if name in OURS:
        with Product() as product:
            product.start(shipped_config("replay", tokenizer=str(model), **OURS[name]))
            return asyncio.run(_workloads(name, measure.Target(product, script, True)))
    with Peer() as peer:
        peer.start(model, script, *PEERS[name])
        return asyncio.run(_workloads(name, measure.Target(peer, script, False)))


def _print_table(title: str, columns: list[str], rows: list[list[Any]]) -> None:
    print(f"\n| {' | '.join([title, *columns])} |\n|{'---|' * (len(columns) + 1)}")
    for row in rows:
        cells = (f"{c:.{2 if c < 10 else 0}f}" if isinstance(c, float) else str(c) for c in row)
        print(f"| {' | '.join(cells)} |")


def report(results: Results) -> None:
    def ratio(value: float, peer: str, workload: str, key: str) -> float | str:
        return value / results[peer][workload][key] if peer in results else ""

    def having(workload: str) -> list[tuple[str, Any]]:
        return [(name, found[workload]) for name, found in results.items() if workload in found]

    streams = having("streams")
    streams += [
        (f"{name}, /v1/{api}", r) for api in ("messages", "responses") for name, r in having(api)
    ]
    _print_table(
        f"{measure.STREAMS} streams",
        [
            "µs a token",
            "of vllm serve",
            "events a token",
            "p99 gap, ms",
            "tokens/s",
            "engine core, µs a token",
        ],
        [
            [
                name,
                r["cpu"],
                ratio(r["cpu"], "vllm serve", "streams", "cpu"),
                r["events"],
                r["gap_p99_ms"],
                r["tokens_per_s"],
                r["engine_cpu"],
            ]
            for name, r in streams
        ],
    )
    _print_table(
        "Follow-up turns of 64,000 tokens",
        ["ms a request", "of rust"],
        [
            [name, r["cpu"], ratio(r["cpu"], "rust", "long history", "cpu")]
            for name, r in having("long history")
        ],
    )
    _print_table(
        "First token, idle server",
        ["ms", "of vllm serve"],
        [
            [name, r["ms"], ratio(r["ms"], "vllm serve", "first token", "ms")]
            for name, r in having("first token")
        ],
    )
    _print_table(
        "Parser alone, tokens in the call",
        ["ours, µs a token", "vLLM's", "ratio"],
        [
            [size, r["ours"], r["vllm"], r["ours"] / r["vllm"]]
            for size, r in results.get("parser", {}).items()
        ],
    )


def main() -> None:
    names = [*OURS, *PEERS, "parser"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checkpoint",
        default="moonshotai/Kimi-K2.5",
        help="a folder or hub name. No weights are read, but the peers run its tokenizer's code",
    )
    parser.add_argument("--only", action="append", choices=names, help="may be repeated")
    parser.add_argument("--json", type=Path, help="also write every figure here, by process")
    arguments = parser.parse_args()
    results: Results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = text_model_folder(arguments.checkpoint, Path(folder))
        script = write_file_script(load_vocabulary(str(model), FAMILIES["k2.5"]), 200, 270)
        for name in arguments.only or names:
            results[name] = (
                parser_cost(model) if name == "parser" else _measure(name, model, script)
            )
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    report(results)


if __name__ == "__main__":
    main()
