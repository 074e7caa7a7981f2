"""Rules for the members of an object: in any order, and each declared key at most once.

llguidance passes a 64-bit parameter from rule to rule. Here it holds one bit for each key that has
been written, and two counters.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from app.kimi.grammar.patterns import OtherKey
from app.kimi.grammar.rules import Ref, Rules, Symbols
from app.schema.normalize import NULL, Branch, Schema

MAX_COUNT = 1_000  # the largest count of items or properties that is enforced
TRACKED_KEYS = 52
EARLY_EXTRAS = 3  # undeclared keys before the last required one, so that a model gets to that one
_OPTIONAL_COUNT, _EARLY_COUNT = "[52:62]", "[62:64]"


# With these, a schema may need keys that its `properties` do not list.
_MAY_ADD_KEYS = {
    "if",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
    "$ref",
}


@dataclass(frozen=True)
class MemberSyntax:
    # The ways to write a member, given its key and what its value may be.
    member: Callable[[str | OtherKey, list[Branch]], Iterator[Symbols]]
    separator: Symbols
    end: Symbols
    empty_end: Symbols  # of an object with no members


def enforced_count(
    count: int | None, keyword: str, unenforced: set[str], largest: int = MAX_COUNT
) -> int | None:
    if count is not None and count > largest:
        unenforced.add(f"{keyword} over {largest}")
        return None
    return count


class Members:
    def __init__(
        self,
        rules: Rules,
        schema: Schema,
        branch: Branch,
        syntax: MemberSyntax,
        unenforced: set[str],
    ) -> None:
        self._rules, self._schema, self._branch, self._syntax = rules, schema, branch, syntax
        self._required = branch.required
        # The required keys come first, so that their bits are one range.
        self._keys = list(dict.fromkeys([*branch.required, *branch.properties]))
        # Undeclared keys are shut out, unless the schema mentions them or declares no key.
        self._open = any(node is not False for node in branch.undeclared.values()) and (
            branch.rest is not None
            or not branch.properties
            or branch.min_size > len(self._keys)
            or not branch.unenforced.isdisjoint(_MAY_ADD_KEYS)
        )
        # Only members that are not required are counted, so there is always room for those.
        min_size = enforced_count(branch.min_size, "minProperties", unenforced) or 0
        max_size = enforced_count(branch.max_size, "maxProperties", unenforced)
        self._min_optional = max(0, min_size - len(self._required))
        self._max_optional = None if max_size is None else max_size - len(self._required)
        untracked = len(self._keys) > TRACKED_KEYS
        if self._min_optional and min_size > 1 and (self._open or untracked):
            unenforced.add("minProperties")  # one key written twice would count as two
        if len(self._required) > TRACKED_KEYS and max_size is not None:
            unenforced.add("maxProperties")
        optional = len(self._keys) - len(self._required)
        if untracked and not self._open and max_size is None and optional <= MAX_COUNT:
            self._max_optional = optional  # an untracked key can repeat, but not without end
        self._possible = (self._open or self._min_optional <= optional) and (
            self._max_optional is None or self._min_optional <= self._max_optional
        )

    def rule(self) -> Ref:
        """The members and the end of the object."""
        build = self._in_likely_orders if len(self._required) > TRACKED_KEYS else self._first
        return self._rules.rule(self, lambda: build() if self._possible else ())

    def _first(self) -> Iterator[Symbols]:
        if not self._required and not self._min_optional:
            yield self._syntax.empty_end
        preconditions = [self._declared(key).as_precondition() for key in self._required]
        yield [*preconditions, self._next_member(first=True).given("0x0")]

    def _next_member(self, *, first: bool) -> Ref:
        separator = () if first else self._syntax.separator
        required = len(self._required)

        def tracked(bits: range) -> Iterator[Symbols]:
            for bit in bits:
                member, rest = self._declared(self._keys[bit]), self._after_member()
                yield [*separator, member, rest.given(f"set_bit({bit})"), f"%if bit_clear({bit})"]

        def optional_member() -> Iterator[Symbols]:
            yield from tracked(range(required, min(len(self._keys), TRACKED_KEYS)))
            rest = self._after_member()
            if len(self._keys) > TRACKED_KEYS:
                yield [*separator, self._any_of(self._keys[TRACKED_KEYS:]), rest.given("_")]
            if not self._open:
                return
            extra = [*separator, self._extra()]
            if required:
                early = f"not({self._all_required()})", f"lt({_EARLY_COUNT}, {EARLY_EXTRAS})"
                yield [*extra, rest.given(f"incr({_EARLY_COUNT})"), _only_if(*early)]
            if first or self._max_optional is not None:
                yield [*extra, rest.given("_"), _only_if(self._all_required())]
            elif self._min_optional:  # past the minimum, the loop in `_after_member` takes over
                needed = f"le({_OPTIONAL_COUNT}, {self._min_optional})"
                yield [*extra, rest.given("_"), _only_if(self._all_required(), needed)]

        def any_member() -> Iterator[Symbols]:
            yield from tracked(range(required))
            if self._max_optional is None and not self._min_optional:
                yield from optional_member()
            else:
                key = (self, "optional", first)
                optional = self._rules.rule(key, optional_member, parametric=True)
                # Always a condition: without one, llguidance would drop a lone increment.
                room = 2**10 if self._max_optional is None else self._max_optional
                counted = optional.given(f"incr({_OPTIONAL_COUNT})")
                yield [counted, f"%if lt({_OPTIONAL_COUNT}, {room})"]

        return self._rules.rule((self, "next", first), any_member, parametric=True)

    def _after_member(self) -> Ref:
        may_end = self._all_required(), f"ge({_OPTIONAL_COUNT}, {self._min_optional})"

        def end_or_next() -> Iterator[Symbols]:
            yield [*self._syntax.end, _only_if(*may_end)]
            yield [self._next_member(first=False).given("_")]

        def with_loop() -> Iterator[Symbols]:
            # Right recursion costs the parser time for each member so far. A loop does not.
            extras = self._rules.sequence(*self._syntax.separator, self._extra())
            yield [rest.given("_")]
            yield [extras.repeated(1, None), rest.given("_"), _only_if(*may_end)]

        rest = self._rules.rule((self, "end or next"), end_or_next, parametric=True)
        if self._open and self._max_optional is None:
            return self._rules.rule((self, "loop"), with_loop, parametric=True)
        return rest

    def _all_required(self) -> str:
        return f"is_ones([0:{len(self._required)}])" if self._required else "true"

    def _in_likely_orders(self) -> Iterator[Symbols]:
        """With too many required keys to track: the schema's order, `required`'s, the prompt's."""
        separator, required = self._syntax.separator, set(self._required)
        optional = self._keys[len(required) :]

        def other() -> Iterator[Symbols]:
            yield [self._any_of(optional)]
            if self._open:
                yield [self._extra()]

        def others(*symbols: Ref | str, unlimited: bool = False) -> Ref:
            limit = None if unlimited else len(optional) + EARLY_EXTRAS
            some = self._rules.sequence(*symbols).repeated(1, limit)
            return self._rules.rule(some, lambda: [[], [some]])

        one = self._rules.rule((self, "other"), other)
        declared = [
            key for key in self._branch.properties | dict.fromkeys(self._keys) if key in required
        ]
        for first, *later in dict.fromkeys(
            map(tuple, (declared, self._required, sorted(required)))
        ):
            symbols: list[Ref | str] = [others(one, *separator), self._declared(first)]
            for key in later:
                symbols += [others(*separator, one), *separator, self._declared(key)]
            yield [*symbols, others(*separator, one, unlimited=self._open), *self._syntax.end]

    def _declared(self, key: str) -> Ref:
        def build() -> Iterator[Symbols]:
            branches = self._schema.branches(self._branch.member(key))
            # A model writes null for "no value". Forbidding that would make it invent one, so the
            # Parser leaves the member out instead.
            may_be_absent = key not in self._required and not self._min_optional
            if may_be_absent and branches and all(b.type != "null" for b in branches):
                branches = [*branches, NULL]
            return self._syntax.member(key, branches)

        return self._rules.rule((self, "key", key), build)

    def _any_of(self, keys: list[str]) -> Ref:
        return self._rules.rule((self, "any of"), lambda: ([self._declared(key)] for key in keys))

    def _extra(self) -> Ref:
        def build() -> Iterator[Symbols]:
            for matches, node in self._branch.undeclared.items():
                patterns = tuple(zip(self._branch.key_patterns, matches, strict=True))
                key = OtherKey(frozenset(self._keys), patterns)
                yield from self._syntax.member(key, self._schema.branches(node))

        return self._rules.rule((self, "extra"), build)


def _only_if(*conditions: str) -> str:
    conjunction, *others = [c for c in conditions if c != "true"] or [""]
    for condition in others:
        conjunction = f"and({conjunction}, {condition})"
    return f"%if {conjunction}" if conjunction else ""
