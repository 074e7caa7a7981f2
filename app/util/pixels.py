"""The pictures that the Renderer makes and the Engine shows: an image file, or a video's frames."""

import contextlib
import io

import msgspec
import PIL.Image
import PIL.ImageOps

_FRAMES = b"frames:"  # no image file starts so
_JPEG_QUALITY = 92


def plain_pixels(image: PIL.Image.Image) -> PIL.Image.Image:
    """The image upright and of 8 bits, in RGB, or in RGBA if it has transparency."""
    image.load()
    with contextlib.suppress(Exception):  # a photo with damaged EXIF data is still a photo
        PIL.ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow would clip its values, not scale them
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    elif image.mode in ("I", "F"):  # these have no fixed range
        low, high = image.getextrema()
        assert not isinstance(low, tuple) and not isinstance(high, tuple)
        scale = 255 / (high - low or 1)
        image = image.convert("F").point(lambda value: (value - low) * scale).convert("L")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def on_white(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode != "RGBA":
        return image
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image).convert(
        "RGB"
    )


def encode_image(image: PIL.Image.Image, is_photo: bool) -> bytes:
    file = io.BytesIO()
    image.info.clear()
    if is_photo and image.mode == "RGB":
        image.save(file, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    else:
        image.save(file, "PNG", compress_level=3)
    return file.getvalue()


def encode_frames(frames: list[PIL.Image.Image]) -> bytes:
    return _FRAMES + msgspec.msgpack.encode([encode_image(on_white(f), True) for f in frames])


def decode_image(data: bytes) -> PIL.Image.Image | list[PIL.Image.Image]:
    """An image, or the frames of a video's chunk."""
    if not data.startswith(_FRAMES):
        return plain_pixels(PIL.Image.open(io.BytesIO(data)))
    files = msgspec.msgpack.decode(data.removeprefix(_FRAMES))
    return [plain_pixels(PIL.Image.open(io.BytesIO(file))) for file in files]
