"""Reading and bounding the images in a request."""

import base64
import io
import warnings
from hashlib import blake2b

import PIL.Image

from app.config.limits import Limits
from app.kimi.family import Family
from app.kimi.prompt.images import Picture, image_tokens
from app.protocol.conversation import Image
from app.protocol.errors import ApiError, invalid, over_limit
from app.util.cache import Cache
from app.util.pixels import turn_upright

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_SIZE_CACHE_BYTES = 16 << 20


class ImageReader:
    """Decodes each image once. An agent resends all its screenshots in every turn."""

    def __init__(self, family: Family, limits: Limits) -> None:
        self._family, self._limits = family, limits
        self._sizes: Cache[tuple[str, bytes], tuple[int, int]] = Cache(_SIZE_CACHE_BYTES)

    def read(self, image: Image, salt: str) -> Picture:
        data = self._file(image)
        key = salt, blake2b(data).digest()
        size = self._sizes.get(key)
        if size is None:
            size = self._upright_size(image, data)
            self._sizes.put(key, size, len(salt) + 200)
        return Picture(data, *size, image_tokens(*size, self._family.image_patches))

    def _file(self, image: Image) -> bytes:
        if not self._family.image_patches:
            raise invalid(image.where, f"this model ({self._family.name}) takes no images")
        header, _, payload = image.url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise invalid(
                image.where, "only base64 data: URLs are read; the server fetches nothing"
            )
        if header.startswith("data:video"):
            raise invalid(image.where, "video is not supported")
        if len(payload) * 3 // 4 > self._limits.image_bytes:
            raise over_limit(image.where, "image_bytes", self._limits.image_bytes)
        try:
            return base64.b64decode(payload)
        except ValueError:
            raise _corrupt(image) from None

    def _upright_size(self, image: Image, data: bytes) -> tuple[int, int]:
        try:
            with warnings.catch_warnings(action="ignore"):
                decoded = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
            if decoded.width * decoded.height > self._limits.image_pixels:
                raise PIL.Image.DecompressionBombError
            decoded.load()
        except PIL.Image.DecompressionBombError:
            raise over_limit(image.where, "image_pixels", self._limits.image_pixels) from None
        except Exception:  # Pillow's decoders raise many types
            raise _corrupt(image) from None
        turn_upright(decoded)
        return decoded.size


def _corrupt(image: Image) -> ApiError:
    return invalid(image.where, f"the image is corrupt, or not one of {', '.join(FORMATS)}")
