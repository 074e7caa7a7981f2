"""Rules for strings: lengths, patterns, and keys other than the declared ones.

Every rule here is right-recursive and spells out its character class. xgrammar then decides each
token when it compiles; a repetition of a rule would cost it some 80 ms at every step.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from app.kimi.formats import escape_attribute
from app.kimi.grammar.rules import Ref, Rules, Symbols, literal

Ranges = tuple[tuple[int, int], ...]
LAST = 0x10FFFF
EVERY: Ranges = ((0, LAST),)
# A counted character costs xgrammar a pass over the vocabulary, so only so many are counted.
COUNTED_MAX, COUNTED_MIN = 32, 64

_HEX = "[0-9a-fA-F]"
_JSON_ESCAPE = (
    r'"\\" (["\\/bfnrt] | "u" ('
    f"[0-9a-cA-Ce-fE-F] {_HEX} | [dD] [0-7] | "
    rf'[dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F]) {_HEX} {_HEX})'
)


@dataclass(frozen=True)
class Spelling:
    """How a string's characters are written, and what ends it."""

    reserved: str
    spell: Callable[[str], str]
    end: tuple[str, ...]
    any_escape: tuple[str, ...]
    then: str = ""


IN_JSON = Spelling(
    '"\\' + "".join(map(chr, range(32))),
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    (r'"\""',),
    (_JSON_ESCAPE,),
    r"[ \n\r\t,:}\]]",
)
IN_ATTRIBUTE = Spelling('"&', escape_attribute, (r'"\""',), ('("&amp;" | "&quot;")',), '" type="')
RAW = Spelling("", str, (), (), r'"\0\0\0"')  # a control token follows, so no text does


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for first, last in sorted(ranges):
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return (*gaps, (start, LAST)) if start <= LAST else tuple(gaps)


def _points(text: Iterable[str]) -> Ranges:
    return tuple((ord(char), ord(char)) for char in text)


def _class(excluded: Ranges) -> str:
    allowed = complement(excluded)
    negate = all(last < 128 for _, last in excluded)  # xgrammar negates ASCII only
    ranges = complement(allowed) if negate else complement((*excluded, (0xD800, 0xDFFF)))
    body = "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in ranges)
    return f"[{'^' if negate else ''}{body}]" if negate or ranges else ""


class Strings:
    def __init__(self, rules: Rules, spelling: Spelling) -> None:
        self.rules, self.spelling = rules, spelling

    def rule(self, key: object, build: Callable[[], Iterable[Symbols]], option: str = "") -> Ref:
        return self.rules.rule((self.spelling, key), build, option, self.spelling.then)

    def char(self, ranges: Ranges, rest: Ref) -> Iterator[Symbols]:
        """One character out of `ranges`, then `rest`."""
        spelling = self.spelling
        if plain := _class(complement(ranges) + _points(spelling.reserved)):
            yield [plain, rest]
        if ranges == EVERY:
            yield from ([escape, rest] for escape in spelling.any_escape)
            return
        escapes = [c for c in spelling.reserved if any(a <= ord(c) <= b for a, b in ranges)]
        if escapes:
            yield [f"({' | '.join(literal(spelling.spell(c)) for c in escapes)})", rest]

    def sized(self, least: int = 0, most: int | None = None) -> Ref:
        """The characters of a string, and its end."""

        def build() -> Iterator[Symbols]:
            if most is not None and most < least:
                return
            if most is not None and most > COUNTED_MAX:
                yield self.capped(lambda inner: inner.sized(least), most)
            elif least > COUNTED_MIN:
                plain = _class(_points(self.spelling.reserved))
                yield [f"{plain}{{{least - COUNTED_MIN}}}", self.sized(COUNTED_MIN)]
            else:
                if least == 0:
                    yield self.spelling.end
                if most != 0:
                    yield from self.char(EVERY, self.sized(max(0, least - 1), most and most - 1))

        return self.rule(("sized", least, most), build)

    def capped(self, body: Callable[["Strings"], Ref], most: int) -> Symbols:
        """Under the matcher's own counter, which is free but takes an escape at its length."""
        end = self.spelling.end
        inner = Strings(self.rules, replace(self.spelling, end=(), then=end[0])) if end else self
        option, characters = f"max_chars={min(most, 2**30)}", body(inner)
        return [inner.rule((option, characters), lambda: [[characters]], option), *end]

    def other_than(self, words: frozenset[str]) -> Ref:
        """Any string but these."""
        if not words:
            return self.sized()

        def build() -> Iterator[Symbols]:
            if "" not in words:
                yield self.spelling.end
            firsts = sorted({word[0] for word in words if word})
            yield from self.char(complement(_points(firsts)), self.sized())
            for first in firsts:
                rests = frozenset(word[1:] for word in words if word[:1] == first)
                yield [literal(self.spelling.spell(first)), self.other_than(rests)]

        return self.rule(("other", words), build)
