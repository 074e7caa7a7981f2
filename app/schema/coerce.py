"""Turning `"640"` into `640` where the schema wants a number, while the arguments stream, and
leaving out an optional member that is null though it may not be.

The scanner follows the JSON's structure and passes every byte on unchanged, except for a value
that cannot fit as it stands: that one is held to its end, and replaced if nothing is lost by it.
Text that is not JSON passes through from the point where it breaks.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from app.schema.normalize import ANYTHING, Branch, Schema, SchemaTooLarge

_SPACE = " \t\r\n"
_STRING_BODY = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_LITERAL = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?")
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")
_MAY_HOLD_JSON = frozenset("[{-0123456789tfn \\")
_MAX_ENCODINGS = 8  # of JSON inside a string inside JSON


class Shape:
    """What may stand at one place in the arguments."""

    def __init__(self, schema: Schema, nodes: list[Any]) -> None:
        self._schema = schema
        try:
            self._branches = [branch for node in nodes for branch in schema.branches(node)]
        except SchemaTooLarge:
            self._branches = ANYTHING
        self.types = {branch.type for branch in self._branches}
        strings = [branch.values for branch in self._branches if branch.type == "string"]
        self.listed_strings = {value for values in strings for value in values or ()}
        self.keeps_strings = None in strings or self.types <= {"string"}
        self.quotes_numbers = bool(strings) and not self.types & {"number", "integer"}
        self._optional = {k for b in self._branches for k in b.properties.keys() - b.required}
        self.has_optional_keys = bool(self._optional)
        self._members: dict[str | int | None, Shape] = {}

    @cached_property
    def _named(self) -> set[str | int]:
        return {key for b in self._branches for key in (*b.properties, *range(len(b.prefix)))}

    def omits_null(self, key: str) -> bool:
        return key in self._optional and "null" not in self.member(key).types

    def member(self, key: str | int) -> "Shape":
        is_distinct = key in self._named or any(b.key_patterns for b in self._branches)
        slot = key if is_distinct else -1 if isinstance(key, int) else None
        if slot not in self._members:
            kind = "array" if isinstance(key, int) else "object"
            owners: list[Branch] = [b for b in self._branches if b.type == kind]
            # In a union, the branches that name a key say what it is.
            owners = [b for b in owners if key in b.properties] or owners
            nodes = {id(node): node for node in (owner.member(key) for owner in owners)}
            unchanged = self._branches is ANYTHING or nodes.keys() <= {id(True), id(False)}
            self._members[slot] = FREE if unchanged else Shape(self._schema, list(nodes.values()))
        return self._members[slot]


FREE = Shape(Schema({}, 0), [True])
_Step = Callable[[str, int], int]


class Coercer:
    def __init__(self, shape: Shape, encodings: int = 0) -> None:
        self.changed = False
        self._encodings = encodings
        self._shape = shape  # of the value that comes next
        self._open: list[tuple[Shape, int | None]] = []  # containers, and an array's item count
        self._step: _Step = self._value
        self._held: list[str] = []
        self._out: list[str] = []
        self._undecided: int | None = None  # where in `_out` a member begins that may be left out
        self._has_no_member = False  # true of the open object, until one is kept
        self._escaped = False
        self._streaming = False  # inside a string that passes through
        self._started = False

    def feed(self, text: str) -> str:
        if self._streaming and not self._escaped and '"' not in text and "\\" not in text:
            return text
        position = 0
        while position < len(text):
            position = self._step(text, position)
        if self._step == self._rest:
            self._undecided = None
        out = "".join(self._out[: self._undecided])
        del self._out[: self._undecided]
        self._undecided = self._undecided and 0
        return out

    def close(self, cut: bool) -> str:
        """What was held back. Blank arguments become `{}`, unless the turn was cut short."""
        if not self._started:
            return "" if cut else "{}"
        return "" if self._step == self._rest else "".join(self._out + self._held)

    def _skip_space(self, text: str, start: int) -> int:
        end = start
        while end < len(text) and text[end] in _SPACE:
            end += 1
        if self._started:
            self._out.append(text[start:end])
        return end

    def _value(self, text: str, position: int) -> int:
        char = text[position]
        if char in _SPACE:
            return self._skip_space(text, position)
        self._started = True
        if char != "n":
            self._undecided = None
        if char == '"' and not self._shape.keeps_strings:
            self._held, self._step = ['"'], self._doubtful_string
            return position + 1
        if char in "-0123456789tfn":
            self._step = self._literal
            return position
        if char == '"':
            self._streaming, self._step = True, self._string
        elif char == "{":
            self._open.append((self._shape, None))
            self._out.append(char)
            self._has_no_member = True
            self._begin_member()
            return position + 1
        elif char == "[":
            self._open.append((self._shape, 0))
            self._shape = self._shape.member(0)
        else:
            self._end_value()  # a closing bracket, or not JSON
            return position
        self._out.append(char)
        return position + 1

    def _begin_member(self) -> None:
        if self._open[-1][0].has_optional_keys:
            self._undecided = len(self._out)
        if not self._has_no_member:
            self._out.append(",")
        self._step = self._key

    def _end_value(self, kept: bool = True) -> None:
        self._held, self._undecided = [], None
        self._has_no_member &= not kept
        self._step = self._after_value if self._open else self._rest

    def _after_value(self, text: str, position: int) -> int:
        char = text[position]
        if char in _SPACE:
            return self._skip_space(text, position)
        container, count = self._open[-1]
        if char in "]}":
            self._open.pop()
            self._end_value()
        elif char != ",":
            self._step = self._rest
            return position
        elif count is None:
            self._begin_member()
            return position + 1
        else:
            self._open[-1] = container, count + 1
            self._shape, self._step = container.member(count + 1), self._value
        self._out.append(char)
        return position + 1

    def _scan_string(self, text: str, start: int) -> tuple[int, bool]:
        """Where this text's share of a string ends, and whether that is its closing quote."""
        end = _STRING_BODY.match(text, start + self._escaped).end()  # type: ignore[union-attr]
        self._escaped = text.startswith("\\", end)
        return min(end + 1, len(text)), text.startswith('"', end)

    def _string(self, text: str, position: int) -> int:
        end, closed = self._scan_string(text, position)
        self._out.append(text[position:end])
        if closed:
            self._streaming = False
            self._end_value()
        return end

    def _doubtful_string(self, text: str, position: int) -> int:
        if text[position] in _MAY_HOLD_JSON:
            self._step = self._held_string
        else:
            self._out.append(self._held.pop())
            self._streaming, self._step = True, self._string
        return position

    def _held_string(self, text: str, position: int) -> int:
        end, closed = self._scan_string(text, position)
        self._held.append(text[position:end])
        if closed:
            source = "".join(self._held)
            self._replace(source, self._unquoted(source))
        return end

    def _literal(self, text: str, position: int) -> int:
        end = _LITERAL.match(text, position).end()  # type: ignore[union-attr]
        hold = self._shape.quotes_numbers or self._undecided is not None
        (self._held if hold else self._out).append(text[position:end])
        if end == len(text):
            return end
        source = "".join(self._held)
        if source == "null" and self._undecided is not None:
            del self._out[self._undecided :]
            self.changed = True
            self._end_value(kept=False)
        else:
            self._replace(source, f'"{source}"' if _NUMBER.fullmatch(source) else None)
        return end

    def _replace(self, source: str, replacement: str | None) -> None:
        self.changed |= replacement is not None
        self._out.append(replacement or source)
        self._end_value()

    def _unquoted(self, source: str) -> str | None:
        types = self._shape.types
        try:
            inner = json.loads(source)
            if inner in self._shape.listed_strings:
                return None
            if "number" in types and _NUMBER.fullmatch(inner):
                return inner
            if "integer" in types and (whole := _WHOLE_NUMBER.fullmatch(inner)):
                return whole[1]
            if {"true": "boolean", "false": "boolean", "null": "null"}.get(inner) in types:
                return inner
            container = {"[": "array", "{": "object"}.get(inner.lstrip(_SPACE)[:1])
            if container in types and self._encodings < _MAX_ENCODINGS:
                load_json(inner)
                inner.encode()  # half a surrogate pair has to stay escaped
                return Coercer(self._shape, self._encodings + 1).feed(inner)
        except ValueError:
            pass
        return None

    def _key(self, text: str, position: int) -> int:
        if text[position] in _SPACE:
            return self._skip_space(text, position)
        if text[position] != '"':
            self._step = self._after_value
            return position
        self._key_parts, self._step = ['"'], self._key_string
        self._out.append('"')
        return position + 1

    def _key_string(self, text: str, position: int) -> int:
        end, closed = self._scan_string(text, position)
        self._out.append(text[position:end])
        self._key_parts.append(text[position:end])
        if closed:
            container = self._open[-1][0]
            try:
                key = json.loads("".join(self._key_parts))
                self._shape, may_go = container.member(key), container.omits_null(key)
            except ValueError:
                self._shape, may_go = FREE, False
            if not may_go:
                self._undecided = None
            self._step = self._colon
        return end

    def _colon(self, text: str, position: int) -> int:
        if text[position] in _SPACE:
            return self._skip_space(text, position)
        if text[position] != ":":
            self._step = self._rest
            return position
        self._out.append(":")
        self._step = self._value
        return position + 1

    def _rest(self, text: str, position: int) -> int:
        """Past the value, or past where the JSON broke. Only final whitespace is left out."""
        if kept := text[position:].rstrip(_SPACE):
            self._out += [*self._held, kept]
            self._held = []
        self._held.append(text[position + len(kept) :])
        return len(text)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def load_json(text: str) -> Any:
    """Strict JSON, or ValueError."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
