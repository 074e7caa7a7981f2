"""Validation by the whole of JSON Schema 2020-12, for strict tools and answers.

A schema decides how long this takes, so run it in a child process.
"""

import json
import re
from decimal import Decimal

from jsonschema_rs import Draft202012Validator, ValidationError

from app.protocol.conversation import Json
from app.schema.references import subschemas

_MAY_REFUSE_NULL = (
    "type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else",
)  # fmt: skip


class InvalidSchema(Exception):
    """Nothing can be validated against it."""


def validator(schema: Json) -> Draft202012Validator:
    schema = json.loads(json.dumps(schema))
    for node, _ in list(subschemas(schema)):
        _modernize(node)
    try:
        return Draft202012Validator(schema, validate_formats=False, offline=True)
    except ValidationError as error:
        raise InvalidSchema(f"at {_pointer(error)}, {error.message[:200]}") from None
    except ValueError as error:
        raise InvalidSchema(str(error)[:200]) from None


def violation(schema: Json, text: str) -> str | None:
    """What is wrong with a JSON text, or None if it is valid."""
    validate = validator(schema).validate
    try:
        validate(json.loads(text, parse_float=Decimal, parse_constant=int))
    except ValidationError as error:
        return f"at {_pointer(error)}, {error.message[:200]}"
    except (ValueError, RecursionError):
        return "it is not JSON"
    return None


def _pointer(error: ValidationError) -> str:
    return "/" + "/".join(map(str, error.instance_path))[:200]


def _modernize(node: Json) -> None:
    """Rewrites the forms of older drafts, OpenAPI and Python, which `normalize.py` reads too."""
    node.pop("$schema", None)
    if isinstance(name := node.get("$id"), str) and name.startswith("#"):
        node["$anchor"] = node.pop("$id")[1:]
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("pattern"), str):
        node["pattern"] = re.sub(r"\\.", lambda m: "$" if m[0] == r"\Z" else m[0], node["pattern"])
    if node.get("nullable") is True:
        conditions = {key: node.pop(key) for key in _MAY_REFUSE_NULL if key in node}
        node["anyOf"] = [conditions, {"type": "null"}]
