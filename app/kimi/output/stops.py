"""When a turn ends, and finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from typing import NamedTuple


class StopRules(NamedTuple):
    strings: Sequence[str] = ()
    ignore_eos: bool = False
    min_tokens: int = 0  # no stop string is looked for in this many tokens


DEFAULT_STOP_RULES = StopRules()


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """Returns the text that is safe to send. A possible start of a stop string is held back."""
        if self.found is not None:
            return ""
        text, self._held = self._held + text, ""
        hits = [(text.index(s) + len(s), -len(s), s) for s in self._strings if s in text]
        if hits:
            end, _, self.found = min(hits)
            return text[: end - len(self.found)]
        start = min(_partial_match(text, string) for string in self._strings)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match(text: str, string: str) -> int:
    """Where the longest ending of `text` that begins `string` starts."""
    start = text.find(string[0], max(0, len(text) - len(string) + 1))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return start if start >= 0 else len(text)
