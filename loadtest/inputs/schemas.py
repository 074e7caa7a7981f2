"""Seeded JSON Schemas, and values that fit them. Independent of the server's own schema code."""

from collections.abc import Callable
from random import Random
from typing import Any

import jsonschema

Schema = dict[str, Any]

NAMES = [
    "path", "a", "ab", "城市", "R&D", 'say "hi"', "x y", "a/b", "", "$ref", "back\\slash", "é", "0",
]  # fmt: skip
TEXTS = [
    "", "a", "héllo", 'q"uote', "line\nbreak", "C:\\tmp", "🌤🌤", "<|tool_call_end|>", "<|sep|>",
    " x ",
]  # fmt: skip
NUMBERS = [0, 1, -1, 7, 10, 99, 100, -250, 0.5, -0.25, 1e-07, 12.75, 1000000, 3.0e21]
_WORDS = "the quick brown fox jumps over a lazy dog while seven engineers watch their graphs "
_PROSE = 'Run `make test`, then read "notes.txt" (héllo, 城市): 42 files in C:\\tmp changed. '


def _filled(text: str, length: int) -> str:
    return (text * (length // len(text) + 1))[:length]


# Each pattern, with a way to write a matching string of a given length, from 8 characters up.
PATTERNS: dict[str, Callable[[int], str]] = {
    ".+": lambda length: _filled(_PROSE, length),
    ".*": lambda length: _filled(_PROSE, length),
    r"\S": lambda length: _filled(_PROSE, length),
    r".*\S.*": lambda length: _filled(_PROSE, length),
    "^.+$": lambda length: _filled(_PROSE, length),
    "^[^/]+$": lambda length: _filled(_PROSE, length),
    "^[a-zA-Z ]*$": lambda length: _filled(_WORDS, length),
    "^[a-z0-9_-]+$": lambda length: _filled(_WORDS.replace(" ", "_"), length),
    "^[a-z]+(-[a-z]+)*$": lambda length: _filled(_WORDS.replace(" ", "-"), length - 1) + "z",
    r"^\d+(-\d+)?$": lambda length: _filled("1234567", length - 2) + "-5",
    "^[^ @]+@[^ @]+$": lambda length: _filled(_WORDS.replace(" ", "."), length - 5) + "@a.io",
    r"^src/|\.py$": lambda length: _filled(_WORDS.replace(" ", "/"), length - 3) + ".py",
    "^a|b$": lambda length: _filled(_WORDS, length - 1) + "b",
}


def make_schema(rng: Random) -> Schema:
    root = _object(rng, 0)
    root["$defs"] = {
        "leaf": _schema(rng, 3),
        "node": {
            "type": "object",
            "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
            "required": ["next"],
        },
    }
    if rng.random() < 0.2:
        root["$id"] = "urn:example:tool"
    if rng.random() < 0.2:
        root["properties"]["child"] = {"$ref": "#"}
    return root


def _object(rng: Random, depth: int) -> Schema:
    names = rng.sample(NAMES, rng.randint(1, 9 if depth == 0 else 3))
    properties = {name: _schema(rng, depth + 1) for name in names}
    schema: Schema = {"type": "object", "properties": properties}
    schema["required"] = [name for name in names if rng.random() < 0.5]
    if rng.random() < 0.5:
        schema["additionalProperties"] = rng.choice([False, True, True, {"type": "integer"}])
    return schema


def _some(rng: Random, **keywords: float) -> Schema:
    return {key: value for key, value in keywords.items() if rng.random() < 0.6}


def _schema(rng: Random, depth: int) -> Schema:
    low, size = rng.choice([-300, -2, 0, 1, 8, 95]), rng.randint(0, 3)
    high = low + rng.choice([2, 9, 1500])
    lower = rng.choice(["minimum", "exclusiveMinimum"])
    upper = rng.choice(["maximum", "exclusiveMaximum"])
    string = {"type": "string"}
    makers: list[Callable[[], Schema]] = [
        lambda: dict(string),
        lambda: string | _some(rng, minLength=size, maxLength=rng.choice([3, 6, 200, 1_000])),
        lambda: {"type": "integer"} | _some(rng, **{lower: low, upper: high}),
        lambda: {"type": "number"} | _some(rng, **{lower: low + 0.25, upper: high + 0.5}),
        lambda: {"type": rng.sample(["string", "integer", "boolean", "null"], rng.randint(1, 3))},
        lambda: {"enum": rng.sample([*TEXTS, 1, 2.5, None, True, [1, "a"], {"k": []}], 3)},
        lambda: (
            string
            | {"pattern": rng.choice(list(PATTERNS))}
            | _some(rng, minLength=size, maxLength=rng.choice([12, 64, 254, 1_000]))
        ),
        lambda: {},
    ]
    if depth < 3:
        makers += [
            lambda: _object(rng, depth),
            lambda: (
                {"type": "array", "items": _schema(rng, depth + 1)}
                | _some(rng, minItems=size, maxItems=size + 1)
            ),
            lambda: {"anyOf": [_schema(rng, depth + 1), _schema(rng, depth + 1)]},
            lambda: {"$ref": rng.choice(["#/$defs/leaf", "#/$defs/node"])},
        ]
    return rng.choice(makers)()


def make_value(rng: Random, root: Schema, string_length: int = 0) -> Any:
    """A value that fits, with its keys in any order. With `string_length`, its strings are that
    long, or as long as they may be."""

    def value(schema: Schema) -> Any:
        if "$ref" in schema:
            return value(root["$defs"].get(schema["$ref"].removeprefix("#/$defs/"), root))
        if "anyOf" in schema:
            return value(rng.choice(schema["anyOf"]))
        if schema.get("type") == "object":
            properties = schema["properties"]
            keys = [key for key in properties if key in schema["required"] or rng.random() < 0.4]
            members = [(key, value(properties[key])) for key in keys]
            if schema.get("additionalProperties"):
                members.append((rng.choice(["pat", "paths", "abc", "其他"]), 5))
            return dict(rng.sample(members, len(members)))
        if schema.get("type") == "array":
            count = rng.randint(schema.get("minItems", 0), schema.get("maxItems", 3))
            return [value(schema["items"]) for _ in range(count)]
        if "pattern" in schema or (string_length and schema.get("type") == "string"):
            length = min(string_length or rng.randint(8, 30), schema.get("maxLength", 2**30))
            return PATTERNS[schema.get("pattern", ".*")](length)
        return _scalar(rng, schema)

    return value(root)


def _scalar(rng: Random, schema: Schema) -> Any:
    bounds = [value for key, value in schema.items() if key.lower().endswith("imum")]
    near = [bound + step for bound in bounds for step in (-1, 0, 1)]
    numbers = [n for n in NUMBERS + near if type(n) is int or schema.get("type") == "number"]
    pool = [*TEXTS, "abc", *numbers, True, None, [1, {"k": "v"}], *schema.get("enum", ())]
    return rng.choice(list(filter(jsonschema.Draft202012Validator(schema).is_valid, pool)))
