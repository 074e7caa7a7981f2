"""A schema's `pattern` as an automaton over characters."""

import re
import warnings
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from app.kimi.grammar.strings import EVERY, Ranges, complement

MAX_LENGTH, MAX_NODES = 2_000, 1_500
END, ANYTHING = 0, 1  # the nodes at which the string must end, and may go on in any way
Edge = tuple[Ranges | None, int]  # a character out of the ranges, or none; and the next node
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "SPACE": ((9, 13), (32, 32)),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
}


class Unsupported(Exception):
    """The pattern is invalid, too large, or uses look-around or back-references."""


class Automaton:
    """Built from the end: each step returns the node that matches its part and then `rest`."""

    def __init__(self, pattern: str) -> None:
        if len(pattern) > MAX_LENGTH:
            raise Unsupported
        self.pattern = pattern
        self.edges: list[list[Edge]] = [[], [(None, END), (EVERY, ANYTHING)]]
        self._anchored = False
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = _parser.parse(pattern)
            if parsed.state.flags & ~re.UNICODE:
                raise Unsupported
            self.start = self._sequence(parsed, ANYTHING, head=True, tail=True)
        except (re.error, RecursionError, OverflowError, ValueError):
            raise Unsupported from None
        if not self._anchored:
            self.start = self._node([(None, self.start), (EVERY, len(self.edges))])
        self.shortest, most = parsed.getwidth()
        closed = self._anchored and str(parsed[-1][1]) == "AT_END"
        self.longest = most if closed and most < _parser.MAXREPEAT - 1 else float("inf")

    def may_always_end_after(self, count: int) -> bool:
        """Whether every start of a match that is longer than `count` is a match itself."""
        nodes = {self.start}
        for _ in range(count):
            nodes = self._after_a_character(self._reach(nodes, reading=False))
        later = self._after_a_character(self._reach(nodes, reading=True))
        return all(END in self._reach([node], reading=False) for node in later)

    def _after_a_character(self, nodes: set[int]) -> set[int]:
        return {to for node in nodes for ranges, to in self.edges[node] if ranges is not None}

    def _reach(self, nodes: Iterable[int], reading: bool) -> set[int]:
        found = set(todo := list(nodes))
        while todo:
            for ranges, to in self.edges[todo.pop()]:
                if (reading or ranges is None) and to not in found:
                    found.add(to)
                    todo.append(to)
        return found

    def _node(self, edges: list[Edge]) -> int:
        if len(self.edges) > MAX_NODES:
            raise Unsupported
        self.edges.append(edges)
        return len(self.edges) - 1

    def _sequence(self, items: Any, rest: int, head: bool = False, tail: bool = False) -> int:
        for place in reversed(range(len(items))):
            operator, operand = items[place]
            first, last = head and place == 0, tail and place == len(items) - 1
            rest = self._item(str(operator), operand, rest, first, last)
        return rest

    def _item(self, operator: str, operand: Any, rest: int, head: bool, tail: bool) -> int:
        if operator == "AT" and head and str(operand).startswith("AT_BEGINNING"):
            self._anchored = True
            return rest
        if operator == "AT" and tail and str(operand).startswith("AT_END"):
            return END
        if operator == "SUBPATTERN" and not (operand[1] or operand[2]):
            return self._sequence(operand[3], rest, head, tail)
        if operator == "BRANCH":
            return self._node([(None, self._sequence(way, rest, head, tail)) for way in operand[1]])
        if operator in ("MAX_REPEAT", "MIN_REPEAT"):
            return self._repeat(operand[0], operand[1], operand[2], rest)
        return self._node([(_ranges(operator, operand), rest)])

    def _repeat(self, least: int, most: int, items: Any, rest: int) -> int:
        node = rest
        if most == _parser.MAXREPEAT:
            node = self._node([(None, rest)])
            self.edges[node].append((None, self._sequence(items, node)))
        else:
            for _ in range(most - least):
                node = self._node([(None, rest), (None, self._sequence(items, node))])
        for _ in range(least):
            node = self._node([(None, self._sequence(items, node))])
        return node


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
