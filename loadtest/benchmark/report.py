"""The benchmark's tables."""

from app.protocol.conversation import Json
from loadtest.benchmark.measure import FIRST_USE_TIMEOUT_S, STREAMS
from loadtest.benchmark.rounds import Results, Row, ratio
from loadtest.harness.tables import print_table

OURS, NO_GRAMMAR = "ours", "ours, no grammar"
VLLM, VLLM_GRAMMAR, RUST = "vllm serve", "vllm serve, with its grammar", "rust"
CHECKOUT = "checkout "  # and its folder
_STREAM_WORKLOADS = {"streams": "", "messages": ", /v1/messages", "responses": ", /v1/responses"}
_LONG_WORKLOADS = {
    "long history": "",
    "long history, messages": ", /v1/messages",
    "long history, responses": ", /v1/responses",
    "long history, chained": ", previous_response_id",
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
    others = [name for name in results if name.startswith(CHECKOUT)] if OURS in results else []
    print_table(
        ["Our CPU, relative to", "Workload", "Median of the rounds' ratios"],
        (
            [name, workload, ratio(results, "cpu", (OURS, workload), (name, workload))]
            for name in others
            for workload in (*_STREAM_WORKLOADS, *_LONG_WORKLOADS)
            if workload in results[name]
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
