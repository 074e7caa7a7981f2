"""The tools of a request, as the parser needs them."""

import re

import partial_json_parser

from app.protocol.conversation import Json
from app.schema.coerce import FREE, Coercer, Shape
from app.schema.normalize import Schema, SchemaTooLarge
from app.schema.references import References
from app.schema.validate import accepts

# The Parser expands schemas on its event loop. This much takes about 10 ms, and a call to a real
# tool needs under a hundredth of it.
MAX_EXPANSION_PER_CALL = 2_500


class Toolset:
    """Immutable, because requests share it. Each call gets a new budget for expanding its schema,
    so the result never depends on what the Parser has seen before, which failover relies on."""

    def __init__(self, parameters: dict[str, Json], budget: int) -> None:
        self._parameters = parameters
        self._references = {name: References(schema) for name, schema in parameters.items()}
        self._budget = min(budget, MAX_EXPANSION_PER_CALL)

    def __contains__(self, name: str) -> bool:
        return name in self._parameters

    def schema(self, name: str) -> Json:
        return self._parameters[name]

    def shape(self, name: str) -> Shape:
        """What the arguments of one call should look like."""
        return self._shape(name, self._budget) if name in self else FREE

    def accepts(self, name: str, arguments: object) -> bool:
        return name in self and self._accepts(name, arguments, self._budget)

    def _expandable(self, name: str, budget: int) -> Schema:
        return Schema(self._parameters[name], budget, references=self._references[name])

    def _shape(self, name: str, budget: int) -> Shape:
        return Shape(self._expandable(name, budget), [self._parameters[name]])

    def _accepts(self, name: str, arguments: object, budget: int) -> bool:
        schema = self._expandable(name, budget)
        try:
            return isinstance(arguments, dict) and accepts(schema, arguments)
        except (SchemaTooLarge, RecursionError):
            return True  # too large to check, so not known to be wrong

    def named_in(self, call_id: str) -> str | None:
        """The declared name inside a call id, which the model may copy from a client's style."""
        core = _letters(re.sub(r"^functions|[\W_]*\d*$", "", call_id))
        names = sorted(self._parameters, key=len, reverse=True)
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
        budget = max(50, self._budget // max(1, len(self._parameters)))  # the tools share one
        names = [name for name in self._parameters if self._suits(name, arguments, given, budget)]
        if len(names) != 1:  # most schemas allow unknown keys, so prefer one that lists these
            names = [name for name in names or self._parameters if given.keys() <= self._keys(name)]
        return names[0] if len(names) == 1 else None

    def _suits(self, name: str, arguments: str, given: Json, budget: int) -> bool:
        coercer = Coercer(self._shape(name, budget))
        coerced = coercer.feed(arguments)
        return self._accepts(name, read_cut_object(coerced) if coercer.changed else given, budget)

    def _keys(self, name: str) -> set[str]:
        properties = self._parameters[name].get("properties")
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
