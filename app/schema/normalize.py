"""A JSON Schema as a list of plain alternatives, for coercion and grammars to work from.

References, type lists, unions and `allOf` are multiplied out one level at a time, so recursion
costs nothing until it is followed. A malformed keyword counts as absent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, reduce
from itertools import compress, product
from typing import Any, NamedTuple

from jsonschema_rs import Draft202012Validator, RegexOptions

from app.protocol.conversation import Json
from app.schema.references import References

TYPES = ("string", "number", "boolean", "null", "array", "object")
Node = Any  # a subschema as the caller wrote it: an object, a boolean, or malformed JSON
Matches = tuple[bool, ...]  # whether a key matches each of an object's key patterns
MAX_KEY_PATTERNS = 4  # every combination of them has a schema of its own
_KEY_PATTERN_COST = 100  # of the budget: compiling one can take as long as that many nodes


class Bound(NamedTuple):
    """A limit on a number. Of two lower bounds, the greater is the stricter."""

    value: Decimal
    exclusive: bool


_UNENFORCED = {
    "uniqueItems": "array",
    "contains": "array",
    "unevaluatedItems": "array",
    "propertyNames": "object",
    "dependencies": "object",
    "dependentRequired": "object",
    "dependentSchemas": "object",
    "unevaluatedProperties": "object",
    "not": None,
    "if": None,
    "$dynamicRef": None,
}


class SchemaTooLarge(Exception):
    """The schema expands past its budget."""


@dataclass(frozen=True, eq=False)
class Branch:
    """Values of one type. Subschemas stay as they were written."""

    type: str
    values: list[Any] | None = None  # from `enum` and `const`
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None  # from `multipleOf`
    min_size: int = 0  # characters, items or properties
    max_size: int | None = None
    patterns: tuple[str, ...] = ()
    properties: Json = field(default_factory=dict)
    required: tuple[str, ...] = ()
    prefix: tuple[Node, ...] = ()
    rest: Node = None  # other items or properties; None where the schema says nothing
    key_patterns: tuple[str, ...] = ()
    patterned: dict[Matches, Node] = field(default_factory=dict)  # for keys that match any
    unenforced: frozenset[str] = frozenset()

    @property
    def undeclared(self) -> dict[Matches, Node]:
        """The schemas of the keys that are not in `properties`."""
        return self.patterned | {(False,) * len(self.key_patterns): self.rest}

    def member(self, key: str | int) -> Node:
        """The schema of one property or item."""
        if isinstance(key, str) and key in self.properties:
            return self.properties[key]
        if isinstance(key, int) and key < len(self.prefix):
            return self.prefix[key]
        if isinstance(key, str) and any(matches := _matches(self.key_patterns, key)):
            return self.patterned[matches]
        return True if self.rest is None else self.rest


ANYTHING = [Branch(name) for name in TYPES]
NULL = Branch("null")
_UNRESOLVED = [Branch(name, unenforced=frozenset({"$ref"})) for name in TYPES]


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


class Schema:
    """Expands a schema on demand, and raises SchemaTooLarge once `budget` is spent.

    With `find_overlaps`, a `oneOf` whose members may overlap is marked as unenforced.
    """

    def __init__(
        self,
        root: Json,
        budget: int,
        *,
        find_overlaps: bool = False,
        references: References | None = None,
    ) -> None:
        self._references = references or References(root)
        self._find_overlaps = find_overlaps
        self.root = root
        self.budget = budget
        self._branches: dict[int, list[Branch]] = {}
        self._conjunctions: dict[frozenset[int], Json] = {}
        self._terms: dict[int, list[Any]] = {}
        self._expanding: set[int] = set()

    def spend(self, amount: int = 1) -> None:
        self.budget -= amount
        if self.budget < 0:
            raise SchemaTooLarge

    def branches(self, node: Node) -> list[Branch]:
        if node is False:
            return []
        if not isinstance(node, dict) or not node:
            return ANYTHING
        if id(node) in self._expanding:  # a cycle of references that passes through no value
            return ANYTHING
        if id(node) not in self._branches:
            self._expanding.add(id(node))
            try:
                self._branches[id(node)] = self._expand(node)
            except RecursionError:
                raise SchemaTooLarge from None
            finally:
                self._expanding.discard(id(node))
        return self._branches[id(node)]

    def _expand(self, node: Json) -> list[Branch]:
        result = [self._with_key_patterns(branch, node) for branch in _own_branches(node)]
        self.spend()
        for others in self._conditions(node):
            self.spend(sum(a.type == b.type for a in result for b in others))
            result = [both for a in result for b in others if (both := self._intersect(a, b))]
        if node.get("nullable") is True:  # OpenAPI's way to add null to a type
            result = [branch for branch in result if branch.type != "null"] + [NULL]
        return result

    def _with_key_patterns(self, branch: Branch, node: Json) -> Branch:
        schemas = node.get("patternProperties")
        if branch.type != "object" or not schemas or not isinstance(schemas, dict):
            return branch
        patterns = tuple(schemas)
        self.spend(_KEY_PATTERN_COST * len(patterns[:MAX_KEY_PATTERNS]) + len(branch.properties))
        if len(patterns) > MAX_KEY_PATTERNS or not all(map(_key_matcher, patterns)):
            return replace(branch, rest=True, unenforced=branch.unenforced | {"patternProperties"})

        def meeting(matches: Matches, declared: Node = True) -> Node:
            return reduce(self._all_of, compress(schemas.values(), matches), declared)

        combinations = product((True, False), repeat=len(patterns))
        return replace(
            branch,
            properties={
                key: meeting(_matches(patterns, key), declared)
                for key, declared in branch.properties.items()
            },
            rest=True if branch.rest is None else branch.rest,
            key_patterns=patterns,
            patterned={matches: meeting(matches) for matches in combinations if any(matches)},
        )

    def _conditions(self, node: Json) -> Iterator[list[Branch]]:
        if isinstance(node.get("$ref"), str):
            target = self._references.target(node)
            yield _UNRESOLVED if target is None else self.branches(target)
        for member in _list(node, "allOf"):
            yield self.branches(member)
        if members := _list(node, "anyOf"):
            yield [branch for member in members for branch in self.branches(member)]
        if members := _list(node, "oneOf"):
            groups = [self.branches(member) for member in members]
            union = [branch for group in groups for branch in group]
            if self._find_overlaps and self._overlap(groups):
                union = [replace(b, unenforced=b.unenforced | {"oneOf"}) for b in union]
            yield union

    def _overlap(self, groups: list[list[Branch]]) -> bool:
        self.spend(sum(map(len, groups)) ** 2 // 16)
        return any(
            not self._disjoint(a, b)
            for place, group in enumerate(groups)
            for earlier in groups[:place]
            for a in group
            for b in earlier
        )

    def _disjoint(self, a: Branch, b: Branch) -> bool:
        """Whether no value fits both, as far as types and discriminators show."""
        if self._intersect(a, b) is None:
            return True
        for key in {*a.required, *b.required}:
            left, right = self.branches(a.member(key)), self.branches(b.member(key))
            if not any(self._intersect(x, y) for x in left for y in right):
                return True
        return False

    def _intersect(self, a: Branch, b: Branch) -> Branch | None:
        if a.type != b.type and {a.type, b.type} != {"integer", "number"}:
            return None
        values = a.values if b.values is None else b.values
        if a.values is not None and b.values is not None:
            self.spend(len(a.values) * len(b.values) // 256)
            if not (values := [value for value in a.values if value in b.values]):
                return None
        places = range(max(len(a.prefix), len(b.prefix)))
        self.spend((len(a.properties) + len(b.properties)) // 8)
        both = Branch(
            type=a.type if a.type == b.type else "integer",
            values=values,
            low=max(filter(None, (a.low, b.low)), default=None),
            high=min(filter(None, (a.high, b.high)), key=_upper_order, default=None),
            step=common_multiple(a.step, b.step) if a.step and b.step else a.step or b.step,
            min_size=max(a.min_size, b.min_size),
            max_size=min((s for s in (a.max_size, b.max_size) if s is not None), default=None),
            patterns=tuple(dict.fromkeys(a.patterns + b.patterns)),
            properties={
                key: self._all_of(a.member(key), b.member(key))
                for key in a.properties | b.properties
            },
            required=tuple(dict.fromkeys(a.required + b.required)),
            prefix=tuple(self._all_of(a.member(i), b.member(i)) for i in places),
            rest=b.rest if a.rest is None else self._all_of(a.rest, b.rest),
            unenforced=a.unenforced | b.unenforced,
        )
        return self._join_key_patterns(both, a, b) if a.key_patterns or b.key_patterns else both

    def _join_key_patterns(self, both: Branch, a: Branch, b: Branch) -> Branch:
        patterns = a.key_patterns + b.key_patterns
        if len(patterns) > MAX_KEY_PATTERNS:
            return replace(both, rest=True, unenforced=both.unenforced | {"patternProperties"})
        self.spend(2 ** len(patterns))
        patterned = {
            in_a + in_b: self._all_of(True if left is None else left, right)
            for (in_a, left), (in_b, right) in product(a.undeclared.items(), b.undeclared.items())
            if any(in_a + in_b)
        }
        return replace(both, key_patterns=patterns, patterned=patterned)

    def _all_of(self, a: Node, b: Node) -> Node:
        """One node for each set of terms, so that recursive intersections stay finite."""
        if b is True or b is None or a is False:
            return a
        if a is True or b is False:
            return b
        terms = {id(term): term for node in (a, b) for term in self._terms.get(id(node), [node])}
        node = self._conjunctions.setdefault(frozenset(terms), {"allOf": list(terms.values())})
        self._terms[id(node)] = node["allOf"]
        return node


def common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


@lru_cache(256)
def _key_matcher(pattern: str) -> Draft202012Validator | None:
    """It runs in linear time, or is None: Python's `re` could take exponential time."""
    linear = RegexOptions(size_limit=1 << 18, dfa_size_limit=1 << 18)
    try:
        return Draft202012Validator({"pattern": pattern}, pattern_options=linear)
    except ValueError:
        return None


