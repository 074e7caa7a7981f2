"""How much KV cache prompts take, counting a shared prefix once."""

from collections import Counter
from dataclasses import dataclass
from zlib import crc32

from app.protocol.messages import Generation

_BYTES_PER_ID = 4


@dataclass
class Footprint:
    chunks: list[int]  # a hash for each whole chunk of the prompt, which covers all before it too
    private_tokens: int  # the rest of the prompt, its images and the output

    @classmethod
    def of(cls, generation: Generation, chunk_tokens: int) -> "Footprint":
        ids, size = memoryview(generation.prompt), chunk_tokens * _BYTES_PER_ID
        chunks, digest = [], crc32(generation.salt.encode())
        for end in range(size, len(ids) + 1, size):
            digest = crc32(ids[end - size : end], digest)
            chunks.append(digest)
        return cls(chunks, generation.prompt_tokens - len(chunks) * chunk_tokens)


class FootprintSet:
    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._holders: Counter[int] = Counter()
        self._private_tokens = 0

    @property
    def tokens(self) -> int:
        return len(self._holders) * self._chunk_tokens + self._private_tokens

    def size(self, footprint: Footprint) -> int:
        return len(footprint.chunks) * self._chunk_tokens + footprint.private_tokens

    def missing(self, footprint: Footprint) -> int:
        """How many tokens the set would grow by."""
        shared = 0
        for chunk in footprint.chunks:
            if chunk not in self._holders:
                break
            shared += self._chunk_tokens
        return self.size(footprint) - shared

    def add(self, footprint: Footprint) -> None:
        self._holders.update(footprint.chunks)
        self._private_tokens += footprint.private_tokens

    def remove(self, footprint: Footprint) -> None:
        for chunk in footprint.chunks:
            if (holders := self._holders.pop(chunk)) > 1:
                self._holders[chunk] = holders - 1
        self._private_tokens -= footprint.private_tokens
