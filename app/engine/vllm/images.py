"""Handing images to vLLM. They are hashed and decoded on a thread, and decoded only once."""

import asyncio
from hashlib import blake2b
from typing import Any

import numpy as np
from vllm.multimodal.inputs import PlaceholderRange
from vllm.renderers import BaseRenderer

from app.kimi.prompt.images import decode_rgb
from app.protocol.messages import Generation
from app.util.cache import Cache

# The names of images that vLLM has processed lately, and so probably has in its own cache.
_processed: Cache[str, bool] = Cache(4 << 20)


def repeat_pads(prompt: np.ndarray, pad: int, counts: list[int]) -> tuple[np.ndarray, list[int]]:
    """The prompt with each image's pad token repeated, and where each run starts."""
    places = np.flatnonzero(prompt == pad)[: len(counts)]
    repeats = np.ones(len(prompt), dtype=np.int64)
    repeats[places] = counts
    return np.repeat(prompt, repeats), (np.cumsum(repeats) - repeats)[places].tolist()


async def multimodal_input(
    renderer: BaseRenderer, generation: Generation, prompt: np.ndarray, pad: int
) -> dict[str, Any]:
    """vLLM's input for a prompt with images.

    vLLM finds K3's images by searching the prompt for a placeholder in plain text, which a caller
    could write too. So it processes the images under a prompt of placeholders alone, and the
    result is then placed in the real prompt.
    """
    names = await asyncio.to_thread(_names, generation)
    files = dict(zip(names, generation.images, strict=True))
    has_cache = renderer.mm_processor_cache is not None
    new = {name: data for name, data in files.items() if not (has_cache and _processed.get(name))}
    try:
        processed = await _process(renderer, names, new, pad)
    except ValueError:
        if len(new) == len(files):
            raise
        processed = await _process(renderer, names, files, pad)  # vLLM had evicted one
    for name in names:
        _processed.put(name, True, len(name))

    [(modality, slots)] = processed["mm_placeholders"].items()
    counts = [slot.get_num_embeds() for slot in slots]
    ids, starts = repeat_pads(prompt, pad, counts)
    places = [PlaceholderRange(start, count) for start, count in zip(starts, counts, strict=True)]
    return processed | {"prompt_token_ids": ids.tolist(), "mm_placeholders": {modality: places}}


def _names(generation: Generation) -> list[str]:
    """These are the keys in vLLM's caches, so they include the salt."""
    key = blake2b(generation.salt.encode()).digest()
    return [blake2b(data, digest_size=20, key=key).hexdigest() for data in generation.images]


async def _process(
    renderer: BaseRenderer, names: list[str], files: dict[str, bytes], pad: int
) -> dict[str, Any]:
    """An image with no entry in `files` is passed by name only."""
    images = await asyncio.to_thread(
        lambda: {name: decode_rgb(data) for name, data in files.items()}
    )
    config = renderer.model_config.hf_config
    items: list[object]
    if config.model_type == "kimi_k3":
        modality, items = "image", [images.get(name) for name in names]
        slot = renderer.tokenizer.encode(config.image_placeholder, add_special_tokens=False)
    else:
        modality, slot = "vision_chunk", [pad]
        chunks = {n: {"type": "image", "image": image, "uuid": n} for n, image in images.items()}
        items = [chunks.get(name) for name in names]
    request = {
        "prompt_token_ids": slot * len(names),
        "multi_modal_data": {modality: items},
        "multi_modal_uuids": {modality: names},
    }
    return await renderer.process_for_engine_async(request, 0.0)
