"""Writing a prompt as token ids, through one door for structure and another for text."""

import json
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from app.kimi.prompt.images import Picture
from app.kimi.vocabulary import Vocabulary
from app.protocol.conversation import Image, Json, Tool
from app.util.cache import Cache

SegmentCache = Cache[tuple[Any, ...], bytes]


class PromptWriter:
    """Collects ids as 32-bit integers. An agent resends its history, so segments are cached."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        cache: SegmentCache,
        salt: str,
        read_image: Callable[[Image], Picture],
    ) -> None:
        self._vocabulary, self._cache, self._salt = vocabulary, cache, salt
        self._read_image = read_image
        self._control = _control_segments(vocabulary)
        self._segments: list[bytes] = []
        self.pictures: list[Picture] = []

    def control(self, name: str) -> None:
        self._segments.append(self._control[name])

    def text(self, text: str) -> None:
        """One segment of ordinary tokens."""
        if text:
            key = (self._salt, text)
            ids = self._cache.get(key)
            if ids is None:
                ids = self._encode(text)
                self._cache.put(key, ids, text.__sizeof__() + len(ids))
            self._segments.append(ids)

    def declaration(self, tools: list[Tool], describe: Callable[[list[Json]], str]) -> None:
        """The text that `describe` gives for the tools, which is only built on a cache miss."""
        declarations = [tool.declaration for tool in tools]
        source = msgspec.json.encode(declarations)
        key = (self._salt, describe, source)
        ids = self._cache.get(key)
        if ids is None:
            ids = self._encode(describe(declarations))
            self._cache.put(key, ids, len(source) + len(ids))
        self._segments.append(ids)

    def image(self, image: Image, heading: str) -> None:
        """The placeholder, with one pad for the Engine to repeat."""
        picture = self._read_image(image)
        self.pictures.append(picture)
        self.control("<|media_begin|>")
        self.text(heading.format(width=picture.width, height=picture.height))
        for name in ("<|media_content|>", "<|media_pad|>", "<|media_end|>"):
            self.control(name)

    def ids(self) -> bytes:
        return b"".join(self._segments)

    def _encode(self, text: str) -> bytes:
        return array("i", self._vocabulary.encode(text)).tobytes()


@cache
def _control_segments(vocabulary: Vocabulary) -> dict[str, bytes]:
    return {name: array("i", [token]).tobytes() for name, token in vocabulary.control.items()}


def compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
