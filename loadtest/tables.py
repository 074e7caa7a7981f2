"""Markdown tables of results, and targets to check them against."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Limit(StrEnum):
    MIN = "at least"
    MAX = "at most"


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    limit: Limit
    bound: float

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.limit is Limit.MIN else self.value <= self.bound


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints nothing if there are no rows."""
    if lines := list(map(format_row, rows)):
        print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", *lines, sep="\n")


def format_row(row: Sequence[object]) -> str:
    return f"| {' | '.join(map(_cell, row))} |"


def print_targets(targets: Iterable[Target]) -> None:
    rows = ([t.name, t.value, f"{t.limit} {t.bound:g}", "yes" if t.met else "NO"] for t in targets)
    print_table(["Target", "Result", "Must be", "Met"], rows)


def _cell(value: object) -> str:
    return f"{value:,.{2 if value < 10 else 0}f}" if isinstance(value, float) else str(value)
