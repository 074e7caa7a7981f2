"""Reading images: orientation, transparency, and decoding each once."""

import base64
import io
from unittest.mock import Mock

import PIL.ExifTags
import PIL.Image
import pytest

from app.config.limits import Limits
from app.kimi.families import FAMILIES
from app.kimi.prompt.images import image_tokens, most_image_tokens
from app.protocol.conversation import Image
from app.renderer.images import ImageReader
from app.util.pixels import decode_image


def saved(image, format, **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return f"data:image/{format.lower()};base64," + base64.b64encode(data.getvalue()).decode()


def sideways_photo(width, height):
    """As a phone stores a portrait: its left half, which is white, is the top."""
    image, exif = PIL.Image.new("RGB", (width, height), "black"), PIL.Image.Exif()
    image.paste("white", (0, 0, width // 2, height))
    exif[PIL.ExifTags.Base.Orientation] = 6
    return {"type": "image_url", "image_url": {"url": saved(image, "JPEG", exif=exif)}}


def read(url, reader=None, salt=""):
    return (reader or ImageReader(FAMILIES["k3"], Limits())).read(Image(url, "here"), salt)


def test_a_photo_is_measured_and_decoded_upright():
    picture = read(sideways_photo(560, 280)["image_url"]["url"])
    decoded = decode_image(picture.data, False)
    assert (picture.width, picture.height) == decoded.size == (280, 560)
    assert (decoded.getpixel((140, 10)), decoded.getpixel((140, 550))) == ((255,) * 3, (0,) * 3)
    assert PIL.ExifTags.Base.Orientation not in decoded.getexif(), "or vLLM would turn it again"


def test_damaged_exif_data_is_ignored():
    picture = read(saved(PIL.Image.new("RGB", (56, 28)), "PNG", exif=b"Exif\0\0not a TIFF header"))
    assert (picture.width, picture.height) == decode_image(picture.data, False).size == (56, 28)


def test_transparency_becomes_white():
    picture = read(saved(PIL.Image.new("RGBA", (28, 28), (0, 0, 0, 0)), "PNG"))
    assert decode_image(picture.data, False).getpixel((0, 0)) == (255, 255, 255)


def test_an_image_is_decoded_once_for_each_salt(monkeypatch):
    url, reader = (
        saved(PIL.Image.new("RGB", (56, 28)), "PNG"),
        ImageReader(FAMILIES["k3"], Limits()),
    )
    monkeypatch.setattr(PIL.Image, "open", Mock(wraps=PIL.Image.open))
    assert read(url, reader, "a") == read(url, reader, "a") == read(url, reader, "b")
    assert PIL.Image.open.call_count == 2


@pytest.mark.parametrize("patches", [16_384, 65_536])
def test_no_image_takes_more_than_the_bound(patches):
    widths, heights = range(7_000, 15_000, 83), range(1, 4_000, 6)
    most = max(image_tokens(width, height, patches) for width in widths for height in heights)
    assert 0.93 < most / most_image_tokens(patches) <= 1
