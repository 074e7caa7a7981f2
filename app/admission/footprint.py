"""How much KV cache prompts take, counting a shared prefix once."""

from collections.abc import Iterable
from zlib import crc32

from app.protocol.messages import Generation

_BYTES_PER_ID = 4
MAX_CHUNK_TOKENS = 1_024
_IMAGE_SAMPLE_BYTES = 4_096

# The tokens of each whole chunk and image of a prompt, by a hash that covers all before it.
Footprint = dict[int, int]


def chunk_tokens(cache_tokens: int) -> int:
    return max(16, min(MAX_CHUNK_TOKENS, cache_tokens // 512))


def footprint_of(generation: Generation, chunk_tokens: int) -> Footprint:
    ids, size = memoryview(generation.prompt), chunk_tokens * _BYTES_PER_ID
    footprint, salt = {}, crc32(generation.salt.encode())
    digest = salt
    for end in range(size, len(ids) + 1, size):
        digest = crc32(ids[end - size : end], digest)
        footprint[digest] = chunk_tokens
    # An image's size and last bytes tell it apart well enough, and cost little to hash.
    digest = next(iter(footprint), salt)
    for image, tokens in zip(generation.images, generation.image_tokens, strict=True):
        digest = crc32(image[-_IMAGE_SAMPLE_BYTES:], (digest + len(image)) % 2**32)
        footprint[digest] = tokens - 1  # its one pad is among the ids
    return footprint


def union(footprints: Iterable[Footprint]) -> Footprint:
    whole: Footprint = {}
    for footprint in footprints:
        whole |= footprint
    return whole


class FootprintSet:
    def __init__(self) -> None:
        self.tokens = 0
        self._holders: dict[int, int] = {}

    def held_tokens(self, footprint: Footprint) -> int:
        return sum(tokens for part, tokens in footprint.items() if part in self._holders)

    def shared(self, footprint: Footprint) -> Footprint:
        """The parts of a member that another member has too."""
        return {part: tokens for part, tokens in footprint.items() if self._holders[part] > 1}

    def replace(self, old: Footprint, new: Footprint) -> None:
        holders = self._holders
        for part in new.keys() - old.keys():
            holders[part] = holders.get(part, 0) + 1
            self.tokens += new[part] * (holders[part] == 1)
        for part in old.keys() - new.keys():
            if (count := holders.pop(part)) > 1:
                holders[part] = count - 1
            else:
                self.tokens -= old[part]
