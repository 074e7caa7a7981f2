"""Seeded schemas, and values that fit them. Independent of the code under test."""

import jsonschema

NAMES = [
    "path",
    "a",
    "ab",
    "城市",
    "R&D",
    'say "hi"',
    "x y",
    "a/b",
    "",
    "$ref",
    "back\\slash",
    "é",
    "0",
]
TEXTS = [
    "",
    "a",
    "héllo",
    'q"uote',
    "line\nbreak",
    "C:\\tmp",
    "🌤🌤",
    "<|tool_call_end|>",
    "<|sep|>",
    " x ",
]
NUMBERS = [0, 1, -1, 7, 10, 99, 100, -250, 0.5, -0.25, 1e-07, 12.75, 1000000, 3.0e21]


def make_schema(rng):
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


def _object(rng, depth):
    names = rng.sample(NAMES, rng.randint(1, 6 if depth == 0 else 3))
    schema = {"type": "object", "properties": {name: _schema(rng, depth + 1) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.5]
    if rng.random() < 0.4:
        schema["additionalProperties"] = rng.choice([False, False, True, {"type": "integer"}])
    return schema


def _some(rng, **keywords):
    return {key: value for key, value in keywords.items() if rng.random() < 0.6}


def _schema(rng, depth):
    low, size = rng.choice([-300, -2, 0, 1, 8, 95]), rng.randint(0, 3)
    high = low + rng.choice([2, 9, 1500])
    lower, upper = (
        rng.choice(["minimum", "exclusiveMinimum"]),
        rng.choice(["maximum", "exclusiveMaximum"]),
    )
    makers = [
        lambda: {"type": "string"},
        lambda: {"type": "string"} | _some(rng, minLength=size, maxLength=rng.choice([3, 6, 200])),
        lambda: {"type": "integer"} | _some(rng, **{lower: low, upper: high}),
        lambda: {"type": "number"} | _some(rng, **{lower: low + 0.25, upper: high + 0.5}),
        lambda: {"type": rng.sample(["string", "integer", "boolean", "null"], rng.randint(1, 3))},
        lambda: {"enum": rng.sample([*TEXTS, 1, 2.5, None, True], 3)},
        lambda: {
            "type": "string",
            "pattern": rng.choice(["^[a-z]{1,4}$", r"^\d+(-\d+)?$", "^a|b$"]),
        },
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


def make_value(rng, root, schema=None):
    """A value that fits, with its keys in any order."""
    schema = root if schema is None else schema
    if "$ref" in schema:
        name = schema["$ref"].removeprefix("#/$defs/")
        return make_value(rng, root, root["$defs"].get(name, root))
    if "anyOf" in schema:
        return make_value(rng, root, rng.choice(schema["anyOf"]))
    if schema.get("type") == "object":
        keys = [k for k in schema["properties"] if k in schema["required"] or rng.random() < 0.4]
        members = [(key, make_value(rng, root, schema["properties"][key])) for key in keys]
        if schema.get("additionalProperties"):
            members.append((rng.choice(["pat", "paths", "abc", "其他"]), 5))
        return dict(rng.sample(members, len(members)))
    if schema.get("type") == "array":
        count = rng.randint(schema.get("minItems", 0), schema.get("maxItems", 3))
        return [make_value(rng, root, schema["items"]) for _ in range(count)]
    bounds = [value for key, value in schema.items() if key.lower().endswith("imum")]
    near = [bound + step for bound in bounds for step in (-1, 0, 1)]
    numbers = [n for n in NUMBERS + near if type(n) is int or schema.get("type") == "number"]
    pool = [*TEXTS, "12-5", "abc", *numbers, True, None, [1, {"k": "v"}], *schema.get("enum", ())]
    return rng.choice(list(filter(jsonschema.Draft202012Validator(schema).is_valid, pool)))
