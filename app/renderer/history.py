"""Reading only what a chat request adds to the one before it.

An agent's next body starts with the bytes of its last one, up to the end of the messages. Equal
bytes from the first on leave a JSON reader in an equal state, so those need not be read again.
"""

import contextlib
import re
from collections.abc import Callable
from zlib import crc32

import msgspec

from app.protocol.conversation import Message, Request
from app.protocol.errors import ApiError
from app.util.cache import Cache

SMALLEST_BYTES = 32 << 10  # below this, remembering costs more than it saves
_MESSAGE_OVERHEAD = 500
_FIRST_USER_MESSAGE = re.compile(rb'"role" ?: ?"user"')


class _Outline(msgspec.Struct):
    messages: msgspec.Raw


class _History(msgspec.Struct):
    text: bytes  # a body, cut before the bracket that closes its messages
    start: int  # just after the bracket that opens them
    messages: list[Message]


class Histories:
    def __init__(self, read: Callable[[bytes], Request], most: int, budget_bytes: int) -> None:
        self._read, self._most = read, most
        self._cache: Cache[tuple[str, int], _History] = Cache(budget_bytes)

    def read(self, body: bytes, salt: str) -> Request:
        """Gives what the plain reader would."""
        if len(body) < SMALLEST_BYTES:
            return self._read(body)
        key = salt, opening_key(body)
        known = self._cache.get(key)
        request, span = (known and self._continue(known, body)) or (self._read(body), _span(body))
        if span and not request.conversation.prefix:
            messages = request.conversation.messages
            size = 2 * len(body) + _MESSAGE_OVERHEAD * len(messages)
            self._cache.put(key, _History(body[: span[1]], span[0], messages), size)
        return request

    def _continue(self, known: _History, body: bytes) -> tuple[Request, tuple[int, int]] | None:
        end = len(known.text)
        if not (body.startswith(known.text) and body.startswith(b",", end)):
            return None
        short = body[: known.start] + body[end + 1 :]
        # Errors, images and tools name their message's place, which the short body has wrong.
        with contextlib.suppress(ApiError):
            request, span = self._read(short), _span(short)
            added = request.conversation.messages
            plain = not any(message.tools or message.images for message in added)
            if span and span[0] == known.start and plain:
                request.conversation.messages = known.messages + added
                if len(request.conversation.messages) < self._most:
                    return request, (known.start, span[1] + len(body) - len(short))
        return None


def _span(body: bytes) -> tuple[int, int] | None:
    """Where the messages lie, inside their brackets."""
    try:
        array = bytes(msgspec.json.decode(body, type=_Outline).messages)
    except (ValueError, RecursionError):
        return None
    start = body.find(array)
    return (start + 1, start + len(array) - 1) if body.find(array, start + 1) < 0 else None


def opening_key(body: bytes) -> int:
    """A key from the first user message, which every turn repeats, without parsing the body."""
    found = _FIRST_USER_MESSAGE.search(body)
    if found is None:
        return crc32(body[:256])
    start = body.rfind(b'{"', 0, found.start() + 1)
    return crc32(body[start : min(body.find(b"}", found.end()), start + 4096)])
