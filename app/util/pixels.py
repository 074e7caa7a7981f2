"""Decoding an image file, which the Renderer does to measure it and the Engine to show it."""

import contextlib
import io

import PIL.Image
import PIL.ImageOps


def decode_image(data: bytes, keep_transparency: bool) -> PIL.Image.Image:
    """The image upright, in RGB or RGBA. Transparency that is not kept becomes white."""
    image = PIL.Image.open(io.BytesIO(data))
    image.load()
    turn_upright(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if keep_transparency:
        return image.convert("RGBA")
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def turn_upright(image: PIL.Image.Image) -> None:
    """Applies the EXIF orientation, in place. A photo with damaged EXIF data is still a photo."""
    with contextlib.suppress(Exception):
        PIL.ImageOps.exif_transpose(image, in_place=True)
