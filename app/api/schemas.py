"""Gemini's dialect of JSON Schema, whose types are in upper case."""

from typing import Any

from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Json

_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")
_VALUES = ("const", "enum", "default", "example", "examples")  # these hold data, not schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def with_standard_types(schema: Json, adaptations: Adaptations) -> Json:
    standard = schema if adaptations.strict else _lowered(schema)
    if standard == schema:
        return schema
    adaptations.record(Adaptation.SHAPE_CONVERTED)
    return standard


def _lowered(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_lowered, node))
    if not isinstance(node, dict):
        return node
    return {keyword: _lowered_member(keyword, value) for keyword, value in node.items()}


def _lowered_member(keyword: str, value: Any) -> Any:
    if keyword == "type" and isinstance(value, list):
        return [name.lower() if name in _TYPES else name for name in value]
    if keyword == "type" and value in _TYPES:
        return value.lower()
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: _lowered(member) for name, member in value.items()}
    return value if keyword in _VALUES else _lowered(value)
