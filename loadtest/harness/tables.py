"""Markdown tables of results."""

from collections.abc import Iterable, Sequence


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints nothing if there are no rows."""
    if lines := list(map(format_row, rows)):
        print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", *lines, sep="\n")


def format_row(row: Sequence[object]) -> str:
    return f"| {' | '.join(map(_cell, row))} |"


def _cell(value: object) -> str:
    return f"{value:,.{2 if value < 10 else 0}f}" if isinstance(value, float) else str(value)
