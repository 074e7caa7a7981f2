"""The Engine's block hashes, against those that vLLM's engine core would compute."""

import asyncio

import numpy as np
import pytest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import PrefixHashConfig
from vllm.v1.request import Request

from app.engine.vllm import block_hashes
from app.engine.vllm.block_hashes import CHUNK_TOKENS, BlockHasher

PROMPT = np.random.default_rng(0).integers(163_840, size=4_000, dtype=np.int32)


def hash_config(algorithm="sha256", block=16, lookahead=0):
    kv_cache_utils.init_none_hash(get_hash_fn_by_name(algorithm))
    return PrefixHashConfig(algorithm, block, kv_cache_utils.NONE_HASH, lookahead)


def vllms_hashes(config, prompt, salt):
    hasher = kv_cache_utils.get_request_block_hasher(
        config.hash_block_size, get_hash_fn_by_name(config.hash_algo), config.num_lookahead_tokens
    )
    parameters = SamplingParams(max_tokens=1)
    return Request("r", prompt, parameters, None, cache_salt=salt, block_hasher=hasher).block_hashes


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor"])
@pytest.mark.parametrize("block", [16, 48, 512, 1_536])
@pytest.mark.parametrize("lookahead", [0, 1, 3])
async def test_hashes_equal_vllms_as_a_conversation_grows_and_is_edited(
    algorithm, block, lookahead
):
    config = hash_config(algorithm, block, lookahead)
    hasher = BlockHasher(config)
    edges = [edge + offset for edge in (block, CHUNK_TOKENS) for offset in range(-1, 5)]
    prompts = [PROMPT[:length] for length in (1, *edges, 3_000, len(PROMPT))]
    for position in (0, *edges):
        prompts.append(PROMPT.copy())
        prompts[-1][position] += 1
    for prompt in prompts:
        for salt in ("", "team-a", "team-b"):
            assert await hasher.hashes(prompt, salt) == vllms_hashes(config, prompt, salt)


async def test_a_follow_up_hashes_only_its_end(monkeypatch):
    hasher, blocks = BlockHasher(hash_config()), []
    await hasher.hashes(PROMPT[: 7 * CHUNK_TOKENS], "")
    monkeypatch.setattr(block_hashes, "hash_block_tokens", lambda *args: blocks.append(args[2]))
    await hasher.hashes(PROMPT, "")
    assert np.concatenate(blocks).tolist() == PROMPT[7 * CHUNK_TOKENS :].tolist()


async def test_the_event_loop_runs_between_the_chunks_of_a_new_prompt():
    hashing, iterations = asyncio.create_task(BlockHasher(hash_config()).hashes(PROMPT, "")), 0
    while not hashing.done():
        await asyncio.sleep(0)
        iterations += 1
    assert iterations >= len(PROMPT) // CHUNK_TOKENS
