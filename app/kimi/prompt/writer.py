"""Writes a prompt as token ids. Control tokens and text have separate methods, so that no text
can become a control token."""

import json
import sys
from array import array
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVarTuple

import msgspec

from app.kimi.vocabulary import Vocabulary
from app.protocol.conversation import Json, Picture, Tool
from app.util.cache import Cache

SegmentCache = Cache[tuple[Hashable, ...], bytes]
Arguments = TypeVarTuple("Arguments")
ID_BYTES = 4
_SHORT_CHARS = 64  # tag names, roles and the like, which many messages share
_ARGUMENT_BYTES = 500
_CHUNK_CHARS = 400_000  # Moonshot's tokenizer cuts text this often, so cutting here changes no id


class PromptWriter:
    """Collects ids as 32-bit integers. An agent resends its history, so segments are cached."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        cache: SegmentCache,
        salt: str,
        max_encoded_tokens: int = sys.maxsize,
    ) -> None:
        """Past `max_encoded_tokens`, text is only measured, and the ids are not a prompt."""
        self._vocabulary, self._cache, self._salt = vocabulary, cache, salt
        self._control = _control_segments(vocabulary)
        self._segments: list[bytes] = []
        self._max_encoded_tokens = max_encoded_tokens
        self._encoded_tokens = self._encoded_chars = self._skipped_chars = 0
        self._encoded_bytes = 0  # the memory of the text that has been encoded
        self._in_message = False
        self.pictures: list[Picture] = []

    def control(self, name: str) -> None:
        self._segments.append(self._control[name])

    def text(self, text: str) -> None:
        """Writes one segment of ordinary tokens."""
        if self._in_message and len(text) > _SHORT_CHARS:  # the whole message will be cached
            self._segments.append(self._encode(text))
        elif text:
            key = (self._salt, text)
            ids = self._cache.get(key) or self._store(key, self._encode(text), text.__sizeof__())
            self._segments.append(ids)

    def message(
        self, write: Callable[["PromptWriter", *Arguments], None], *arguments: *Arguments
    ) -> None:
        """Calls `write`, or writes what it wrote for the same arguments before.

        Strings keep their hashes from turn to turn, so an old message costs one dictionary lookup.
        """
        key = (self._salt, write, arguments)
        if ids := self._cache.get(key):
            self._segments.append(ids)
            return
        start, pictures, size = len(self._segments), len(self.pictures), self._encoded_bytes
        self._in_message = True
        write(self, *arguments)
        self._in_message = False
        if len(self.pictures) == pictures:  # an image has to be collected each time
            ids = b"".join(self._segments[start:])
            self._store(key, ids, self._encoded_bytes - size + _ARGUMENT_BYTES)

    def declaration(self, tools: list[Tool], describe: Callable[[list[Json]], str]) -> None:
        """Writes the text that `describe` gives for the tools, which is built only on a miss."""
        declarations = [tool.declaration for tool in tools]
        key = (self._salt, describe, msgspec.json.encode(declarations))
        ids = self._cache.get(key)
        if ids is None:
            ids = self._store(key, self._encode(describe(declarations)), len(key[-1]))
        self._segments.append(ids)

    def picture(self, picture: Picture, heading: str) -> None:
        """Writes the placeholder, with one pad for the Engine to repeat."""
        self.pictures.append(picture)
        self.control("<|media_begin|>")
        self.text(heading)
        for name in ("<|media_content|>", "<|media_pad|>", "<|media_end|>"):
            self.control(name)

    def ids(self) -> bytes:
        return b"".join(self._segments)

    def skipped_tokens(self) -> int:
        """An estimate for the text that was only measured, at the rate of the text before it."""
        return self._skipped_chars * self._encoded_tokens // max(1, self._encoded_chars)

    def _encode(self, text: str) -> bytes:
        ids = array("i")
        for start in range(0, len(text), _CHUNK_CHARS):
            if self._encoded_tokens > self._max_encoded_tokens:
                self._skipped_chars += len(text) - start
                break
            chunk = text[start : start + _CHUNK_CHARS]
            tokens = self._vocabulary.encode(chunk)
            self._encoded_tokens += len(tokens)
            self._encoded_chars += len(chunk)
            ids.fromlist(tokens)
        self._encoded_bytes += text.__sizeof__()
        return ids.tobytes()

    def _store(self, key: tuple[Hashable, ...], ids: bytes, key_bytes: int) -> bytes:
        if not self._skipped_chars:
            self._cache.put(key, ids, key_bytes + len(ids))
        return ids


@cache
def _control_segments(vocabulary: Vocabulary) -> dict[str, bytes]:
    return {name: array("i", [token]).tobytes() for name, token in vocabulary.control.items()}


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
