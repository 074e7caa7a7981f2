"""Every ordinary image reaches the model as a person sees it."""

import base64
from urllib.parse import quote

import PIL.Image
import pytest

from app.kimi.prompt.images import image_tokens, most_image_tokens
from app.protocol.errors import ApiError
from app.util.pixels import decode_image
from tests.agent_requests import exchange, user
from tests.support import DATA, InProcess, Pipeline, image_part, pipeline
from tests.unit.renderer.files import data_url, saved, sideways_photo, url_part

RED = PIL.Image.new("RGB", (64, 64), "red")


def pictures(part, kimi=None):
    part = url_part(data_url(part)) if isinstance(part, bytes) else part
    return (kimi or pipeline("k3")).prompt({"messages": [user([part])]}).pictures


def shown(part):
    (picture,) = pictures(part)
    return decode_image(picture.data)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"])
def test_every_ordinary_format_is_read(format):
    image = shown((DATA / "red.heic").read_bytes() if format == "HEIC" else saved(RED, format))
    assert image.size == (64, 64) and image.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


@pytest.mark.parametrize(("mode", "format"), [("I;16", "PNG"), ("I;16", "TIFF"), ("I;16B", "TIFF")])
def test_16_bits_are_scaled(mode, format):
    image = shown(saved(PIL.Image.frombytes(mode, (2, 1), b"\x40\x40\x80\x80"), format))
    assert [image.getpixel((x, 0)) for x in (0, 1)] == [(64,) * 3, (128,) * 3]


def test_any_base64_is_read():
    data = saved(PIL.Image.effect_noise((40, 40), 80), "PNG")
    data += b"\0" * ((1 - len(data)) % 3)
    plain, head = base64.b64encode(data).decode(), "data:image/png;base64,"
    assert set("+/=") <= set(plain)
    for url in (
        head + plain.rstrip("="),
        head + base64.urlsafe_b64encode(data).decode().rstrip("="),
        head + base64.encodebytes(data).decode(),
        head + quote(plain, safe=""),
        plain,
    ):
        assert pictures(url_part(url))[0].data == data


@pytest.mark.parametrize("family", ["k2.6", "k3"])
@pytest.mark.parametrize("size", [(560, 280), (8_064, 6_048)])
def test_a_photo_is_upright_and_48_megapixels_are_scaled_down(family, size):
    kimi = pipeline(family)
    (picture,) = pictures(sideways_photo(*size), kimi)
    image = decode_image(picture.data)
    assert (picture.height, picture.width) == size
    assert image.height / image.width == pytest.approx(size[0] / size[1], rel=0.01)
    assert image.height * image.width < 14e6
    assert image.getpixel((9, 9))[0] > 250 > 5 > image.getpixel((9, image.height - 9))[0]
    assert picture.tokens == image_tokens(*image.size, kimi.family.image_patches)
    assert not image.getexif().get(0x0112), "or vLLM would turn it again"


def test_damaged_exif_data_is_ignored():
    assert shown(saved(RED, "PNG", exif=b"Exif\0\0not a TIFF header")).size == (64, 64)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_transparency_is_left_to_the_engine(format):
    assert shown(saved(PIL.Image.new("RGBA", (8, 8)), format)).getpixel((0, 0))[3] == 0


def test_each_page_of_a_tiff_is_shown():
    assert len(pictures(saved(RED, "TIFF", save_all=True, append_images=[RED, RED]))) == 3


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"limits": {"image_pixels": 4_000}}, "limits.image_pixels"),
        ({"limits": {"image_bytes": 50}}, "limits.image_bytes"),
        ({"engine": {"language_model_only": True}}, "takes no images"),
    ],
)
def test_a_refusal_names_the_part_and_the_cause(args, cause):
    with pytest.raises(ApiError, match=rf"messages\[0\].content\[0\]: .*{cause}"):
        pictures(saved(RED, "PNG"), Pipeline("k2.5", **args))


@pytest.mark.parametrize(
    "args", [{"limits": {"images": 4}}, {"engine": {"limit_mm_per_prompt": {"vision_chunk": 4}}}]
)
def test_past_the_image_limit_the_oldest_go_in_steps_that_keep_the_prefix(args):
    kimi, parts = Pipeline("k2.5", **args), [image_part(28, 28 * (n + 1)) for n in range(7)]

    def kept(*messages):
        return [p.height // 28 for p in kimi.prompt({"messages": messages}).pictures]

    shots = [user([part]) for part in parts]
    assert [kept(*shots[:count]) for count in (4, 5, 6, 7)] == [
        [1, 2, 3, 4], [3, 4, 5], [3, 4, 5, 6], [5, 6, 7],
    ]  # fmt: skip
    assert kept(shots[0], user(parts[1:5])) == [2, 3, 4, 5]
    with pytest.raises(ApiError, match="too many"):
        kept(user(parts))


def test_an_image_is_decoded_once_for_each_key():
    keys = []

    class Counting(InProcess):
        async def run(self, key, *args):
            keys.append(key)
            return await super().run(key, *args)

    kimi = Pipeline("k3", Counting)
    request = {"messages": exchange("chat", "a", [image_part(56, 28)])}
    first, again, other = (kimi.job(request, salt=salt).generation for salt in "aab")
    assert first.images == again.images == other.images != [b""]
    assert len(keys) == 2


@pytest.mark.parametrize("patches", [16_384, 65_536])
def test_no_image_takes_more_than_the_bound(patches):
    widths, heights = range(7_000, 15_000, 83), range(1, 4_000, 6)
    most = max(image_tokens(width, height, patches) for width in widths for height in heights)
    assert 0.93 < most / most_image_tokens(patches) <= 1
