"""The tools of a request, as the parser needs them."""

import re
from typing import Any

import partial_json_parser

from app.protocol.conversation import Json
from app.schema.coerce import FREE, Coercer, Shape
from app.schema.normalize import Schema, SchemaTooLarge
from app.schema.validate import accepts


class Toolset:
    def __init__(self, parameters: dict[str, Json], budget: int) -> None:
        self._schemas = {name: Schema(root, budget) for name, root in parameters.items()}
        self._shapes: dict[str, Shape] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def shape(self, name: str) -> Shape:
        if name in self._schemas and name not in self._shapes:
            schema = self._schemas[name]
            self._shapes[name] = Shape(schema, [schema.root])
        return self._shapes.get(name, FREE)

    def accepts(self, name: str, arguments: Any) -> bool:
        try:
            return (
                name in self
                and isinstance(arguments, dict)
                and accepts(self._schemas[name], arguments)
            )
        except (SchemaTooLarge, RecursionError):
            return True  # too large to check is not known to be wrong

    def named_in(self, call_id: str) -> str | None:
        """The declared name inside an id that a client's history taught the model."""
        core = _letters(re.sub(r"^functions|[\W_]*\d*$", "", call_id))
        names = sorted(self._schemas, key=len, reverse=True)
        same = (name for name in names if core and _letters(name) == core)
        inside = (
            name
            for name in names
            if name in call_id and re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W\d_])", call_id)
        )
        return next(same, None) or next(inside, None)

    def fitting(self, arguments: str) -> str | None:
        """The only tool that these arguments suit, even if they are cut short."""
        given = read_cut_object(arguments)
        names = [
            name for name in self._schemas if self.accepts(name, self._coerced(name, arguments))
        ]
        if len(names) != 1:  # most schemas allow unknown keys, so prefer one that lists these
            names = [name for name in names or self._schemas if given.keys() <= self._keys(name)]
        return names[0] if len(names) == 1 else None

    def _coerced(self, name: str, arguments: str) -> Json:
        return read_cut_object(Coercer(self.shape(name)).feed(arguments))

    def _keys(self, name: str) -> set[str]:
        properties = self._schemas[name].root.get("properties")
        return set(properties) if isinstance(properties, dict) else set()


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def read_cut_object(text: str) -> Json:
    """As much of an object as can be read."""
    allowed = partial_json_parser.Allow.ALL & ~partial_json_parser.Allow.SPECIAL
    try:
        value = partial_json_parser.loads(text, allowed | partial_json_parser.Allow.BOOL)
    except Exception:  # it raises IndexError and AssertionError too
        return {}
    return value if isinstance(value, dict) else {}
