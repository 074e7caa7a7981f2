"""A model of vLLM's prefix cache, and of the tiers behind it.

A prompt is a list of chunks, each a number that stands for all the tokens up to its end.
"""

from collections import OrderedDict
from collections.abc import Sequence

CHUNK_TOKENS = 1_024


class CacheTier:
    """It evicts what was least recently used, and of a prompt the end first."""

    def __init__(self, tokens: int) -> None:
        self._capacity = tokens // CHUNK_TOKENS
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}  # of the chunks that running requests hold

    def cached_chunks(self, chunks: Sequence[int]) -> int:
        for count, chunk in enumerate(chunks):
            if chunk not in self._idle and chunk not in self._users:
                return count
        return len(chunks)

    def has_room(self, chunks: Sequence[int]) -> bool:
        users = self._users
        return not users or len(users) + sum(c not in users for c in chunks) <= self._capacity

    def hold(self, chunks: Sequence[int]) -> None:
        for chunk in chunks:
            self._users[chunk] = self._users.get(chunk, 0) + 1
            self._idle.pop(chunk, None)
        self._evict()

    def release(self, chunks: Sequence[int]) -> None:
        for chunk in reversed(chunks):
            if (users := self._users.pop(chunk)) > 1:
                self._users[chunk] = users - 1
            else:
                self._idle[chunk] = None

    def store(self, chunks: Sequence[int]) -> None:
        """For a tier that requests do not run from."""
        if self._capacity:
            for chunk in reversed(chunks):
                self._idle[chunk] = None
                self._idle.move_to_end(chunk)
            self._evict()

    def _evict(self) -> None:
        for _ in range(min(len(self._idle), len(self._idle) + len(self._users) - self._capacity)):
            self._idle.popitem(last=False)
