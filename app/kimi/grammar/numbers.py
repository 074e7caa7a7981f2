"""Rules for JSON numbers within bounds, compared with the bounds digit by digit."""

import math
from collections.abc import Iterator
from decimal import Decimal

from app.kimi.grammar.rules import Ref, Rules, Symbols
from app.schema.normalize import Bound

_FRACTION = '("." [0-9]+)?'
_ZERO: Bound = (Decimal(0), False)
_EXPONENTS = range(-30, 31)


def number_rule(rules: Rules, whole: bool, low: Bound | None, high: Bound | None) -> Ref:
    if whole:
        low = low and (Decimal(math.floor(low[0]) + 1 if low[1] else math.ceil(low[0])), False)
        high = high and (Decimal(math.ceil(high[0]) - 1 if high[1] else math.floor(high[0])), False)

    def build() -> Iterator[Symbols]:
        if low is None and high is None:
            tail = "" if whole else f" {_FRACTION} ([eE] [+-]? [0-9] [0-9]? [0-9]?)?"
            yield [f'"-"? ("0" | [1-9] [0-9]*){tail}']
            return
        yield from _Magnitudes(rules, whole, max(low or _ZERO, _ZERO), high).alternatives()
        smallest = max(_negated(high) or _ZERO, (Decimal(0), True))
        for symbols in _Magnitudes(rules, whole, smallest, _negated(low)).alternatives():
            yield ['"-"', *symbols]

    return rules.rule(("number", whole, low, high), build)


def _negated(bound: Bound | None) -> Bound | None:
    return bound and (bound[0].copy_negate(), bound[1])


class _Magnitudes:
    """Unsigned numbers from `low` to `high`."""

    def __init__(self, rules: Rules, whole: bool, low: Bound, high: Bound | None) -> None:
        self._rules, self._whole, self._low, self._high = rules, whole, low, high

    def alternatives(self) -> Iterator[Symbols]:
        low, high = self._low, self._high
        if high and high[0] < low[0]:
            return
        shortest, longest = _width(low), high and _width(high)
        yield [self._digits(shortest, 0, low, high if longest == shortest else None)]
        if longest and longest > shortest:
            yield [self._digits(longest, 0, None, high)]
        if not longest or longest > shortest + 1:
            count = f"{{{shortest},{longest - 2 if longest else ''}}}"
            yield [f"[1-9] [0-9]{count}", *([] if self._whole else [_FRACTION])]
        decades = [e for e in _EXPONENTS if self._holds_decade(e)]
        if decades and not self._whole:
            spelled = (
                f'"{"-" if e < 0 else "+"}"{"" if e < 0 else "?"} "0"? "{abs(e)}"' for e in decades
            )
            yield [f"[1-9] {_FRACTION} [eE] ({' | '.join(spelled)})"]

    def _holds_decade(self, exponent: int) -> bool:
        start = Decimal(10) ** exponent
        return (start, False) >= self._low and (not self._high or start * 10 <= self._high[0])

    def _digits(self, width: int, place: int, low: Bound | None, high: Bound | None) -> Ref:
        """The rest of a number with `width` whole digits. A bound is given only while the digits
        so far equal its own."""
        lows, highs = _significant(low), _significant(high)
        place = min(place, max(width + 1, len(lows), len(highs)))

        def build() -> Iterator[Symbols]:
            if place >= width:
                under = low and (low[1] or len(lows) > place)
                over = high and high[1] and len(highs) <= place
                if not (under or over):
                    yield []
                if self._whole:
                    return
            first = int(lows[place : place + 1] or 0) if low else int(place == 0 and width > 1)
            last = int(highs[place : place + 1] or 0) if high else 9
            groups: dict[Ref, str] = {}
            for digit in range(first, last + 1):
                rest = self._digits(
                    width,
                    place + 1,
                    low if digit == first else None,
                    high if digit == last else None,
                )
                groups[rest] = groups.get(rest, "") + str(digit)
            for rest, digits in groups.items():
                yield [*(['"."'] if place == width else []), f"[{digits}]", rest]

        return self._rules.rule(("digits", self._whole, width, place, low, high), build)


def _width(bound: Bound) -> int:
    return max(1, bound[0].adjusted() + 1) if bound[0] else 1


def _significant(bound: Bound | None) -> str:
    return f"{bound[0].copy_abs():f}".replace(".", "").rstrip("0") if bound else ""
