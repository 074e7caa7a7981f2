"""Figures that were measured in several rounds: their medians, and the ratio of two servers'."""

from statistics import median

from app.protocol.conversation import Json

Results = dict[str, Json]  # by server, then by workload
Row = tuple[str, str]  # a server and a workload
ROUNDS = "rounds"  # beside a server's workloads: each round's own figures, by workload


def add_round(server: Json, workload: str, figures: Json) -> None:
    rounds = server.setdefault(ROUNDS, {}).setdefault(workload, [])
    rounds.append(figures)
    server[workload] = _medians(rounds)


def ratio(results: Results, figure: str, row: Row, peer: Row) -> float:
    """The median of each round's ratio, or the ratio of the medians if their numbers of rounds
    differ. Only servers of one lineup ran their rounds side by side."""
    own, other = (
        [figures[figure] for figures in results[server][ROUNDS][workload]]
        for server, workload in (row, peer)
    )
    if len(own) != len(other):
        return median(own) / median(other)
    return median(a / b for a, b in zip(own, other, strict=True))


def _medians(rounds: list[Json]) -> Json:
    """A process that a round did not have used no CPU in it."""
    every_figure = {key: value for figures in rounds for key, value in figures.items()}
    return {
        key: _medians([figures[key] for figures in rounds])
        if isinstance(value, dict)
        else median(figures.get(key, 0.0) for figures in rounds)
        for key, value in every_figure.items()
    }
