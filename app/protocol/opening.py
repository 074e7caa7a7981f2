"""A routing key that is found in a request's body without parsing it."""

import re
from zlib import crc32

_FIRST_USER_MESSAGE = re.compile(rb'"role" ?: ?"user"')


def opening_key(body: bytes) -> int:
    """Hashes the start of the first user message, which every turn repeats."""
    found = _FIRST_USER_MESSAGE.search(body)
    if found is None:
        return crc32(body[:256])
    start = body.rfind(b'{"', 0, found.start() + 1)
    return crc32(body[start : min(body.find(b"}", found.end()), start + 4096)])
