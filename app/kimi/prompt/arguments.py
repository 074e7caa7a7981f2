"""Splits a call's JSON arguments into the typed elements of K3's prompt."""

import json
import re

_DECODER = json.JSONDecoder(strict=False)
_PUNCTUATION = re.compile(r"[ \t\r\n]*(.?)[ \t\r\n]*", re.DOTALL)
_TYPES = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def typed_members(text: str) -> list[tuple[str, str, str]]:
    """An object's (key, type, value), one level deep. Only strings are decoded, so that the
    model sees its own bytes again."""

    def after(position: int, expected: str) -> tuple[str, int]:
        match = _PUNCTUATION.match(text, position)
        if not (match and match[1] and match[1] in expected):
            raise ValueError
        return match[1], match.end()

    mark, position = after(0, "{")
    members: list[tuple[str, str, str]] = []
    if text.startswith("}", position):
        return members
    while mark != "}":
        key, position = _DECODER.raw_decode(text, position)
        _, start = after(position, ":")
        value, position = _DECODER.raw_decode(text, start)
        if not isinstance(key, str):
            raise ValueError
        if isinstance(value, str):
            members.append((key, "string", value))
        else:
            members.append((key, _TYPES.get(text[start], "number"), text[start:position]))
        mark, position = after(position, ",}")
    return members