def _matches(patterns: tuple[str, ...], key: str) -> Matches:
    key = key.encode(errors="replace").decode()  # half a surrogate pair
    return tuple(bool((m := _key_matcher(pattern)) and m.is_valid(key)) for pattern in patterns)


def _upper_order(bound: Bound) -> tuple[Decimal, bool]:
    return bound.value, not bound.exclusive


def _own_branches(node: Json) -> Iterator[Branch]:
    """What a node's own keywords allow, without its references and unions."""
    stated = node.get("type")
    names = [n for n in (*TYPES, "integer") if n in (stated if type(stated) is list else [stated])]
    values = node["enum"] if isinstance(node.get("enum"), list) else None
    if "const" in node:
        values = [node["const"]] if values is None or node["const"] in values else []
    for name in names or TYPES:
        base = "number" if name == "integer" else name
        fitting = None if values is None else [v for v in values if type_of(v) == base]
        if fitting != []:
            unenforced = frozenset(
                keyword
                for keyword in node.keys() & _UNENFORCED.keys()
                if _UNENFORCED[keyword] in (base, None)
                and (keyword, node[keyword]) != ("uniqueItems", False)
            )
            yield Branch(name, fitting, unenforced=unenforced, **_constraints(node, base))


def _constraints(node: Json, kind: str) -> dict[str, Any]:
    if kind == "number":
        step = node.get("multipleOf", 0)
        return {
            "step": Fraction(repr(step)) if is_number(step) and step > 0 else None,
            "low": max(_bounds(node, "minimum", "exclusiveMinimum"), default=None),
            "high": min(
                _bounds(node, "maximum", "exclusiveMaximum"), key=_upper_order, default=None
            ),
        }
    if kind == "string":
        pattern = node.get("pattern")
        return _sizes(node, "Length") | {"patterns": (pattern,) if type(pattern) is str else ()}
    if kind == "array":
        old_tuple = isinstance(node.get("items"), list)
        return _sizes(node, "Items") | {
            "prefix": tuple(_list(node, "items" if old_tuple else "prefixItems")),
            "rest": node.get("additionalItems" if old_tuple else "items"),
        }
    if kind == "object":
        properties = node.get("properties")
        return _sizes(node, "Properties") | {
            "properties": properties if isinstance(properties, dict) else {},
            "required": tuple(dict.fromkeys(k for k in _list(node, "required") if type(k) is str)),
            "rest": node.get("additionalProperties"),
        }
    return {}


def _bounds(node: Json, inclusive: str, exclusive: str) -> Iterator[Bound]:
    if is_number(node.get(inclusive)):
        # In draft 4, the exclusive keyword is a boolean that modifies the inclusive one.
        yield Bound(Decimal(repr(node[inclusive])), exclusive=node.get(exclusive) is True)
    if is_number(node.get(exclusive)):
        yield Bound(Decimal(repr(node[exclusive])), exclusive=True)


def _sizes(node: Json, noun: str) -> dict[str, Any]:
    sizes = {"min_size": node.get(f"min{noun}"), "max_size": node.get(f"max{noun}")}
    return {name: int(size) for name, size in sizes.items() if is_number(size) and size >= 0}  # type: ignore[arg-type,operator]


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _list(node: Json, keyword: str) -> list[Any]:
    return node[keyword] if isinstance(node.get(keyword), list) else []
