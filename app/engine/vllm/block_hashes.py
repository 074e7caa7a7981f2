"""A prompt's block hashes, by which vLLM looks it up in the prefix cache.

Left to itself, the engine core hashes the whole prompt of every turn, while all its streams wait
for the GIL. It also accepts the hashes from its front end, where a follow-up turn reuses those of
the turn before.
"""

import asyncio

import numpy as np
import numpy.typing as npt
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import BlockHash, hash_block_tokens
from vllm.v1.engine import PrefixHashConfig

from app.util.cache import Cache

CACHE_BYTES = 128 << 20
CHUNK_TOKENS = 512  # hashes are cached by the chunk, which is a whole number of blocks
_BYTES_PER_HASH = 80


class BlockHasher:
    """For prompts without images. Its hashes must equal vLLM's own, because the engine core hashes
    the generated tokens, and the next turn's prompt has to find those."""

    def __init__(self, config: PrefixHashConfig) -> None:
        self._function, self._root = get_hash_fn_by_name(config.hash_algo), config.none_hash
        self._block, self._lookahead = config.hash_block_size, config.num_lookahead_tokens
        self._chunk = self._block * max(1, CHUNK_TOKENS // self._block)
        self._cache: Cache[tuple[str, bytes, bytes], list[bytes]] = Cache(CACHE_BYTES)

    async def hashes(self, prompt: npt.NDArray[np.int32], salt: str) -> list[bytes]:
        hashes: list[bytes] = []
        chunk_and_lookahead = self._chunk + self._lookahead
        for start in range(0, len(prompt), self._chunk):
            tokens = prompt[start : start + chunk_and_lookahead]
            parent, chunk_salt = (hashes[-1], "") if start else (self._root, salt)
            key = (chunk_salt, parent, tokens.tobytes())
            chunk = self._cache.get(key)
            if chunk is None:
                chunk = self._hash_chunk(tokens.tolist(), parent, chunk_salt)
                if len(tokens) < chunk_and_lookahead:  # the next turn's will be longer
                    return hashes + chunk
                self._cache.put(key, chunk, tokens.nbytes + _BYTES_PER_HASH * len(chunk))
                await asyncio.sleep(0)  # so that a long new prompt does not pause the streams
            hashes += chunk
        return hashes

    def _hash_chunk(self, tokens: list[int], parent: bytes, salt: str) -> list[bytes]:
        """The salt goes into the first block's hash. With a draft model, each hash also covers
        the tokens just after its block."""
        hashes: list[bytes] = []
        for end in range(self._block, len(tokens) - self._lookahead + 1, self._block):
            extra_keys: tuple[object, ...] | None = None
            if salt and not hashes:
                extra_keys = (("cache_salt", salt),)
            if self._lookahead:
                extra_keys = (extra_keys, *tokens[end : end + self._lookahead])
            block = tokens[end - self._block : end]
            parent = hash_block_tokens(self._function, BlockHash(parent), block, extra_keys)
            hashes.append(parent)
        return hashes
