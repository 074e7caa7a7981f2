"""What an image takes in a prompt."""

import math

from msgspec import Struct

_PATCH, _MAX_PATCHES_PER_SIDE, _TOKEN_SIDE_PIXELS = 14, 512, 28


class Picture(Struct):
    """An image that is known to decode."""

    data: bytes  # the file
    width: int  # once it is upright
    height: int
    tokens: int


def image_tokens(width: int, height: int, max_patches: int) -> int:
    """The tokens that an image takes, once it is shrunk to fit the model's limits."""
    patches = max(1, width // _PATCH) * max(1, height // _PATCH)
    side = _MAX_PATCHES_PER_SIDE * _PATCH
    scale = min(1.0, math.sqrt(max_patches / patches), side / width, side / height)
    return math.prod(
        math.ceil(min(side, max(1, int(length * scale))) / _TOKEN_SIDE_PIXELS)
        for length in (width, height)
    )


def most_image_tokens(max_patches: int) -> int:
    """A bound on `image_tokens`. Each side is rounded up, so a long strip takes the most."""
    return max_patches // 4 + _MAX_PATCHES_PER_SIDE + max_patches // _MAX_PATCHES_PER_SIDE
