"""Parses only what is new in a follow-up request.

An agent resends its tools and its whole history in every turn. The body is split into those
items without being parsed, and what each item gave last time is looked up by its bytes. So it
does not matter where a client changes things: Claude Code moves `cache_control` and rewrites a
line of its system prompt in every request.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.json import Decoder, encode

from app.api.body import parse_json, read_json
from app.api.reading import Reading, ValueReader
from app.api.registry import Api
from app.config.limits import Limits
from app.protocol.adaptations import Adaptations
from app.protocol.conversation import Json, Request
from app.util.cache import Cache

T = TypeVar("T")
ReadCache = Cache[tuple[Hashable, ...], tuple[Any, Adaptations | None]]
_OBJECT_BYTES = 1_000  # of the objects that one item becomes, beside its text
# Parses two levels deep, and only scans what lies below.
_OUTLINE = Decoder(dict[str, list[Raw] | dict[str, Raw] | str | int | float | bool | None])


class Histories:
    def __init__(self, limits: Limits, cache_bytes: int) -> None:
        self._limits = limits
        self._cache: ReadCache = Cache(cache_bytes)

    def read(self, api: Api, body: bytes, salt: str, strict: bool = False) -> Request:
        """Gives the same request as reading the whole body would."""
        reading = _CachedReading(self._limits, strict, self._cache, salt)
        document = read_json(body) if api.is_raw else _split(body, api.history_field)
        request = api.read(document, reading)
        request.other_fields = {name: document[name] for name in document.keys() - api.field_names}
        return request


def _split(body: bytes, history_field: str) -> Json:
    """The body's fields, with the tools and each item of the history left as JSON text."""
    try:
        outline = _OUTLINE.decode(body)
    except (ValueError, RecursionError):  # the lenient parser repairs it, or explains the error
        return read_json(body)
    document: Json = {}
    for name, value in outline.items():
        if name == "tools":
            document[name] = Raw(encode(value))
        elif name != history_field and isinstance(value, list | dict):
            document[name] = parse_json(encode(value))
        else:
            document[name] = value
    return document


class _CachedReading(Reading):
    def __init__(self, limits: Limits, strict: bool, cache: ReadCache, salt: str) -> None:
        super().__init__(limits, strict)
        self._cache, self._scope = cache, f"{strict:d}{salt}"

    def value(self, source: object, where: str, read: ValueReader[T]) -> T:
        if not isinstance(source, Raw):
            return super().value(source, where, read)
        text = bytes(source)
        key = (self._scope, read, where, text)  # parts keep their `where`
        known = self._cache.get(key)
        if known is None:
            adaptations = Adaptations(self.adaptations.strict)
            known = (
                read(parse_json(text), where, adaptations),
                adaptations if adaptations.kinds else None,
            )
            self._cache.put(key, known, 2 * len(text) + _OBJECT_BYTES)
        if known[1]:
            self.adaptations.include(known[1])
        return known[0]
