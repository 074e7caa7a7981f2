"""The sweep's chart of agents against latency and throughput."""

from collections import defaultdict
from pathlib import Path

from loadtest.agents.turn_log import FIRST_TOKEN_LIMIT_S
from loadtest.sweep.layouts import VLLM_LIGHT, nodes_of
from loadtest.sweep.report import MODELLED, Point, Results, is_modelled, label_of


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    series: dict[str, list[Point]] = defaultdict(list)
    # The chart is of one node, unless only layouts of two were run.
    per_node = {name: points for name, points in results.items() if nodes_of(name) <= 1}
    for name, points in (per_node or results).items():
        series[label_of(name)] += points
    figure = Figure(figsize=(12, 4), layout="constrained")
    latency, turns, left_out = figure.subplots(1, 3, sharex=True)
    panels = (
        (latency, "first_token_p90_s", "Time to first token, p90 (s)"),
        (turns, "turns_per_minute", "Turns per minute"),
        (left_out, "agents_left_out", f"Agents waiting over {FIRST_TOKEN_LIMIT_S} s"),
    )
    for axes, figure_name, title in panels:
        for index, (label, points) in enumerate(series.items()):
            agents = [point.service.agents for point in points]
            values = [getattr(point.service, figure_name) for point in points]
            colour, is_peer = f"C{index}", label == label_of(VLLM_LIGHT)
            # The peer has only two points, and a line would suggest what lies between them.
            axes.plot(agents, values, "s" if is_peer else "o-", color=colour, label=label)
            for point, x, y in zip(points, agents, values, strict=True):
                if not point.service.served:
                    axes.plot(x, y, "s" if is_peer else "o", color=colour, markerfacecolor="white")
                if point.cpu_bound:
                    axes.annotate(" *", (x, y), fontsize=13, color=colour)
        axes.set(title=title, xlabel="Coding agents")
        axes.grid(alpha=0.25)
    latency.set_yscale("log")
    latency.yaxis.set_major_formatter("{x:g}")
    latency.axhline(FIRST_TOKEN_LIMIT_S, color="grey", linestyle="--", linewidth=1)
    latency.set_xlim(left=0)
    turns.set_ylim(bottom=0)
    left_out.legend(loc="upper left")
    note = "Hollow: the agents are not served. *: the test machine was CPU-bound."
    figure.suptitle(f"{MODELLED}. {note}" if is_modelled(results) else note, fontsize=11)
    figure.savefig(path, dpi=110)
