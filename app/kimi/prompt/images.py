"""Reading and bounding the images in a request."""

import base64
import io
import math
import warnings

from msgspec import Struct

from app.config.limits import Limits
from app.kimi.families import Family
from app.protocol.conversation import Image
from app.protocol.errors import ApiError, invalid, over_limit

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_PATCH, _PATCHES_A_SIDE, _PIXELS_A_TOKEN = 14, 512, 28


class Picture(Struct):
    data: bytes  # the file, known to decode
    width: int
    height: int
    tokens: int


def read_image(image: Image, family: Family, limits: Limits) -> Picture:
    import PIL.Image

    if not family.image_patches:
        raise invalid(image.where, f"this model ({family.name}) takes no images")
    header, _, payload = image.url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise invalid(image.where, "only base64 data: URLs are read; the server fetches nothing")
    if header.startswith("data:video"):
        raise invalid(image.where, "video is not supported")
    if len(payload) * 3 // 4 > limits.image_bytes:
        raise over_limit(image.where, "image_bytes", limits.image_bytes)
    try:
        data = base64.b64decode(payload)
        with warnings.catch_warnings(action="ignore"):
            decoded = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        if decoded.width * decoded.height > limits.image_pixels:
            raise PIL.Image.DecompressionBombError
        decoded.load()
    except PIL.Image.DecompressionBombError:
        raise over_limit(image.where, "image_pixels", limits.image_pixels) from None
    except Exception:  # Pillow's decoders raise many types
        raise _corrupt(image) from None
    width, height = decoded.size
    return Picture(data, width, height, image_tokens(width, height, family.image_patches))


def _corrupt(image: Image) -> ApiError:
    return invalid(image.where, f"the image is corrupt, or not one of {', '.join(FORMATS)}")


def image_tokens(width: int, height: int, max_patches: int) -> int:
    """The tokens that an image takes, once it is shrunk to fit the model's limits."""
    patches = max(1, width // _PATCH) * max(1, height // _PATCH)
    side = _PATCHES_A_SIDE * _PATCH
    scale = min(1.0, math.sqrt(max_patches / patches), side / width, side / height)
    return math.prod(
        math.ceil(min(side, max(1, int(length * scale))) / _PIXELS_A_TOKEN)
        for length in (width, height)
    )
