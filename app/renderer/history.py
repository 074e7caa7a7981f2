"""Parses only what is new in a follow-up request.

An agent resends its tools and its whole history in every turn. The body is split into those
pieces without being parsed, and what each piece gave last time is looked up by its bytes. So it
does not matter where a client changes things: Claude Code moves `cache_control` and rewrites a
line of its system prompt in every request.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.json import Decoder

from app.api.body import parse_json, read_json
from app.api.reading import Reading, ValueReader
from app.api.registry import Api
from app.config.limits import Limits
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Json, Request
from app.protocol.opening import opening_key
from app.util.cache import Cache

__all__ = ["Histories", "opening_key"]

T = TypeVar("T")
ReadCache = Cache[tuple[Hashable, ...], tuple[Any, set[Adaptation]]]
_OBJECT_BYTES = 1_000  # of the objects that one piece becomes, beside its text
_FIELDS, _ITEMS = Decoder(dict[str, Raw]), Decoder(list[Raw])


class Histories:
    def __init__(self, limits: Limits, strict: bool, cache_bytes: int) -> None:
        self._limits, self._strict = limits, strict
        self._cache: ReadCache = Cache(cache_bytes)

    def read(self, api: Api, body: bytes, salt: str) -> Request:
        """Gives the same request as reading the whole body would."""
        reading = _CachedReading(self._limits, self._strict, self._cache, salt)
        return api.read(_split(body, api.history_field), reading)


def _split(body: bytes, history_field: str) -> Json:
    """The body's fields, with the tools and each item of the history left as JSON text."""
    document: Json = {}
    try:
        for name, text in _FIELDS.decode(body).items():
            if name == history_field and memoryview(text)[:1] == b"[":
                document[name] = _ITEMS.decode(text)
            else:
                document[name] = text if name == "tools" else parse_json(bytes(text))
    except (ValueError, RecursionError):  # the lenient parser repairs it, or explains the error
        return read_json(body)
    return document


class _CachedReading(Reading):
    def __init__(self, limits: Limits, strict: bool, cache: ReadCache, salt: str) -> None:
        super().__init__(limits, strict)
        self._cache, self._salt = cache, salt

    def value(self, source: object, where: str, read: ValueReader[T]) -> T:
        if not isinstance(source, Raw):
            return super().value(source, where, read)
        text = bytes(source)
        key = (self._salt, read, where, text)  # images and tools remember where they were
        known = self._cache.get(key)
        if known is None:
            adaptations = Adaptations(self.adaptations.strict)
            known = read(parse_json(text), where, adaptations), adaptations.kinds
            self._cache.put(key, known, 2 * len(text) + _OBJECT_BYTES)
        if known[1]:
            self.adaptations.kinds |= known[1]
        return known[0]
