"""Videos and animated images, as timed chunks of frames."""

import base64
import re

import PIL.Image
import pytest

from app.protocol.errors import ApiError
from app.util.pixels import decode_image
from tests.agent_requests import request_in, user
from tests.support import Pipeline, pipeline
from tests.unit.renderer.files import clip, data_url, saved, url_part

GREYS = [PIL.Image.new("RGB", (112, 56), (40 * second,) * 3) for second in range(3)]
CHUNK = "<|media_begin|>video<|media_content|><|media_pad|><|media_end|>"


def video(data):
    return url_part(data_url(data, "video/mp4"), "video_url")


def animation(format):
    data = saved(GREYS[0], format, save_all=True, append_images=GREYS[1:], duration=1_000)
    return url_part(data_url(data, "image/" + format.lower()))


def seconds_shown(prompt):
    chunks = (decode_image(picture.data) for picture in prompt.pictures)
    return [[round(frame.getpixel((5, 5))[0] / 40) for frame in chunk] for chunk in chunks]


def shapes():
    url = data_url(clip(3), "video/mp4")
    source = {"type": "base64", "media_type": "video/mp4", "data": url.partition(",")[2]}
    frames = [base64.b64encode(saved(GREYS[n // 2], "JPEG")).decode() for n in range(6)]
    return {
        "moonshot": ("chat", url_part(url, "video_url")),
        "vllm short": ("chat", {"video_url": url}),
        "vllm frames": (
            "chat",
            url_part("data:video/jpeg;base64," + ",".join(frames), "video_url"),
        ),
        "messages": ("messages", {"type": "video", "source": source}),
        "responses": ("responses", {"type": "input_video", "video_url": url}),
        "file": ("responses", {"type": "input_file", "file_data": source["data"]}),
        "webm": ("chat", video(clip(3, format="webm", codec="libvpx"))),
        "ts": ("chat", video(clip(3, format="mpegts", codec="libx264"))),
        "avi": ("chat", video(clip(3, format="avi"))),
        **{format: ("chat", animation(format)) for format in ("GIF", "WEBP", "PNG")},
    }


SHAPES = shapes()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_video_is_two_frames_a_second_in_chunks_of_four(shape):
    (api, part), kimi = SHAPES[shape], pipeline("k2.6")
    request = request_in(api, user([part, {"type": "text", "text": "What is it?"}]))
    assert f"|>00:00:00.000{CHUNK}00:00:02.000{CHUNK}\nWhat is it?" in kimi.text(request, api)
    assert seconds_shown(kimi.prompt(request, api)) == [[0, 0, 1, 1], [2, 2]]
    assert kimi.job(request, api).generation.image_tokens == [8, 8]


def test_frames_shrink_to_the_token_limit():
    kimi = Pipeline("k2.6", limits={"video_tokens": 100})
    prompt = kimi.prompt({"messages": [user([video(clip(6, (640, 360), rate=2))])]})
    assert 60 < sum(picture.tokens for picture in prompt.pictures) <= 100


def test_the_model_and_the_client_are_told_that_sound_is_left_out():
    request = {"messages": [user([video(clip(1, sound=True))])]}
    assert "sound was left out" in pipeline("k2.6").text(request)
    assert pipeline("k2.6").job(request).adaptations == ["media_reduced"]


def test_a_model_without_video_gets_an_animations_frames_as_images():
    text = pipeline("k3").text({"messages": [user([animation("GIF")])]})
    assert "as 3 of its 3 frames" in text and len(re.findall("image 112x56", text)) == 3


@pytest.mark.parametrize(
    ("family", "limits", "data", "cause"),
    [
        ("k3", {}, clip(1), "takes no video"),
        ("k2.6", {"video_seconds": 2}, clip(3), "limits.video_seconds"),
        ("k2.6", {"video_bytes": 99}, clip(1), "limits.video_bytes"),
        ("k2.6", {}, clip(1)[:300], "corrupt"),
    ],
    ids=["k3", "long", "large", "cut"],
)
def test_a_video_that_cannot_be_served_is_refused(family, limits, data, cause):
    with pytest.raises(ApiError, match=cause):
        Pipeline(family, limits=limits).job({"messages": [user([video(data)])]})


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    (tmp_path / "own.mp4").write_bytes(clip(1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ApiError, match="corrupt"):
        playlist = b"ffconcat version 1.0\nfile own.mp4\n"
        pipeline("k2.6").job({"messages": [user([video(playlist)])]})
