"""Rules for the JSON values that fit a schema."""

import json
from collections.abc import Iterator
from fractions import Fraction

from app.kimi.grammar.members import Members, MemberSyntax, enforced_count
from app.kimi.grammar.multiples import MAX_REMAINDERS, multiples_terminal
from app.kimi.grammar.numbers import number_terminals
from app.kimi.grammar.patterns import NoMatch, OtherKey, Unsupported, pattern_expression
from app.kimi.grammar.rules import Ref, Rules, Symbols, literal
from app.kimi.grammar.strings import IN_JSON, Spelling
from app.schema.normalize import ANYTHING, Branch, Node, Schema, common_multiple
from app.schema.validate import fits

MAX_WHITESPACE = 40  # characters in one place, so that no model is trapped in it
# Each character under a `maxLength` adds states to llguidance's lexer, which fails at about 80,000.
MAX_LENGTH = 20_000
_PATTERN_COST = 10  # of `schema_expansion`


class Values:
    """`one_line` allows a single space beside punctuation, and no newline or tab."""

    def __init__(self, rules: Rules, schema: Schema, *, one_line: bool = False) -> None:
        self.rules, self.schema, self._one_line = rules, schema, one_line
        self.unenforced: set[str] = set()
        # Whitespace is part of the punctuation beside it, which halves the parser's steps.
        space = " ?" if one_line else rf"[ \n\r\t]{{0,{MAX_WHITESPACE}}}"
        self._after = {mark: rules.terminal(f"{literal(mark)} /{space}/") for mark in "{[,:"}
        self._before = {mark: rules.terminal(f"/{space}/ {literal(mark)}") for mark in "}]"}

    def value(self, node: Node) -> Ref:
        return self._union(self.schema.branches(node))

    def _union(self, branches: list[Branch]) -> Ref:
        if len(branches) == 1:
            return self.branch(branches[0])
        key = "any" if branches is ANYTHING else tuple(branches)
        return self.rules.rule((self._one_line, key), lambda: ([self.branch(b)] for b in branches))

    def branch(self, branch: Branch) -> Ref:
        self.unenforced |= branch.unenforced
        return self.rules.rule((self._one_line, branch), lambda: self._alternatives(branch))

    def _alternatives(self, branch: Branch) -> Iterator[Symbols]:
        if branch.type == "string":
            yield from self.string(branch, IN_JSON)
        elif branch.values is not None and branch.type in ("array", "object"):
            yield from map(self._constant, self._listed(branch))
        elif branch.values is not None:
            if scalars := self._listed(branch):
                yield [self._one_of(scalars)]
        elif branch.type in ("number", "integer"):
            yield from ([terminal] for terminal in self._numbers(branch))
        elif branch.type == "array":
            yield [self._after["["], self._items(branch, 0)]
        elif branch.type == "object":
            syntax = MemberSyntax(
                member=self._member,
                separator=[self._after[","]],
                end=[self._before["}"]],
                empty_end=['"}"'],
            )
            yield [self._after["{"], self.members(branch, syntax)]
        else:
            yield ["/true|false/" if branch.type == "boolean" else '"null"']

    def members(self, branch: Branch, syntax: MemberSyntax) -> Ref:
        return Members(self.rules, self.schema, branch, syntax, self.unenforced).rule()

    def other_key(self, key: OtherKey, spelling: Spelling, prefix: str = "") -> str | None:
        """A terminal, or None if no key fits."""
        self.schema.spend(_PATTERN_COST * len(key.patterns))
        try:
            return self.rules.terminal(key.expression(spelling, prefix))
        except NoMatch:
            return None
        except Unsupported:
            self.unenforced.add("patternProperties")
            return self.rules.terminal(spelling.other_than(key.declared, prefix))

    def _numbers(self, branch: Branch) -> list[str]:
        integer, low, high = branch.type == "integer", branch.low, branch.high
        ranges = list(number_terminals(self.rules, integer, low, high))
        if branch.step is None or not ranges:
            return ranges
        step = common_multiple(branch.step, Fraction(1)) if integer else branch.step
        try:
            multiples = multiples_terminal(self.rules, step, low, high, self.schema.spend)
        except NoMatch:
            return []
        except Unsupported:
            self.schema.spend(MAX_REMAINDERS // 4)
            self.unenforced.add("multipleOf")
            return ranges
        return [self.rules.terminal(f"({' | '.join(ranges)}) & {multiples}")]

    def _listed(self, branch: Branch) -> list[object]:
        if branch.patterns:
            self.unenforced.add("pattern beside enum")
        self.schema.spend(len(branch.values or ()) // 4)
        return [value for value in branch.values or () if fits(self.schema, branch, value)]

    def _constant(self, value: object) -> Symbols:
        if isinstance(value, dict):
            marks = "{}"
            parts = [
                [*self._constant(key), self._after[":"], *self._constant(member)]
                for key, member in value.items()
            ]
        elif isinstance(value, list):
            marks, parts = "[]", [list(self._constant(item)) for item in value]
        else:
            return [self._one_of([value])]
        inside = [symbol for part in parts for symbol in (self._after[","], *part)][1:]
        return [
            self._after[marks[0]],
            *inside,
            self._before[marks[1]] if parts else f'"{marks[1]}"',
        ]

    def _one_of(self, scalars: list[object]) -> str:
        texts = (json.dumps(v, ensure_ascii=escaped) for v in scalars for escaped in (False, True))
        return self.rules.terminal(" | ".join(map(literal, dict.fromkeys(texts))))

    def string(self, branch: Branch, spelling: Spelling) -> Iterator[Symbols]:
        """One terminal, or none if no string fits."""
        if branch.values is not None:
            values = self._listed(branch)
            if values and spelling is IN_JSON:
                yield [self._one_of(values)]
            elif values:
                yield [self.rules.terminal(" | ".join(literal(str(value)) for value in values))]
            return
        try:
            yield [self.rules.terminal(spelling.quoted(self._characters(branch, spelling)))]
        except NoMatch:
            return

    def _characters(self, branch: Branch, spelling: Spelling) -> str:
        min_length = enforced_count(branch.min_size, "minLength", self.unenforced) or 0
        max_length = enforced_count(branch.max_size, "maxLength", self.unenforced, MAX_LENGTH)
        if max_length is not None and max_length < min_length:
            raise NoMatch
        if len(branch.patterns) > 1:
            self.unenforced.add("a second pattern")
        if branch.patterns:
            self.schema.spend(_PATTERN_COST)
            try:
                return pattern_expression(spelling, branch.patterns[0], min_length, max_length)
            except Unsupported:
                self.unenforced.add("pattern")
        return spelling.characters(min_length, max_length)

    def _items(self, array: Branch, written: int) -> Ref:
        """The rest of an array, after so many items."""
        min_items = enforced_count(array.min_size, "minItems", self.unenforced) or 0
        max_items = enforced_count(array.max_size, "maxItems", self.unenforced)

        def build() -> Iterator[Symbols]:
            if max_items is not None and max_items < min_items:
                return
            if written >= min_items:
                yield [self._before["]"] if written else '"]"']
            if written == max_items:
                return
            item, comma = self.value(array.member(written)), self._after[","]
            if written < max(1, len(array.prefix)):
                yield [*([comma] if written else []), item, self._items(array, written + 1)]
            else:
                remaining = self.rules.sequence(comma, item).repeated(
                    max(1, min_items - written), None if max_items is None else max_items - written
                )
                yield [remaining, self._before["]"]]

        return self.rules.rule((self._one_line, array, written), build)

    def _member(self, key: str | OtherKey, branches: list[Branch]) -> Iterator[Symbols]:
        if name := self._one_of([key]) if isinstance(key, str) else self.other_key(key, IN_JSON):
            yield [name, self._after[":"], self._union(branches)]
