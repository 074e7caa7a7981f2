"""Counting a JSON text's values without parsing it. Three bytes of `{},` become an object of 80."""

import numpy as np

from app.config.limits import JSON_VALUES
from app.protocol.errors import ApiError, ErrorCode

VALUE_BYTES = 80
_FEW = 50_000
_CHUNK_BYTES = 1 << 20


def count_values(text: bytes) -> int:
    """An upper bound on their number. Refuses a text that has too many."""
    if (count := sum(map(text.count, b",[{"))) > _FEW:
        count = _count_outside_strings(text)
    if count > JSON_VALUES:
        problem = f"body: over the limit of {JSON_VALUES} JSON values"
        raise ApiError(413, problem, "body", ErrorCode.LIMIT_EXCEEDED)
    return count


def _count_outside_strings(text: bytes) -> int:
    unescaped = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, starts_inside = 0, False
    for start in range(0, len(unescaped), _CHUNK_BYTES):
        chunk = unescaped[start : start + _CHUNK_BYTES]
        inside = np.logical_xor.accumulate(chunk == ord('"')) ^ starts_inside
        count += sum(int(np.count_nonzero((chunk == mark) & ~inside)) for mark in b",[{")
        starts_inside = bool(inside[-1])
        if count > JSON_VALUES:
            break
    return count
