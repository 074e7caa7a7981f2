"""A custom tool's input, taken out of the JSON arguments that the model writes."""

import json
import re

from app.api.tools import FREE_TEXT_KEY

_OPENING = re.compile(rf'\s*\{{\s*"{FREE_TEXT_KEY}"\s*:\s*"')
_MAX_OPENING_CHARS = 256
_HEX, _HIGH = "[0-9a-fA-F]", r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_ESCAPE = re.compile(rf'{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\["\\/bfnrt]')
_INCOMPLETE_ESCAPE = re.compile(rf"(?:{_HIGH})?(?:\\(?:u{_HEX}{{0,3}})?)?")
_PLAIN = re.compile(r'[^"\\]+')
_SURROGATE = re.compile("[\ud800-\udfff]")


class FreeText:
    """Decodes the string of `{"input": "..."}` as it arrives. How it is split changes nothing."""

    def __init__(self) -> None:
        self._held = ""
        self._opened = self._closed = False

    def feed(self, fragment: str) -> str:
        if self._closed:
            return ""
        self._held += fragment
        if not self._opened:
            opening = _OPENING.match(self._held, 0, _MAX_OPENING_CHARS)
            if opening is None:
                return ""
            self._held, self._opened = self._held[opening.end() :], True
        return self._decode()

    def close(self) -> str:
        """The rest. Arguments of another shape are passed on, so that nothing is lost."""
        if self._opened:
            return ""
        try:
            value = json.loads(self._held, strict=False)
        except (ValueError, RecursionError):
            return self._held
        if isinstance(value, dict) and (FREE_TEXT_KEY in value or len(value) == 1):
            value = value.get(FREE_TEXT_KEY, next(iter(value.values())))
        return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else self._held

    def _decode(self) -> str:
        text, position, pieces = self._held, 0, []
        while not _INCOMPLETE_ESCAPE.fullmatch(text, position):
            if text[position] == '"':
                self._closed = True
                break
            if found := _PLAIN.match(text, position):
                pieces.append(found[0])
            elif found := _ESCAPE.match(text, position):
                pieces.append(_SURROGATE.sub("\ufffd", json.loads(f'"{found[0]}"')))
            else:  # a backslash that escapes nothing
                pieces.append("\\")
            position = found.end() if found else position + 1
        self._held = text[position:]
        return "".join(pieces)


def free_text(arguments: str) -> str:
    decoder = FreeText()
    return decoder.feed(arguments) + decoder.close()
