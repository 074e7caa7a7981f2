"""Terminals for JSON numbers within bounds, which are compared digit by digit.

llguidance's own ranges will not do: with a maximum of 99.99 they reject 99.9, they allow no
exponent, and they fail on the bounds of a 64-bit integer.
"""

import math
from collections.abc import Iterator
from decimal import Decimal

from app.kimi.grammar.rules import Rules, repetition
from app.schema.normalize import Bound

_FRACTION = r"(\.[0-9]+)?"
_ZERO = Bound(Decimal(0), exclusive=False)
_EXPONENTS = range(-30, 31)


def number_terminals(
    rules: Rules, integer: bool, low: Bound | None, high: Bound | None
) -> Iterator[str]:
    """Alternatives that together match the numbers in the range."""
    if low is None and high is None:
        rest = "" if integer else _FRACTION + "([eE][+-]?[0-9]{1,3})?"
        yield rules.terminal(f"/-?(0|[1-9][0-9]*){rest}/")
        return
    if integer:
        low, high = _first_integer(low), _negated(_first_integer(_negated(high)))
    for positive in _Magnitudes(rules, integer).between(max(low or _ZERO, _ZERO), high):
        yield rules.terminal(positive)
    smallest = max(_negated(high) or _ZERO, Bound(Decimal(0), exclusive=True))
    for magnitude in _Magnitudes(rules, integer).between(smallest, _negated(low)):
        yield rules.terminal(f'"-" {magnitude}')


def _first_integer(low: Bound | None) -> Bound | None:
    if low is None:
        return None
    first = math.floor(low.value) + 1 if low.exclusive else math.ceil(low.value)
    return Bound(Decimal(first), exclusive=False)


def _negated(bound: Bound | None) -> Bound | None:
    return None if bound is None else Bound(bound.value.copy_negate(), bound.exclusive)


class _Magnitudes:
    """Lark expressions for unsigned numbers. A number's width is its digits before the point."""

    def __init__(self, rules: Rules, integer: bool) -> None:
        self._rules, self._integer = rules, integer
        self._fraction = "" if integer else _FRACTION

    def between(self, low: Bound, high: Bound | None) -> Iterator[str]:
        if high is not None and high.value < low.value:
            return
        narrowest, widest = _width(low), None if high is None else _width(high)
        edges = [self._digits(narrowest, 0, low, high if widest == narrowest else None)]
        if widest is not None and widest > narrowest:
            edges.append(self._digits(widest, 0, None, high))
        yield from filter(None, edges)
        if widest is None or widest > narrowest + 1:
            count = repetition(narrowest, None if widest is None else widest - 2)
            yield f"/[1-9][0-9]{count}{self._fraction}/"
        if not self._integer and (exponents := "|".join(_exponents_within(low, high))):
            yield f"/[1-9]{_FRACTION}[eE]({exponents})/"

    def _digits(self, width: int, place: int, low: Bound | None, high: Bound | None) -> str | None:
        """The rest of a number from `place` on, or None if no rest fits. A bound is passed only
        while the digits so far equal its own."""
        low_digits, high_digits = _significant_digits(low), _significant_digits(high)
        if low is not None and not low.exclusive and place >= len(low_digits):
            low = None
        if low is None and high is None:
            return "/[0-9]*/" if place > width else f"/[0-9]{{{width - place}}}{self._fraction}/"
        if place > width and place >= max(len(low_digits), len(high_digits)):
            if high is None:
                return "/0*[1-9][0-9]*/"
            return None if low is not None or high.exclusive else "/0*/"

        options = []
        too_high = high is not None and high.exclusive and place >= len(high_digits)
        if place >= width and low is None and not too_high:
            options.append('""')
        if place < width or not self._integer:
            first = int(low_digits[place : place + 1] or 0) if low else int(place == 0 < width - 1)
            last = int(high_digits[place : place + 1] or 0) if high else 9
            groups: dict[tuple[Bound | None, Bound | None], str] = {}
            for digit in range(first, last + 1):
                bounds = low if digit == first else None, high if digit == last else None
                groups[bounds] = groups.get(bounds, "") + str(digit)
            point = r"\." if place == width else ""
            for bounds, digits in groups.items():
                if rest := self._digits(width, place + 1, *bounds):
                    options.append(f"/{point}[{digits}]/ {rest}")
        return self._rules.terminal(" | ".join(options)) if options else None


def _exponents_within(low: Bound, high: Bound | None) -> Iterator[str]:
    """The exponents for which every mantissa from 1 to 10 is in range."""
    for exponent in _EXPONENTS:
        start = Decimal(10) ** exponent
        if Bound(start, exclusive=False) >= low and (high is None or start * 10 <= high.value):
            yield f"-0?{-exponent}" if exponent < 0 else rf"\+?0?{exponent}"


def _width(bound: Bound) -> int:
    return max(1, bound.value.adjusted() + 1) if bound.value else 1


def _significant_digits(bound: Bound | None) -> str:
    return "" if bound is None else f"{bound.value.copy_abs():f}".replace(".", "").rstrip("0")
