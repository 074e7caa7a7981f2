"""A chart of agents against speed, latency and throughput."""

from collections.abc import Mapping
from pathlib import Path

from app.sizing.service import FIRST_TOKEN_LIMIT_S, SERVED_TOKENS_PER_S, Service


def draw_chart(curves: Mapping[str, list[Service]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    speed, latency, turns = figure.subplots(1, 3, sharex=True)
    panels = (
        (speed, "tokens_per_s_p50", "Tokens/s of the median turn"),
        (latency, "first_token_p90_s", "Time to first token, p90 (s)"),
        (turns, "turns_per_minute", "Turns per minute"),
    )
    for axes, name, title in panels:
        for label, points in curves.items():
            values = [getattr(point, name) for point in points]
            axes.plot([point.agents for point in points], values, "o-", label=label)
        axes.set(title=title, xlabel="Coding agents")
        axes.grid(alpha=0.25)
    for axes, limit in ((speed, SERVED_TOKENS_PER_S), (latency, FIRST_TOKEN_LIMIT_S)):
        axes.axhline(limit, color="grey", linestyle="--", linewidth=1)
    latency.set_yscale("log")
    latency.yaxis.set_major_formatter("{x:g}")
    speed.set(xlim=(0, None), ylim=(0, None))
    turns.set_ylim(bottom=0)
    speed.legend()
    figure.savefig(path, dpi=110)
