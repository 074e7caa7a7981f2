"""Printing a server's text in columns."""

from collections.abc import Iterable, Sequence


def printable(value: object) -> str:
    """A caller chose some of this text, and it must not drive the terminal."""
    text = "-" if value in (None, "") else f"{value:,}" if isinstance(value, int) else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(heading), *([printable(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
