"""Handing images to vLLM."""

import io
from hashlib import blake2b
from typing import Any

import numpy as np
import PIL.Image
from vllm.multimodal.inputs import PlaceholderRange

from app.protocol.messages import Generation


def repeat_pads(prompt: np.ndarray, pad: int, counts: list[int]) -> tuple[np.ndarray, list[int]]:
    """The prompt with each image's pad repeated, and where each run starts."""
    places = np.flatnonzero(prompt == pad)[: len(counts)]
    repeats = np.ones(len(prompt), dtype=np.int64)
    repeats[places] = counts
    return np.repeat(prompt, repeats), (np.cumsum(repeats) - repeats)[places].tolist()


async def multimodal_input(
    renderer: Any, generation: Generation, prompt: np.ndarray, pad: int
) -> Any:
    """vLLM's input for a prompt with images.

    vLLM finds K3's images by searching the prompt for a placeholder in plain text, which a caller
    could write too. So it processes the images under a prompt of placeholders alone, and the
    result is then laid into the real prompt.
    """
    images = [_rgb(data) for data in generation.images]
    # These name the images in vLLM's caches, so they carry the salt.
    names = [
        blake2b(generation.salt.encode() + d, digest_size=20).hexdigest() for d in generation.images
    ]
    config = renderer.model_config.hf_config
    items: list[Any]
    if config.model_type == "kimi_k3":
        modality, items = "image", images
        slot = renderer.tokenizer.encode(config.image_placeholder, add_special_tokens=False)
    else:
        modality, slot = "vision_chunk", [pad]
        items = [
            {"type": "image", "image": i, "uuid": n} for i, n in zip(images, names, strict=True)
        ]
    request = {
        "prompt_token_ids": slot * len(images),
        "multi_modal_data": {modality: items},
        "multi_modal_uuids": {modality: names},
    }
    processed = await renderer.process_for_engine_async(request, 0.0)
    counts = [place.get_num_embeds() for place in processed["mm_placeholders"][modality]]
    ids, starts = repeat_pads(prompt, pad, counts)
    places = [PlaceholderRange(start, count) for start, count in zip(starts, counts, strict=True)]
    return processed | {"prompt_token_ids": ids.tolist(), "mm_placeholders": {modality: places}}


def _rgb(data: bytes) -> PIL.Image.Image:
    """Lazy for an RGB file, so that an image that vLLM has cached is not decoded again."""
    image = PIL.Image.open(io.BytesIO(data))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
