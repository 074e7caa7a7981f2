"""The benchmark's tables and targets."""

from collections.abc import Iterator

from loadtest.measure import FIRST_USE_TIMEOUT_S, STREAMS
from loadtest.rounds import Results, Row, ratio
from loadtest.tables import Limit, Target, print_table, print_targets
from loadtest.turns import Json

OURS, NO_GRAMMAR = "ours", "ours, no grammar"
VLLM, VLLM_GRAMMAR, RUST = "vllm serve", "vllm serve, with its grammar", "rust"
_STREAM_WORKLOADS = {"streams": "", "messages": ", /v1/messages", "responses": ", /v1/responses"}
_LONG_WORKLOADS = {
    "long history": "",
    "long history, messages": ", /v1/messages",
    "long history, responses": ", /v1/responses",
}


def report(results: Results) -> None:
    def rows_of(workloads: dict[str, str]) -> list[tuple[str, Row, Json]]:
        return [
            (server + suffix, (server, workload), figures[workload])
            for server, figures in results.items()
            for workload, suffix in workloads.items()
            if workload in figures
        ]

    def relative(row: Row, figure: str, peer: str, workload: str) -> float | str:
        return ratio(results, figure, row, (peer, workload)) if peer in results else ""

    stream_columns = {
        "events": "Events per token",
        "gap_p99_ms": "p99 gap, ms",
        "tokens_per_s": "Tokens/s",
        "engine_cpu": "Engine core, µs per token",
    }
    print_table(
        [f"{STREAMS} streams", "µs per token", "Relative to vllm serve", *stream_columns.values()],
        (
            [name, r["cpu"], relative(row, "cpu", VLLM, "streams"), *map(r.get, stream_columns)]
            for name, row, r in rows_of(_STREAM_WORKLOADS)
        ),
    )
    print_table(
        ["Follow-up turns of 64,000 tokens", "CPU per request, ms", "Relative to rust"],
        (
            [name, r["cpu"], relative(row, "cpu", RUST, "long history")]
            for name, row, r in rows_of(_LONG_WORKLOADS)
        ),
    )
    print_table(
        ["Time to first token, idle server", "ms", "Relative to vllm serve"],
        (
            [name, r["ms"], relative(row, "ms", VLLM, "first token")]
            for name, row, r in rows_of({"first token": ""})
        ),
    )
    print_table(
        ["First use of new tools", "128 tools, s", "1,000 tools, s"],
        (
            [name, *(s if s < FIRST_USE_TIMEOUT_S else f"over {s:g}" for s in r.values())]
            for name, _, r in rows_of({"first use": ""})
        ),
    )
    print_table(
        ["Steady streams beside", "Share of their rate", "Longest gap, ms", "The load takes, s"],
        ([name, *r.values()] for name, r in results.get(OURS, {}).get("neighbours", {}).items()),
    )
    print_table(
        ["Parser alone, tokens in the call", "Ours, µs per token", "vLLM's", "Ratio"],
        (
            [size, r["ours"], r["vllm"], r["ours"] / r["vllm"]]
            for size, r in results.get("parser", {}).items()
        ),
    )
    print_table(["Grammar alone", "Result"], results.get("grammar", {}).items())
    print_targets(targets(results))


def targets(results: Results) -> Iterator[Target]:
    """Yields the targets that the measured servers are enough to check."""
    if "grammar" in results:
        name = "slowest schema, ms per token"
        yield Target(name, results["grammar"][name], Limit.MAX, 0.5)
    if OURS not in results:
        return
    ours = results[OURS]
    streams, plain = (OURS, "streams"), (NO_GRAMMAR, "streams")
    if NO_GRAMMAR in results:
        added = ratio(results, "engine_cpu", streams, plain) - 1
        yield Target("CPU that the grammar adds to the engine core's", added, Limit.MAX, 0.4)
        rate = ratio(results, "tokens_per_s", streams, plain)
        yield Target("token rate, relative to no grammar", rate, Limit.MIN, 0.9)
    if VLLM in results:
        cpu = ratio(results, "cpu", streams, (VLLM, "streams"))
        yield Target("CPU per token, relative to vllm serve", cpu, Limit.MAX, 0.25)
    yield Target("p99 gap between events, ms", ours["streams"]["gap_p99_ms"], Limit.MAX, 100)
    for workload, suffix in _LONG_WORKLOADS.items() if RUST in results else ():
        cpu = ratio(results, "cpu", (OURS, workload), (RUST, "long history"))
        yield Target(f"CPU per follow-up turn{suffix}, relative to rust", cpu, Limit.MAX, 1.3)
    yield Target("first use of 128 tools, s", ours["first use"]["128"], Limit.MAX, 0.3)
    yield Target("first use of 1,000 tools, s", ours["first use"]["1000"], Limit.MAX, 3)
    slowest = min(figures["rate_share"] for figures in ours["neighbours"].values())
    yield Target("steady streams' rate beside the worst heavy load", slowest, Limit.MIN, 0.8)
