"""A JSON Schema as a list of plain alternatives, for coercion and grammars to work from.

References, type lists, unions and `allOf` are multiplied out one level at a time, so recursion
costs nothing until it is followed. A malformed keyword counts as absent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote

from app.protocol.conversation import Json

TYPES = ("string", "number", "boolean", "null", "array", "object")
Node = Any  # a subschema as the caller wrote it: an object, a boolean, or malformed JSON


class Bound(NamedTuple):
    """A limit on a number. Of two lower bounds, the greater is the stricter."""

    value: Decimal
    exclusive: bool


_UNENFORCED = {
    "multipleOf": "number",
    "uniqueItems": "array",
    "contains": "array",
    "unevaluatedItems": "array",
    "patternProperties": "object",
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
    min_size: int = 0  # characters, items or properties
    max_size: int | None = None
    patterns: tuple[str, ...] = ()
    properties: Json = field(default_factory=dict)
    required: tuple[str, ...] = ()
    prefix: tuple[Node, ...] = ()
    rest: Node = None  # other items or properties; None where the schema says nothing
    unenforced: frozenset[str] = frozenset()

    def member(self, key: str | int) -> Node:
        """The schema of one property or item."""
        if isinstance(key, str) and key in self.properties:
            return self.properties[key]
        if isinstance(key, int) and key < len(self.prefix):
            return self.prefix[key]
        return True if self.rest is None else self.rest


ANYTHING = [Branch(name) for name in TYPES]


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


class Schema:
    """Expands a schema on demand, and raises SchemaTooLarge once `budget` is spent.

    With `find_overlaps`, a `oneOf` whose members may overlap is marked as unenforced.
    """

    def __init__(self, root: Json, budget: int, *, find_overlaps: bool = False) -> None:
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
        result = list(_own_branches(node))
        self.spend()
        for others in self._conditions(node):
            self.spend(sum(a.type == b.type for a in result for b in others))
            result = [both for a in result for b in others if (both := self._intersect(a, b))]
        return result

    def _conditions(self, node: Json) -> Iterator[list[Branch]]:
        if isinstance(node.get("$ref"), str):
            yield self.branches(self._resolve(node["$ref"]))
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

    def _resolve(self, reference: str) -> Node:
        """Only pointers into this schema are followed. Anything else is left free."""
        base, _, pointer = reference.partition("#")
        if base not in ("", self.root.get("$id")) or pointer[:1] not in ("", "/"):
            return True
        node: Any = self.root
        for step in unquote(pointer).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(step) if isinstance(node, list) else step]
            except (LookupError, TypeError, ValueError):
                return True
        return node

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
        return Branch(
            type=a.type if a.type == b.type else "integer",
            values=values,
            low=max(filter(None, (a.low, b.low)), default=None),
            high=min(filter(None, (a.high, b.high)), key=_upper_order, default=None),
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


def _upper_order(bound: Bound) -> tuple[Decimal, bool]:
    return bound.value, not bound.exclusive


def _own_branches(node: Json) -> Iterator[Branch]:
    """What a node's own keywords allow, without its references and unions."""
    stated = node.get("type")
    names = [n for n in (*TYPES, "integer") if n in (stated if type(stated) is list else [stated])]
    values = [node["const"]] if "const" in node else _list(node, "enum") or None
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
        return {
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
            "rest": True if "patternProperties" in node else node.get("additionalProperties"),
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
