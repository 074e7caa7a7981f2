"""Types of command-line options."""

import math
from argparse import ArgumentTypeError


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def ascending_counts(text: str) -> tuple[int, ...]:
    """Reads a list such as `8,16,32`."""
    counts = tuple(sorted({int(part) for part in text.split(",")}))
    if counts[0] < 1:
        raise ArgumentTypeError(f"{counts[0]} is not a number above 0")
    return counts
