"""Still and animated images."""

import contextlib
import io
import math
from collections.abc import Iterator

import pi_heif
import PIL.Image
import PIL.ImageSequence

from app.kimi.prompt.images import fitted_size, image_tokens
from app.protocol.adaptations import Adaptation
from app.protocol.conversation import Picture
from app.renderer.media import video
from app.renderer.media.content import Content, Unreadable, Vision, past_limit
from app.util.pixels import encode_image, plain_pixels

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "ICO", "PPM")
_PHOTO_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")  # MPO is a JPEG with a depth map or a preview
# The Engine decodes such a file itself, without limits. Others are converted here.
_ENGINE_FORMATS, _ENGINE_PIXELS = ("PNG", "JPEG", "WEBP"), 40_000_000
_STILLS = 8  # of an animation, for a model that takes no video

pi_heif.register_heif_opener()


def read_image(data: bytes, vision: Vision) -> Content | None:
    """None if it is no image, or a corrupt one."""
    PIL.Image.MAX_IMAGE_PIXELS = None  # `limits.image_pixels` takes its place
    with _unless_corrupt():
        image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        if not vision.image_patches:
            raise Unreadable("this model takes no images")
        _check_size(image, vision)
        frames = getattr(image, "n_frames", 1)
        if frames > 1 and image.format == "TIFF":
            return _pages(image, frames, vision)
        if frames > 1 and image.format not in ("MPO", "HEIF"):
            return _animation(image, frames, vision)
        if image.format in _ENGINE_FORMATS and math.prod(image.size) <= _ENGINE_PIXELS:
            size = plain_pixels(image).size
            return Content([Picture(data, *size, image_tokens(*size, vision.image_patches))])
        return Content([picture_of(image, vision)])
    return None


def open_frame(data: bytes) -> PIL.Image.Image:
    with _unless_corrupt():
        return plain_pixels(PIL.Image.open(io.BytesIO(data), formats=FORMATS))
    raise Unreadable("one of its frames is corrupt")


def picture_of(image: PIL.Image.Image, vision: Vision, is_photo: bool = False) -> Picture:
    """The image, no larger than the model's own processor would leave it."""
    is_photo, longest = is_photo or image.format in _PHOTO_FORMATS, max(image.size)
    image.draft(None, fitted_size(*image.size, vision.image_patches))  # a JPEG decodes smaller
    image = plain_pixels(image)
    own_size = [round(side * longest / max(image.size)) for side in image.size]
    size = fitted_size(*image.size, vision.image_patches)
    data = encode_image(image.resize(size, reducing_gap=3), is_photo)
    return Picture(data, own_size[0], own_size[1], image_tokens(*size, vision.image_patches))


@contextlib.contextmanager
def _unless_corrupt() -> Iterator[None]:
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many types
        return


def _check_size(image: PIL.Image.Image, vision: Vision) -> None:
    if math.prod(image.size) > vision.limits.image_pixels:
        raise Unreadable(past_limit("image_pixels", vision.limits))


def _pages(image: PIL.Image.Image, pages: int, vision: Vision) -> Content:
    """A fax or a scan."""
    limits = vision.limits
    content = Content(cut=past_limit("images", limits) if pages > limits.images else "")
    for number in range(min(pages, limits.images)):
        image.seek(number)
        _check_size(image, vision)
        content.parts += [f"[Page {number + 1}]\n", picture_of(image, vision)]
    return content


def _animation(image: PIL.Image.Image, count: int, vision: Vision) -> Content:
    def frames() -> Iterator[video.Frame]:
        start = 0.0
        for frame in PIL.ImageSequence.Iterator(image):
            frame.load()  # some formats tell a frame's duration only now
            end = start + (frame.info.get("duration") or 100) / 1000
            yield video.Frame(end, lambda: plain_pixels(image.copy()))
            start = end

    if vision.frame_patches:
        seconds = max(frame.end for frame in frames())
        return video.read_timed_frames(frames(), seconds, vision)
    stills = min(count, _STILLS, vision.limits.images)
    content = Content(adaptations={Adaptation.MEDIA_REDUCED})
    content.parts.append(f"[An animation, as {stills} of its {count} frames]\n")
    for number in range(stills):
        image.seek(number * (count - 1) // max(1, stills - 1))
        content.parts.append(picture_of(image.copy(), vision))
    return content
