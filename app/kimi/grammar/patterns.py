"""A schema's `pattern` and lengths, translated into one llguidance terminal.

A pattern describes a string's characters and may match anywhere in it. A terminal describes the
whole string as it is written, escapes included.
"""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from app.kimi.grammar.rules import literal, repetition
from app.kimi.grammar.strings import NO_MATCH, Ranges, Spelling, complement

MAX_PATTERN_LENGTH = 2_000
MAX_SHORTEST_MATCH = 1_500  # characters, so that no pattern traps a model in a string
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "SPACE": ((9, 13), (32, 32)),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
}
_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)
_STARTS = [(_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_BEGINNING_STRING)]
_ENDS = [(_parser.AT, _parser.AT_END), (_parser.AT, _parser.AT_END_STRING)]
Item = tuple[Any, Any]  # an operator and its operand, from Python's parser of regular expressions


class Unsupported(Exception):
    """The pattern is invalid, too large, or uses look-around or back-references."""


class NoMatch(Exception):
    """No string fits both the pattern and the lengths."""


class OtherKey(NamedTuple):
    """An object's key that is not declared."""

    declared: frozenset[str]
    patterns: tuple[tuple[str, bool], ...]  # from `patternProperties`, and whether it matches each

    def expression(self, spelling: Spelling, prefix: str = "") -> str:
        # With one spelling for each character, no escape can hide a match.
        plain = _without_optional_escapes(spelling) if self.patterns else spelling
        expression = plain.other_than(self.declared, prefix)
        for pattern, matches in self.patterns:
            matching = plain.quoted(pattern_expression(plain, pattern, 0, None))
            expression += f" & {'' if matches else '~'}({literal(prefix)} {matching})"
        if self.patterns:
            _check_with_llguidance(expression)
        return expression


@cache
def _without_optional_escapes(spelling: Spelling) -> Spelling:
    return replace(spelling, json_escapes=False)


@lru_cache(1_024)
def pattern_expression(
    spelling: Spelling, pattern: str, min_length: int, max_length: int | None
) -> str:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise Unsupported
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(pattern)
        if parsed.state.flags & ~re.UNICODE or parsed.getwidth()[0] > MAX_SHORTEST_MATCH:
            raise Unsupported
        expression = _with_lengths(spelling, parsed, min_length, max_length)
    except (re.error, RecursionError, OverflowError, ValueError):
        raise Unsupported from None
    _check_with_llguidance(expression)
    return expression


def _with_lengths(spelling: Spelling, parsed: Any, min_length: int, max_length: int | None) -> str:
    """An intersection makes llguidance test every token at every step, so avoid one if possible."""
    items, (shortest, longest) = list(parsed), parsed.getwidth()
    anchored = len(items) > 1 and items[0] in _STARTS and items[-1] in _ENDS
    implied = min_length <= shortest and (
        max_length is None or (anchored and longest <= max_length)
    )
    if implied or (anchored and _move_lengths_into_repeat(parsed, items, min_length, max_length)):
        return _Translator(spelling, spelling.characters()).sequence(items, True, True)
    # Once the pattern has matched, "any bytes" drops out of the intersection.
    matching = _Translator(spelling, f"(~{NO_MATCH})").sequence(items, True, True)
    return f"({matching}) & {spelling.characters(min_length, max_length)}"


def _move_lengths_into_repeat(
    parsed: Any, items: list[Item], min_length: int, max_length: int | None
) -> bool:
    """Turns `^a[b-z]+$` with at most 9 characters into `^a[b-z]{1,8}$`, by changing `items`."""
    widths = [parsed[place : place + 1].getwidth() for place in range(len(items))]
    variable = [place for place, (low, high) in enumerate(widths) if low != high]
    if len(variable) != 1 or items[variable[0]][0] not in _REPEATS:
        return False
    operator, (low, high, repeated) = items[variable[0]]
    if repeated.getwidth() != (1, 1):
        return False
    fixed = parsed.getwidth()[0] - low
    low = max(low, min_length - fixed)
    high = high if max_length is None else min(high, max_length - fixed)
    if high < low:
        raise NoMatch
    items[variable[0]] = operator, (low, high, repeated)
    return True


class _Translator:
    """`open_start` and `open_end` say that any text may come before or after a part, unless the
    part has an anchor there. Each alternative of a pattern has anchors of its own."""

    def __init__(self, spelling: Spelling, any_ending: str) -> None:
        self._spelling, self._any_ending = spelling, any_ending

    def sequence(self, items: list[Item], open_start: bool = False, open_end: bool = False) -> str:
        while open_start and items and items[0] in _STARTS:
            items, open_start = items[1:], len(items) > 1 and items[1] in _STARTS
        while open_end and items and items[-1] in _ENDS:
            items, open_end = items[:-1], len(items) > 1 and items[-2] in _ENDS
        if not items:
            return self._padded('""', open_start, open_end)
        return " ".join(
            self._item(item, open_start and place == 0, open_end and place == len(items) - 1)
            for place, item in enumerate(items)
        )

    def _item(self, item: Item, open_start: bool, open_end: bool) -> str:
        operator, operand = item
        if operator is _parser.SUBPATTERN and not (operand[1] or operand[2]):  # no inline flags
            return self.sequence(list(operand[3]), open_start, open_end)
        if operator is _parser.BRANCH:
            options = (self.sequence(list(option), open_start, open_end) for option in operand[1])
            return f"({' | '.join(options)})"
        if operator in _REPEATS:
            low, high, repeated = operand
            if open_start or open_end:  # the free text beside it takes any further repeats
                high = low
            count = repetition(low, None if high >= 2**31 - 1 else high)
            expression = f"({self.sequence(list(repeated))}){count}" if high else '""'
        else:
            expression = self._spelling.character(_ranges(operator, operand))
        return self._padded(expression, open_start, open_end)

    def _padded(self, expression: str, open_start: bool, open_end: bool) -> str:
        before = f"{self._spelling.characters()} " if open_start else ""
        return before + expression + (f" {self._any_ending}" if open_end else "")


def _ranges(operator: Any, operand: Any) -> Ranges:
    if operator is _parser.LITERAL:
        return ((operand, operand),)
    if operator is _parser.NOT_LITERAL:
        return complement([(operand, operand)])
    if operator is _parser.ANY:
        return complement([(10, 10), (13, 13)])
    if operator is _parser.RANGE:
        return (operand,)
    if operator is _parser.CATEGORY:
        ranges = _CATEGORIES[str(operand).rsplit("_", 1)[1]]
        return complement(ranges) if "_NOT_" in str(operand) else ranges
    if operator is _parser.IN:
        outside = complement(_class_members(operand))
        return outside if operand[0][0] is _parser.NEGATE else complement(outside)
    raise Unsupported


def _class_members(items: list[Item]) -> Iterator[tuple[int, int]]:
    for operator, operand in items:
        if operator is not _parser.NEGATE:
            yield from _ranges(operator, operand)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _check_with_llguidance(expression: str) -> None:
    """Finds out now, and not in the middle of a stream, whether llguidance can match this."""
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: "<" T\nT: "[" ({expression}) "]"'
    limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise Unsupported
    if matcher.consume_tokens(list(b"<[")):
        matcher.compute_bitmask()
    if matcher.is_error():
        raise NoMatch if "doesn't satisfy" in matcher.get_error() else Unsupported
