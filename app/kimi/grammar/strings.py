"""Terminals for strings, in each of the three places where a string can stand."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from app.kimi.formats import escape_attribute
from app.kimi.grammar.rules import literal, repetition

Ranges = tuple[tuple[int, int], ...]  # of code points, inclusive
_LAST_CODE_POINT = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
EVERY_CHARACTER: Ranges = ((0, _LAST_CODE_POINT),)
NO_MATCH = r"/[^\s\S]/"

_HEX = "[0-9a-fA-F]"
_ASCII_ESCAPE = rf'\\(["\\\/bfnrt]|u00[0-7]{_HEX})'
_NON_ASCII_ESCAPE = (
    rf"\\u(00[89a-fA-F]|0[1-9a-fA-F]{_HEX}|[1-9a-cA-CefEF]{_HEX}{{2}}|[dD][0-7]{_HEX}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}){_HEX}"
)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for first, last in sorted(ranges):
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return (*gaps, (start, _LAST_CODE_POINT)) if start <= _LAST_CODE_POINT else tuple(gaps)


@dataclass(frozen=True, eq=False)
class Spelling:
    """How the characters of a string are written. Each method returns a Lark expression."""

    quote: str
    reserved: str  # characters that must be escaped
    escape: Callable[[str], str]
    json_escapes: bool = False  # whether any character may also be written as \uXXXX

    def quoted(self, characters: str) -> str:
        quote = literal(self.quote)
        return f"{quote} ({characters}) {quote}" if self.quote else characters

    def character(self, ranges: Ranges = EVERY_CHARACTER) -> str:
        if self.json_escapes and ranges == EVERY_CHARACTER:
            return f"/{_character(self, ranges)}|{_ASCII_ESCAPE}/"
        return f"/{regex}/" if (regex := _character(self, ranges)) else NO_MATCH

    def characters(self, min_length: int = 0, max_length: int | None = None) -> str:
        if max_length == 0:
            return '""'  # Lark has no {0,0}
        return self.character() + repetition(min_length, max_length)

    def other_than(self, words: frozenset[str], prefix: str = "") -> str:
        """Any quoted string but these. ASCII has one spelling here, so no escape can hide one.
        llguidance has a fast path for exactly this form: the quotes inside the intersection."""
        if not words:
            return f"{literal(prefix)} {self.quoted(self.characters())}"
        spellings = {self.escape(word) for word in words}
        if self.json_escapes:
            spellings |= {json.dumps(word)[1:-1] for word in words}
        excluded = (literal(prefix + self.quote + text + self.quote) for text in sorted(spellings))
        anything = self.quoted(f"/{_character(self, EVERY_CHARACTER)}/*")
        return f"{literal(prefix)} {anything} & ~({' | '.join(excluded)})"


IN_JSON = Spelling(
    quote='"',
    reserved='"\\' + "".join(map(chr, range(32))),
    escape=lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    json_escapes=True,
)
IN_ATTRIBUTE = Spelling(quote='"', reserved='"&', escape=escape_attribute)
RAW = Spelling(quote="", reserved="", escape=str)  # a K3 argument, which a control token ends


@lru_cache(1_024)
def _character(spelling: Spelling, ranges: Ranges) -> str:
    """A regular expression for one character out of `ranges`."""
    reserved = [(ord(char), ord(char)) for char in spelling.reserved]
    plain = complement([*complement(ranges), *reserved, _SURROGATES])
    options = ["".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in plain)]
    options = [f"[{members}]" for members in options if members]
    for char in spelling.reserved:
        if any(first <= ord(char) <= last for first, last in ranges):
            options.append(spelling.escape(char).replace("\\", r"\\"))
    if spelling.json_escapes and all(last < 128 for _, last in complement(ranges)):
        options.append(_NON_ASCII_ESCAPE)
    return "|".join(options)
