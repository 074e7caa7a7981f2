"""What an image takes in a prompt."""

import math

_PATCH, _MAX_PATCHES_PER_SIDE, _TOKEN_SIDE_PIXELS = 14, 512, 28


def fitted_size(width: int, height: int, max_patches: int) -> tuple[int, int]:
    """The size to which the model's processor shrinks an image."""
    patches = max(1, width // _PATCH) * max(1, height // _PATCH)
    side = _MAX_PATCHES_PER_SIDE * _PATCH
    scale = min(1.0, math.sqrt(max_patches / patches), side / width, side / height)
    return min(side, max(1, int(width * scale))), min(side, max(1, int(height * scale)))


def image_tokens(width: int, height: int, max_patches: int) -> int:
    sides = fitted_size(width, height, max_patches)
    return math.prod(math.ceil(side / _TOKEN_SIDE_PIXELS) for side in sides)


def most_image_tokens(max_patches: int) -> int:
    """A bound on `image_tokens`. Each side is rounded up, so a long strip takes the most."""
    return max_patches // 4 + _MAX_PATCHES_PER_SIDE + max_patches // _MAX_PATCHES_PER_SIDE
