"""The replay worker's KV cache. In place of keys and values, a full block holds a digest of all
the tokens up to its end. Every cache hit is compared with the request's own digests, so a block
that was evicted, reused or restored to the wrong place is noticed."""

from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from app.standin.cpu_worker.request import RunningRequest


class CorruptCacheError(RuntimeError):
    pass


class CheckedCache:
    def __init__(self, digests: NDArray[np.int64], block_tokens: int) -> None:
        """`digests` has an element for each block, in the memory that KV connectors copy."""
        self._digests, self._block_tokens = digests, block_tokens

    def write(self, request: RunningRequest, start: int, end: int) -> None:
        """Stores the positions from `start` up to `end`."""
        size = self._block_tokens
        first, full = start // size, end // size
        if full > first:
            self._digests[request.blocks[first:full]] = self._expected(request, full)[first:full]
        if end % size and start <= full * size:  # the first write to a block ends its old content
            self._digests[request.blocks[full]] = 0

    def check(self, request: RunningRequest, tokens: int) -> None:
        """Raises unless the cache holds the request's first `tokens` tokens."""
        count = tokens // self._block_tokens
        found = self._digests[request.blocks[:count]]
        wrong = np.flatnonzero(found != np.array(self._expected(request, count)[:count], np.int64))
        if wrong.size:
            raise CorruptCacheError(
                f"{wrong.size} of the {count} KV cache blocks of a hit hold other tokens than the "
                f"request's; the first is block {request.blocks[wrong[0]]}, "
                f"at token {wrong[0] * self._block_tokens}"
            )

    def _expected(self, request: RunningRequest, blocks: int) -> list[int]:
        digests, size = request.digests, self._block_tokens
        for start in range(len(digests) * size, blocks * size, size):
            previous = digests[-1] if digests else 0
            digests.append(crc32(request.tokens[start : start + size], previous))
        return digests
