"""Video as Moonshot's processor gives it to K2.5: chunks of four frames, each after its time."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import av
import PIL.Image

from app.kimi.prompt.images import fitted_size, image_tokens
from app.protocol.conversation import Picture
from app.renderer.media.content import Content, Unreadable, Vision, past_limit
from app.util.pixels import encode_frames

FRAMES_PER_SECOND, FRAMES_PER_CHUNK = 2, 4
# Formats that hold their own data. A playlist would make FFmpeg open the URLs and files in it.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg",
    "protocol_whitelist": "none",
}


class Frame(NamedTuple):
    end: float  # the second until which it is shown
    image: Callable[[], PIL.Image.Image]  # few frames are needed, and this is the costly step


def read_video(data: bytes, vision: Vision) -> Content | None:
    """None if it is no video, or a corrupt one."""
    try:
        with av.open(io.BytesIO(data), "r", container_options=_OPTIONS) as file:
            if not file.streams.video:
                return None
            # A recording that was streamed does not state its length, so measure the packets.
            packets = [p for p in file.demux(video=0) if p.size]
            stream = file.streams.video[0]
            step = 1 / float(stream.average_rate or stream.guessed_rate or 25)
            times = [float(p.pts * p.time_base) for p in packets if p.pts is not None]
            first = max(0.0, min(times, default=0.0))
            seconds = max(times) - first + step if times else step * len(packets)

            def frames() -> Iterator[Frame]:
                """A frame lasts until the next. A screen recording can have seconds between."""
                shown = None
                decoded = (frame for p in [*packets, None] for frame in stream.decode(p))
                for number, frame in enumerate(decoded):
                    if shown:
                        yield Frame(
                            step * number if frame.pts is None else frame.time - first, shown
                        )
                    shown = _upright(frame)
                if shown:
                    yield Frame(seconds, shown)

            content = read_timed_frames(frames(), seconds, vision)
            if file.streams.audio:
                content.leave_out("The video's sound", "this model cannot hear")
            return content
    except av.FFmpegError:
        return None


def read_frames(images: Iterable[PIL.Image.Image], vision: Vision) -> Content:
    """Frames that the client has sampled. They come without times, so the model's rate is taken."""
    stills = list(images)
    frames = (Frame(n / FRAMES_PER_SECOND, image.copy) for n, image in enumerate(stills, 1))
    return read_timed_frames(frames, len(stills) / FRAMES_PER_SECOND, vision)


def read_timed_frames(frames: Iterable[Frame], seconds: float, vision: Vision) -> Content:
    if not vision.frame_patches:
        raise Unreadable("this model takes no video")
    limits = vision.limits
    if seconds > limits.video_seconds + 1 / FRAMES_PER_SECOND:
        raise Unreadable(past_limit("video_seconds", limits))
    count = max(FRAMES_PER_CHUNK, round(seconds * FRAMES_PER_SECOND))  # a short clip moves too
    chunk_tokens = max(1, limits.video_tokens // math.ceil(count / FRAMES_PER_CHUNK))
    samples, content, size = _sample(frames, seconds, count), Content(), None
    while chunk := list(islice(samples, FRAMES_PER_CHUNK)):
        size = size or _frame_size(chunk[0].size, chunk_tokens, vision.frame_patches)
        start = seconds / count * FRAMES_PER_CHUNK * len(content.pictures)
        data = encode_frames([image.resize(size, reducing_gap=3) for image in chunk])
        tokens = image_tokens(*size, vision.frame_patches)
        content.parts += [_timestamp(start), Picture(data, *size, tokens, is_video=True)]
    if not content.parts:
        raise Unreadable("none of its frames can be decoded")
    content.parts.append("\n")
    return content


def _upright(frame: av.VideoFrame) -> Callable[[], PIL.Image.Image]:
    return lambda: frame.to_image().rotate(frame.rotation, expand=True)


def _sample(frames: Iterable[Frame], seconds: float, count: int) -> Iterator[PIL.Image.Image]:
    """What is shown in the middle of each of `count` equal spans."""
    taken = 0
    for frame in frames:
        due = min(count, math.ceil(frame.end / seconds * count - 0.5))
        if due > taken:
            yield from [frame.image()] * (due - taken)
            taken = due


def _frame_size(size: tuple[int, int], most_tokens: int, most_patches: int) -> tuple[int, int]:
    patches = min(most_patches, 4 * most_tokens)
    while image_tokens(*size, patches) > most_tokens and patches > 1:  # sides are rounded up
        patches = patches * 19 // 20
    return fitted_size(*size, patches)


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
