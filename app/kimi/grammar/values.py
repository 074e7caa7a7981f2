"""Rules for the JSON values that fit a schema."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from app.kimi.grammar.automaton import Automaton, Unsupported
from app.kimi.grammar.numbers import number_rule
from app.kimi.grammar.patterns import pattern_rule
from app.kimi.grammar.rules import Ref, Rules, Symbols, literal
from app.kimi.grammar.strings import IN_JSON, Strings
from app.schema.normalize import ANYTHING, Branch, Schema
from app.schema.validate import fits

MAX_SPACE = 40  # whitespace in one place, so that no model is trapped in it
MAX_COUNT = 1_000  # items, properties or leading characters that are counted
TRACKED_KEYS, TRACKED_REQUIRED = 5, 7  # any order takes a state for each subset of the keys
EARLY_EXTRAS = 3  # undeclared keys before the last required one, so that no model wanders for ever
_QUOTE = r'"\""'


def space_rule(rules: Rules, most: int, before: str, chars: str = r" \n\r\t") -> Ref:
    """Up to `most` of `chars`, where what comes next starts with `before`."""

    def build() -> Iterator[Symbols]:
        yield []
        if most:
            yield [f"[{chars}]", space_rule(rules, most - 1, before, chars)]

    then = rules.rule(("before", before), lambda: [[before]])  # a lookahead cannot hold a choice
    return rules.rule(("space", most, before, chars), build, then=then)


class Values:
    """`one_line` allows a single space between tokens, and no newline or tab."""

    def __init__(self, rules: Rules, schema: Schema, one_line: bool = False) -> None:
        self.rules, self.schema, self._one_line = rules, schema, one_line
        self.unenforced: set[str] = set()
        self._strings = Strings(rules, IN_JSON)

    @property
    def space(self) -> Ref:
        then = r'(["{}\[\]0-9\-] | "true" | "false" | "null")'
        if self._one_line:
            return space_rule(self.rules, 1, then, " ")
        return space_rule(self.rules, MAX_SPACE, then)

    def value(self, node: Any) -> Ref:
        branches = self.schema.branches(node)
        key = "any" if branches is ANYTHING else tuple(branches)
        return self.rules.rule((self._one_line, key), lambda: ([self.branch(b)] for b in branches))

    def branch(self, branch: Branch) -> Ref:
        self.unenforced |= branch.unenforced
        if branch.values is None and branch.type in ("number", "integer"):
            return number_rule(self.rules, branch.type == "integer", branch.low, branch.high)
        return self.rules.rule((self._one_line, branch), lambda: self._alternatives(branch))

    def listed(self, branch: Branch) -> list[Any]:
        if branch.patterns:
            self.unenforced.add("pattern beside enum")
        return [value for value in branch.values or () if fits(self.schema, branch, value)]

    def _alternatives(self, branch: Branch) -> Iterator[Symbols]:
        if branch.values is not None:
            yield from ([text] for value in self.listed(branch) for text in _spellings(value))
        elif branch.type == "string":
            yield [_QUOTE, self.string(branch, self._strings)]
        elif branch.type == "array":
            yield ['"["', self._items(branch, 0)]
        elif branch.type == "object":
            separator, end = ['","'], [self.space, '"}"']
            yield ['"{"', Members(self, branch, self._member, separator, end).start()]
        else:
            yield ['("true" | "false")' if branch.type == "boolean" else '"null"']

    def string(self, branch: Branch, strings: Strings) -> Ref:
        least, most = self.counted(branch.min_size, "minLength") or 0, branch.max_size
        if len(branch.patterns) > 1:
            self.unenforced.add("a second pattern")
        if branch.patterns:
            try:
                return self._matching(Automaton(branch.patterns[0]), strings, least, most)
            except Unsupported:
                self.unenforced.add("pattern")
        return strings.sized(least, most)

    def _matching(self, pattern: Automaton, strings: Strings, least: int, most: int | None) -> Ref:
        try:
            return pattern_rule(strings, pattern, least, most)
        except Unsupported:
            rule = pattern_rule(strings, pattern, 0, None)
            self.unenforced.add("so great a length beside this pattern")
            return rule

    def counted(self, count: int | None, keyword: str) -> int | None:
        if count is not None and count > MAX_COUNT:
            self.unenforced.add(f"{keyword} over {MAX_COUNT}")
            return None
        return count

    def _items(self, array: Branch, done: int) -> Ref:
        least = self.counted(array.min_size, "minItems") or 0
        most = self.counted(array.max_size, "maxItems")
        done = min(done, max(1, least, len(array.prefix), most or 0))

        def build() -> Iterator[Symbols]:
            if done >= least:
                yield [self.space, '"]"']
            if most is None or done < most:
                item = [self.space, self.value(array.member(done)), self._items(array, done + 1)]
                yield ['","', *item] if done else item

        return self.rules.rule((self._one_line, array, done), build)

    def _member(self, key: str | frozenset[str], node: Any) -> Iterator[Symbols]:
        if isinstance(key, str):
            name = [f"({' | '.join(_spellings(key))})"]
        else:
            name = [_QUOTE, self._strings.other_than(key)]
        yield [self.space, *name, '":"', self.space, self.value(node)]


def _spellings(value: Any) -> list[str]:
    texts = (
        json.dumps(value, ensure_ascii=escaped, separators=separators)
        for escaped in (False, True)
        for separators in ((", ", ": "), (",", ":"))
    )
    return [literal(text) for text in dict.fromkeys(texts)]


# Writes a member, given its key (or the keys that it must not be) and its schema.
MemberSyntax = Callable[[str | frozenset[str], Any], Iterator[Symbols]]


class Members:
    """An object's members, in any order. A state is the set of tracked keys written so far."""

    def __init__(
        self, values: Values, branch: Branch, syntax: MemberSyntax, separator: Symbols, end: Symbols
    ) -> None:
        self._rules, self._branch, self._syntax = values.rules, branch, syntax
        self._separator, self._end = separator, end
        self._keys = list(dict.fromkeys([*branch.properties, *branch.required]))
        tracked = self._keys if len(self._keys) <= TRACKED_KEYS else branch.required
        self._bits = {key: 1 << place for place, key in enumerate(tracked)}
        self._required = sum(self._bits[key] for key in branch.required)
        # Undeclared keys are shut out unless the schema speaks of them, or declares none.
        self._open = branch.rest is not False and (
            branch.rest is not None or not branch.properties or branch.min_size > len(self._keys)
        )
        self._least = values.counted(branch.min_size, "minProperties") or 0
        self._most = values.counted(branch.max_size, "maxProperties")
        if self._least > 1 and (self._open or len(tracked) < len(self._keys)):
            values.unenforced.add("minProperties")  # a key could be written twice
        self._next_keys = self._likely_orders() if len(tracked) > TRACKED_REQUIRED else None

    def _likely_orders(self) -> dict[int, dict[str, None]]:
        """Too many keys for every order: allow the schema's, `required`'s and the prompt's."""
        next_keys: dict[int, dict[str, None]] = defaultdict(dict)
        declared = [key for key in self._keys if key in self._bits]
        for order in (declared, self._branch.required, sorted(declared)):
            seen = 0
            for key in order:
                next_keys[seen][key] = None
                seen |= self._bits[key]
        return next_keys

    def start(self) -> Ref:
        return self._state(0, 0, 0)

    def _state(self, seen: int, count: int, early: int) -> Ref:
        complete = seen & self._required == self._required
        count, early = min(count, max(1, self._least, self._most or 0)), 0 if complete else early

        def build() -> Iterator[Symbols]:
            if complete and count >= self._least:
                yield self._end
            if count == self._most:
                return
            separator = self._separator if count else []
            for key in self._bits if self._next_keys is None else self._next_keys[seen]:
                if not seen & self._bits[key]:
                    rest = self._state(seen | self._bits[key], count + 1, early)
                    yield [*separator, self._member(key), rest]
            if len(self._bits) < len(self._keys):
                yield [*separator, self._untracked(), self._state(seen, count + 1, early)]
            if self._open and early < EARLY_EXTRAS:
                yield [*separator, self._extra(), self._state(seen, count + 1, early + 1)]

        return self._rules.rule((self, seen, count, early), build)

    def _member(self, key: str) -> Ref:
        return self._rules.rule((self, key), lambda: self._syntax(key, self._branch.member(key)))

    def _untracked(self) -> Ref:
        keys = (key for key in self._keys if key not in self._bits)
        return self._rules.rule(
            (self, "untracked", None), lambda: ([self._member(key)] for key in keys)
        )

    def _extra(self) -> Ref:
        return self._rules.rule(
            self, lambda: self._syntax(frozenset(self._keys), self._branch.rest)
        )
