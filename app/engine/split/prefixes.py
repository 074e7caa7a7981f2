"""An estimate of what vLLM's prefix cache holds, which its engine core cannot be asked."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import takewhile

from app.admission.footprint import Footprint
from app.protocol.messages import Generation

CHUNK_TOKENS = 256


class RecentPrefixes:
    """The prompts that an Engine has run, in chunks, evicted in the order in which vLLM evicts."""

    def __init__(self, cache_tokens: int) -> None:
        self._free_tokens = cache_tokens
        self._tokens: OrderedDict[Hashable, int] = OrderedDict()  # least recently used first

    def cached_tokens(self, generation: Generation) -> int:
        chunks = Footprint.of(generation, CHUNK_TOKENS).chunks
        known = self._tokens.__contains__
        parts = [*takewhile(known, chunks), *takewhile(known, _images(generation))]
        return sum(self._tokens[part] for part in parts)

    def add(self, generation: Generation) -> None:
        chunks = Footprint.of(generation, CHUNK_TOKENS).chunks
        parts = _images(generation) | dict.fromkeys(chunks, CHUNK_TOKENS)
        for part, tokens in reversed(parts.items()):  # a prompt's end is evicted before its start
            self._free_tokens += self._tokens.pop(part, 0) - tokens
            self._tokens[part] = tokens
        while self._free_tokens < 0:
            self._free_tokens += self._tokens.popitem(last=False)[1]


def _images(generation: Generation) -> dict[Hashable, int]:
    """The tokens of each. A file's size tells images apart well enough, and costs no hashing."""
    images = enumerate(zip(generation.images, generation.image_tokens, strict=True))
    return {(generation.salt, place, len(image)): tokens for place, (image, tokens) in images}
