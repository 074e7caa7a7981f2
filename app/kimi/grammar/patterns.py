"""A schema's `pattern` as rules, one for each state of its automaton."""

import re
import warnings
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from app.kimi.grammar.rules import Ref, Symbols
from app.kimi.grammar.strings import LAST, Ranges, Strings, complement

MAX_LENGTH = 2_000
MAX_COST = 1_500  # a state that takes most characters costs as much as 20 narrow ones
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "SPACE": ((9, 13), (32, 32)),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
}


class Unsupported(Exception):
    """The pattern is invalid, too large, or uses look-around or back-references."""


def pattern_rule(strings: Strings, pattern: str) -> tuple[Ref, int, float]:
    """The rule, and the least and the most characters that it matches."""
    if len(pattern) > MAX_LENGTH:
        raise Unsupported
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(pattern)
        if parsed.state.flags & ~re.UNICODE:
            raise Unsupported
        automaton = _Automaton(strings, pattern)
        start = automaton.sequence(parsed, strings.sized(), head=True, tail=True)
    except (re.error, RecursionError, OverflowError, ValueError):
        raise Unsupported from None
    least, most = parsed.getwidth()
    if not automaton.anchored:
        start = automaton.after_anything(start)
    closed = automaton.anchored and str(parsed[-1][1]) == "AT_END"
    return start, least, most if closed and most < _parser.MAXREPEAT - 1 else float("inf")


class _Automaton:
    """Built from the end: each method returns the state that matches its part and then `rest`."""

    def __init__(self, strings: Strings, pattern: str) -> None:
        self._strings, self._pattern = strings, pattern
        self._states = self._cost = 0
        self.anchored = False

    def _state(self, alternatives: list[Symbols], cost: int = 1) -> Ref:
        self._states += 1
        self._cost += cost
        if self._cost > MAX_COST:
            raise Unsupported
        return self._strings.rule((self._pattern, self._states), lambda: alternatives)

    def after_anything(self, rest: Ref) -> Ref:
        alternatives: list[Symbols] = [[rest]]
        loop = self._state(alternatives)
        alternatives += self._strings.char(((0, LAST),), loop)
        return loop

    def sequence(self, items: Any, rest: Ref, head: bool = False, tail: bool = False) -> Ref:
        for place in reversed(range(len(items))):
            operator, operand = items[place]
            first, last = head and place == 0, tail and place == len(items) - 1
            rest = self._item(str(operator), operand, rest, first, last)
        return rest

    def _item(self, operator: str, operand: Any, rest: Ref, head: bool, tail: bool) -> Ref:
        if operator == "AT" and head and str(operand).startswith("AT_BEGINNING"):
            self.anchored = True
            return rest
        if operator == "AT" and tail and str(operand).startswith("AT_END"):
            return self._strings.sized(0, 0)
        if operator == "SUBPATTERN" and not (operand[1] or operand[2]):
            return self.sequence(operand[3], rest, head, tail)
        if operator == "BRANCH":
            return self._state([[self.sequence(items, rest, head, tail)] for items in operand[1]])
        if operator in ("MAX_REPEAT", "MIN_REPEAT"):
            return self._repeat(operand[0], operand[1], operand[2], rest)
        ranges = _ranges(operator, operand)
        wide = bool(ranges) and ranges[-1][1] == LAST
        return self._state(list(self._strings.char(ranges, rest)), 20 if wide else 1)

    def _repeat(self, least: int, most: int, items: Any, rest: Ref) -> Ref:
        state = rest
        if most == _parser.MAXREPEAT:
            alternatives: list[Symbols] = [[rest]]
            state = self._state(alternatives)
            alternatives.append([self.sequence(items, state)])
        else:
            for _ in range(most - least):
                state = self._state([[rest], [self.sequence(items, state)]])
        for _ in range(least):
            state = self._state([[self.sequence(items, state)]])
        return state


def _ranges(operator: str, operand: Any) -> Ranges:
    if operator == "LITERAL":
        return ((operand, operand),)
    if operator == "NOT_LITERAL":
        return complement([(operand, operand)])
    if operator == "ANY":
        return complement([(10, 10), (13, 13)])
    if operator == "RANGE":
        return (operand,)
    if operator == "CATEGORY":
        ranges = _CATEGORIES[str(operand).rsplit("_", 1)[1]]
        return complement(ranges) if "_NOT_" in str(operand) else ranges
    if operator == "IN":
        outside = complement(_members(operand))
        return outside if str(operand[0][0]) == "NEGATE" else complement(outside)
    raise Unsupported


def _members(items: Any) -> Iterator[tuple[int, int]]:
    for operator, operand in items:
        if str(operator) != "NEGATE":
            yield from _ranges(str(operator), operand)
