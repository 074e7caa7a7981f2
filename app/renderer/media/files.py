"""Finds what a file is from its bytes, since clients label files carelessly, and reads it."""

import base64
import json
import re
from email.message import Message
from urllib.parse import unquote_to_bytes

from app.protocol.conversation import Document, Image
from app.renderer.media import images, pdf, urls, video
from app.renderer.media.content import Content, Unreadable, Vision, past_limit

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SCHEME = re.compile(r"(?!data:)[a-z][\w+.-]{0,15}:", re.IGNORECASE)


def read_attachment(part: Image | Document, vision: Vision, hosts: list[str]) -> Content:
    try:
        return _fetch_and_read(part, vision, hosts)
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # a decoder's surprise would otherwise fail every later turn too
        raise Unreadable(f"it could not be decoded ({type(error).__name__})") from None


def _fetch_and_read(part: Image | Document, vision: Vision, hosts: list[str]) -> Content:
    limit = "document_bytes" if isinstance(part, Document) else "image_bytes"
    limit = "video_bytes" if isinstance(part, Image) and part.is_video else limit
    most = getattr(vision.limits, limit)
    if part.url.startswith("data:video/jpeg;"):  # vLLM's form: frames, with commas between them
        frames = (from_base64(frame) for frame in part.url.split(",")[1:])
        return video.read_frames(map(images.open_frame, frames), vision)
    if urls.is_web_address(part.url):
        data, media_type = urls.fetch(part.url, hosts, most + 1, vision.limits.fetch_seconds)
    else:
        data, media_type = inline_file(part.url)
    if len(data) > most:
        raise Unreadable(past_limit(limit, vision.limits))
    content = _read(data, media_type, isinstance(part, Document), vision)
    if not urls.is_web_address(part.url):
        for picture in content.pictures:
            if picture.data is data:  # every turn brings the file again, so no cache need hold it
                picture.data = b""
    return content


def inline_file(url: str) -> tuple[bytes, str]:
    """The bytes and the media type of a data: URL, or of bare base64."""
    if _SCHEME.match(url):
        raise Unreadable("only base64, data: URLs and http(s) URLs are read")
    header, _, payload = url[5:].partition(",") if url.startswith("data:") else (";base64", "", url)
    return from_base64(payload) if ";base64" in header else unquote_to_bytes(payload), header


def from_base64(text: str) -> bytes:
    """In either alphabet, with or without padding, line breaks and percent escapes."""
    try:
        return base64.b64decode(unquote_to_bytes(text).translate(_URL_SAFE) + b"==")
    except ValueError:
        raise Unreadable("it is not valid base64") from None


def _read(data: bytes, media_type: str, may_be_text: bool, vision: Vision) -> Content:
    if not data:
        raise Unreadable("it is empty")
    text = _text(data, media_type) if may_be_text else None
    # A PDF may have other bytes before its mark, but a text may quote that mark too.
    if data.lstrip().startswith(b"%PDF-") or (text is None and b"%PDF-" in data[:1024]):
        return pdf.read_pdf(data, vision)
    if text is not None:
        most = vision.limits.document_chars
        cut = past_limit("document_chars", vision.limits) if len(text) > most else ""
        return Content([text[:most] + "\n"], is_document=True, cut=cut)
    if content := images.read_image(data, vision) or video.read_video(data, vision):
        return content
    known = f"an image ({', '.join(images.FORMATS)}), a video or a PDF"
    also = ", nor text in Unicode or in its declared charset" if may_be_text else ""
    raise Unreadable(f"it is corrupt, or not {known}{also}")


def _text(data: bytes, media_type: str) -> str | None:
    """A charset is never guessed: a wrong guess would change the text without a sign."""
    header = Message()
    header["content-type"] = media_type
    try:
        text = data.decode(header.get_content_charset() or json.detect_encoding(data))
        text.encode()
    except (ValueError, LookupError):
        return None
    return None if "\0" in text else text.removeprefix("\ufeff").replace("\r\n", "\n")
