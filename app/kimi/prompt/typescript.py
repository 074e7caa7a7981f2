"""Tools as the TypeScript that K2.5 and later were trained on, quirks included."""

import json
from typing import Any

from app.protocol.conversation import Json

_STEP = "  "
_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_LISTED_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"} | {
    name: name for name in ("string", "number", "boolean", "null")
}
_ENUM_TYPES: dict[str, Any] = {
    "string": str,
    "number": (int, float),
    "integer": int,
    "boolean": bool,
}


class Inexpressible(Exception):
    """Moonshot's converter fails on this schema."""


def declare_in_typescript(declarations: list[Json]) -> str:
    ordered = json.loads(json.dumps(declarations, sort_keys=True))
    try:
        functions = [_Function().declare(tool["function"]) for tool in ordered]
    except (TypeError, AttributeError, KeyError, RecursionError) as error:  # a malformed keyword
        raise Inexpressible from error
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(functions) + "\n}\n"


class _Function:
    """Declares one function, with the interfaces that its schema defines."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._interfaces: dict[str, str] = {}
        self._defining = 0  # how many `$defs` tables enclose the current schema
        self._refers_to_root = False

    def declare(self, function: Json) -> str:
        parameters = function.get("parameters") or {}
        argument = self._object(parameters, "")
        lines = list(self._interfaces.values())
        if self._refers_to_root:
            fields = self._fields(parameters, sorted(parameters.get("properties", {})), _STEP)
            lines.insert(0, f"interface parameters {_braces(fields, '')}")
            argument = "parameters"
        lines.append(
            f"{_description(function, '')}type {function['name']} = (_: {argument}) => any;"
        )
        return "\n".join(lines)

    def _define(self, definitions: Json) -> None:
        self._known.update(definitions)
        self._defining += 1
        for name, schema in definitions.items():
            if not isinstance(schema, dict):
                raise Inexpressible
            self._interfaces.setdefault(name, "")
            body = self._type(schema, "")
            self._interfaces[name] = f"{_description(schema, '')}interface {name} {body}"
        self._defining -= 1

    def _type(self, schema: Any, indent: str) -> str:
        if schema is True or schema == {}:
            return "any"
        if schema is False:
            return "null"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(member, indent) for member in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_LISTED_TYPES[name] for name in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or {}, indent)
        if not isinstance(kind, str):
            raise Inexpressible
        return "number" if kind == "integer" else kind

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._refers_to_root |= not self._defining
            return "parameters"
        name = reference.rsplit("/", 1)[-1]
        if not reference.startswith("#/$defs/") or name not in self._known:
            raise Inexpressible
        return name

    def _array(self, items: Any, indent: str) -> str:
        deeper = indent + _STEP
        if comments := _comments(items, deeper):
            return f"Array<\n{comments}{deeper}{self._type(items, deeper)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Json, indent: str) -> str:
        self._define(schema.get("$defs", {}))
        required = schema.get("required", [])
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = self._fields(schema, names, indent + _STEP)
        if (extra := schema.get("additionalProperties")) is not None:
            kind = "never" if extra is False else self._type(extra, indent + _STEP)
            fields.append(f"{indent}{_STEP}[k: string]: {kind}")
        return _braces(fields, indent)

    def _fields(self, schema: Json, names: list[str], indent: str) -> list[str]:
        fields = []
        for name in names:
            field = schema["properties"][name]
            mark = "" if name in schema.get("required", []) else "?"
            comments = _comments(field, indent) + _default(field, indent)
            fields.append(f"{comments}{indent}{name}{mark}: {self._type(field, indent)}")
        return fields


def _braces(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _enum(schema: Json) -> str:
    kind = schema.get("type")
    if isinstance(kind, list):
        if len(kind) > 2 or (len(kind) == 2 and "null" not in kind):
            raise Inexpressible
        kind = next((name for name in kind if name != "null"), None)
    values = schema["enum"]
    if kind in _ENUM_TYPES and not all(
        v is None or isinstance(v, _ENUM_TYPES[kind]) for v in values
    ):
        raise Inexpressible
    return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in values)


def _description(schema: Json, indent: str) -> str:
    if not schema.get("description"):
        return ""
    lines = schema["description"].split("\n")
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _comments(schema: Any, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    comments, kind = _description(schema, indent), schema.get("type")
    if isinstance(kind, str) and not schema.keys() & {"$ref", "anyOf", "enum"}:
        found = [f"{key}: {schema[key]}" for key in _CONSTRAINTS.get(kind, ()) if key in schema]
        if found:
            comments += f"{indent}// {', '.join(found)}\n"
    return comments


def _default(schema: Any, indent: str) -> str:
    if isinstance(schema, bool) or (value := schema.get("default")) is None:
        return ""
    shown = value if isinstance(value, int | float) else json.dumps(value, ensure_ascii=False)
    return f"{indent}// Default: {shown}\n"
