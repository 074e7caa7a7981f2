"""Request bodies in gzip or zstd."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable

import zstandard

from app.protocol.errors import ApiError, ErrorCode

# Work up to these sizes takes under a millisecond or so, and stays on the event loop.
INLINE_INPUT_BYTES, INLINE_OUTPUT_BYTES = 16 << 10, 256 << 10
_ZSTD_WINDOW_BYTES = 128 << 20  # the most that any compression level asks for
_READ_BYTES = 1 << 20
Reader = gzip.GzipFile | zstandard.ZstdDecompressionReader


def _gzip(body: bytes) -> Reader:
    return gzip.GzipFile(fileobj=io.BytesIO(body))


def _zstd(body: bytes) -> Reader:
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
    return decompressor.stream_reader(body, read_across_frames=True)


_READERS: dict[bytes, Callable[[bytes], Reader]] = {
    b"gzip": _gzip,
    b"x-gzip": _gzip,
    b"zstd": _zstd,
}


async def decompress(body: bytes, content_encoding: bytes, limit: int) -> bytes:
    """Stops once it has more than `limit` bytes, so the caller must check the result's length."""
    encoding = content_encoding.strip().lower()
    if encoding in (b"", b"identity", b"utf-8"):  # some clients put their charset here
        return body
    if (reader := _READERS.get(encoding)) is None:
        raise ApiError(
            415, "Content-Encoding: use gzip or zstd, or none", "body", ErrorCode.UNSUPPORTED
        )
    try:
        if len(body) <= INLINE_INPUT_BYTES:
            data = _read(reader(body), min(limit, INLINE_OUTPUT_BYTES))
            if len(data) <= INLINE_OUTPUT_BYTES:
                return data
        return await asyncio.to_thread(_read, reader(body), limit)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        problem = f"body: not valid {encoding.decode()}, which Content-Encoding says it is"
        raise ApiError(400, problem, "body") from None


def _read(reader: Reader, limit: int) -> bytes:
    chunks, room = [], limit + 1
    while room and (chunk := reader.read(min(room, _READ_BYTES))):
        chunks.append(chunk)
        room -= len(chunk)
    return b"".join(chunks)
