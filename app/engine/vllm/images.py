"""Handing images to vLLM. They are hashed and decoded on a thread, and decoded only once."""

import asyncio
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np
import PIL.Image
from vllm.config import VllmConfig
from vllm.multimodal.inputs import PlaceholderRange
from vllm.renderers import BaseRenderer
from vllm.transformers_utils.configs.kimi_k3 import KimiK3Config

from app.kimi.family import Family
from app.kimi.prompt.images import most_image_tokens
from app.protocol.errors import ConfigError
from app.protocol.messages import Generation
from app.util.cache import Cache
from app.util.pixels import decode_image, on_white

# The names of images that vLLM has processed lately, and so probably has in its own cache.
_processed: Cache[str, bool] = Cache(4 << 20)


def make_room_for_any_image(config: VllmConfig, family: Family) -> None:
    """vLLM sizes its encoder's budgets by the step's tokens, or else by a square image. An image
    that takes more would be refused, or never scheduled, in every turn of its conversation."""
    if not config.model_config.is_multimodal_model:
        return
    scheduler, most = config.scheduler_config, most_image_tokens(family.image_patches)
    if not scheduler.enable_chunked_prefill:  # a prompt's images are then encoded together
        most = config.model_config.max_model_len
    if scheduler.disable_chunked_mm_input and scheduler.max_num_batched_tokens < most:
        raise ConfigError(
            f"args.engine.disable_chunked_mm_input needs a max_num_batched_tokens of {most} or "
            "more, which the largest image takes"
        )
    scheduler.max_num_encoder_input_tokens = max(scheduler.max_num_encoder_input_tokens, most)
    scheduler.encoder_cache_size = max(scheduler.encoder_cache_size or 0, most)


def repeat_pads(prompt: np.ndarray, pad: int, counts: list[int]) -> tuple[np.ndarray, list[int]]:
    """The prompt with each image's pad token repeated, and where each run starts."""
    positions = np.flatnonzero(prompt == pad)[: len(counts)]
    repeats = np.ones(len(prompt), dtype=np.int64)
    repeats[positions] = counts
    return np.repeat(prompt, repeats), (np.cumsum(repeats) - repeats)[positions].tolist()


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
    ranges = [PlaceholderRange(start, count) for start, count in zip(starts, counts, strict=True)]
    return processed | {"prompt_token_ids": ids.tolist(), "mm_placeholders": {modality: ranges}}


def _names(generation: Generation) -> list[str]:
    """These are the keys in vLLM's caches, so they include the salt."""
    key = blake2b(generation.salt.encode()).digest()
    return [blake2b(data, digest_size=20, key=key).hexdigest() for data in generation.images]


async def _process(
    renderer: BaseRenderer, names: list[str], files: dict[str, bytes], pad: int
) -> Any:
    """An image with no entry in `files` is passed by name only."""
    config = renderer.model_config.hf_config
    is_k3 = isinstance(config, KimiK3Config)
    if is_k3:
        modality = "image"
        slot = renderer.get_tokenizer().encode(config.image_placeholder, add_special_tokens=False)
    else:
        modality, slot = "vision_chunk", [pad]
    item = partial(_k3_image, renderer) if is_k3 else _vision_chunk
    loaded = await asyncio.to_thread(lambda: {name: item(name, files[name]) for name in files})
    items = [loaded.get(name) for name in names]
    request: Any = {
        "prompt_token_ids": slot * len(names),
        "multi_modal_data": {modality: items},
        "multi_modal_uuids": {modality: names},
    }
    return await renderer.process_for_engine_async(request, 0.0)


def _k3_image(renderer: BaseRenderer, name: str, data: bytes) -> object:
    """K3's checkpoint names a pattern to put behind transparency. vLLM's cache flattens an image
    onto white before its processor can do that, so the processor is asked first."""
    image = decode_image(data)
    if not isinstance(image, PIL.Image.Image) or image.mode == "RGB":
        return image
    processor = renderer.get_mm_processor().info.image_processor
    return PIL.Image.fromarray(processor.resize_image(image, *image.size))


def _vision_chunk(name: str, data: bytes) -> object:
    picture = decode_image(data)
    if isinstance(picture, PIL.Image.Image):
        return {"type": "image", "image": on_white(picture), "uuid": name}
    return {"type": "video_chunk", "video_chunk": picture, "uuid": name}
