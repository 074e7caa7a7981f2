"""A partial check of a value against a schema, in bounded time whatever the schema."""

from decimal import Decimal
from fractions import Fraction
from typing import Any

from app.schema.normalize import ANYTHING, Branch, Schema, is_number, type_of


def fits(schema: Schema, branch: Branch, value: Any) -> bool:
    """Whether a value meets a branch's types, bounds and keys. Patterns are not run: a caller's
    regular expression could take exponential time."""
    return _Check(schema).branch(branch, value)


def accepts(schema: Schema, value: Any) -> bool:
    return _Check(schema).node(schema.root, value)


class _Check:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._seen: dict[tuple[int, int], bool] = {}  # keeps nested unions linear

    def node(self, node: Any, value: Any) -> bool:
        branches = self._schema.branches(node)
        key = (id(node), id(value))
        if branches is not ANYTHING and key not in self._seen:
            self._seen[key] = any(self.branch(branch, value) for branch in branches)
        return self._seen.get(key, True)

    def branch(self, branch: Branch, value: Any) -> bool:
        kind = type_of(value)
        if kind != ("number" if branch.type == "integer" else branch.type):
            return False
        if branch.values is not None and value not in branch.values:
            return False
        if kind == "number":
            return is_number(value) and _in_range(branch, Decimal(repr(value)))
        if kind in ("boolean", "null"):
            return True
        if len(value) < branch.min_size or (
            branch.max_size is not None and len(value) > branch.max_size
        ):
            return False
        if kind == "string":
            return True
        members = value.items() if kind == "object" else enumerate(value)
        return all(key in value for key in branch.required) and all(
            self.node(branch.member(key), member) for key, member in members
        )


def _in_range(branch: Branch, number: Decimal) -> bool:
    low, high = branch.low, branch.high
    return (
        (branch.type != "integer" or number == number.to_integral_value())
        and not (branch.step and Fraction(number) % branch.step)
        and (low is None or (number > low.value if low.exclusive else number >= low.value))
        and (high is None or (number < high.value if high.exclusive else number <= high.value))
    )
