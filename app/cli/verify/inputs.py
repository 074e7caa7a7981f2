"""The tools, the long prompt and the image that the checks send."""

import base64
import io
from dataclasses import dataclass
from random import Random

import PIL.Image

from app.cli.client.apis import ToolSpec
from app.protocol.conversation import Json


def _object(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _array(items: Json, min_items: int, max_items: int) -> Json:
    return {"type": "array", "items": items, "minItems": min_items, "maxItems": max_items}


_TEXT = {"type": "string", "minLength": 1, "maxLength": 200}

# Each has what models get wrong without a grammar. Sizes are bounded, so that any model finishes.
HARD_TOOLS = (
    ToolSpec(
        "open_ticket",
        "Opens a ticket.",
        _object(
            code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
            severity={"enum": ["low", "high", 3]},
            hours={"type": "number", "exclusiveMinimum": 0.25, "maximum": 40},
            assignee={"type": ["string", "null"], "maxLength": 30},
        ),
    ),
    ToolSpec(
        "edit_file",
        "Applies edits to a file.",
        _object(
            path=_TEXT,
            edits=_array(
                {
                    "anyOf": [
                        _object(kind={"const": "replace"}, old=_TEXT, new=_TEXT),
                        _object(kind={"const": "delete"}, line={"type": "integer", "minimum": 1}),
                    ]
                },
                min_items=2,
                max_items=3,
            ),
        ),
    ),
    ToolSpec(
        "save_plan",
        "Saves a tree of steps.",
        _object(plan={"$ref": "#/$defs/step"})
        | {"$defs": {"step": _object(title=_TEXT, steps=_array({"$ref": "#/$defs/step"}, 0, 2))}},
    ),
)
HARD_TASK = (
    "Do these one at a time. Open ticket WEB-1042: high severity, 1.5 hours, no assignee. "
    'In app.py, replace print("hi") with log("hi") and delete line 7. '
    "Save a plan called Release, with the steps Test and Ship. Then say that you are done."
)

# The schema allows one value, so two replies must agree even where sampling is not repeatable.
FIXED_VALUE = {"line": 'naïve 你好 🦊 "quoted" C:\\tmp\nnext line', "count": 42}
FIXED_SCHEMA = _object(**{key: {"const": value} for key, value in FIXED_VALUE.items()})
FIXED_TOOL = ToolSpec("record", "Records a line and a count.", FIXED_SCHEMA)

LOCKER_TOOL = ToolSpec(
    "locker_code", "Returns the code of a locker.", _object(locker={"type": "integer"})
)

_WORDS = (  # noqa: SIM905 (each is one token)
    "the build test server file cache user request error change review branch release note "
    "failed passed moved started opened after before with without every first last"
).split()


_DOORS = ("vault", "garage", "attic")


@dataclass(frozen=True)
class Haystack:
    """A text with a fact at its start, middle and end. Each turn asks for one that no earlier turn
    has quoted, so only the cached text can give the answer."""

    text: str
    codes: list[str]

    def question(self, number: int) -> str:
        asked = f"What is the code of the {_DOORS[number]}? Give that code alone."
        return asked if number else f"{self.text}\n\n{asked}"


def filler(tokens: int, rng: Random) -> list[str]:
    """Lines of about `tokens` in all. Random words keep them out of the prefix cache."""
    return [" ".join(rng.choices(_WORDS, k=15)) + "." for _ in range(tokens // 16)]


def haystack(tokens: int, rng: Random) -> Haystack:
    lines, codes = filler(tokens, rng), list(map(str, rng.sample(range(100_000, 1_000_000), 3)))
    for door, code, depth in zip(_DOORS, codes, (0.5, 0.1, 0.8), strict=True):
        lines.insert(int(depth * len(lines)), f"The code of the {door} is {code}.")
    return Haystack("\n".join(lines), codes)


def image_part(left: str, right: str) -> Json:
    """A square whose halves have these colours, as a part of a chat message."""
    image, file = PIL.Image.new("RGB", (448, 448), left), io.BytesIO()
    image.paste(right, (224, 0, 448, 448))
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
