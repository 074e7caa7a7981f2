"""Replaces a conversation's images, videos and files with text and pictures.

What cannot be served is refused in the user's newest message. Elsewhere it becomes a note.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from app.config.settings import Settings
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Conversation, Document, Image, Message, Part, Picture
from app.protocol.errors import ApiError, ErrorCode, invalid
from app.protocol.notes import omission_note
from app.renderer.media.content import Content, Unreadable, Vision, past_limit
from app.renderer.media.files import inline_file, read_attachment
from app.renderer.media.urls import is_web_address
from app.util.cache import Cache
from app.util.children import ChildFailed, Children

FRESH_URL_S = 60  # a URL that is sent anew after this long may hold something else
FAILURE_LIFE_S = 600
VIDEO_TIME_FACTOR = 10  # times `limits.document_seconds`
MAX_REQUEST_BYTES = 256 << 20  # of pictures, as they go to the Engine
_ATTACHED = (Image, Document)
_VLLM_PICTURES = 999  # the default of `limit_mm_per_prompt`


class _Decoded(Struct):
    content: Content | None
    problem: str  # why there is no content
    at: float


@dataclass
class _Attachment:
    part: Image | Document
    is_new: bool  # no earlier turn had it
    is_refusable: bool  # it is in the user's newest message
    key: Hashable = None
    content: Content | None = None
    problem: str = ""


class Attachments:
    """An agent resends every file in every turn. Each is decoded once for an API key, and so also
    gives the same prompt each time, which keeps the prefix cached."""

    def __init__(self, settings: Settings, cache_bytes: int, children: type[Children]) -> None:
        family, limits = settings.model_family, settings.limits
        self._most_pictures = _engine_pictures(settings) if family.image_patches else 0
        patches = (family.image_patches, family.frame_patches) if self._most_pictures else (0, 0)
        images = min(limits.images, self._most_pictures or limits.images)
        self._vision = Vision(*patches, limits.model_copy(update={"images": images}))
        self._hosts = (settings.allowed_url_hosts or ["*"]) if settings.fetch_urls else []
        self._cache: Cache[Hashable, _Decoded] = Cache(cache_bytes)
        # Apart, so that a key's slow files do not hold up its own screenshots either.
        self._images, self._files, self._urls = children(2, 8), children(2, 8), children(4, 16)

    async def resolve(
        self, conversation: Conversation, salt: str, key_name: str, adaptations: Adaptations
    ) -> list[Message]:
        """The messages, with only text and pictures in them."""
        found = _find(conversation)
        if not found:
            return conversation.messages
        limits = self._vision.limits
        for kind, name in ((Image, "images"), (Document, "documents")):
            counts = [int(isinstance(each.part, kind)) for each in found]
            _drop_oldest(found, counts, getattr(limits, name), past_limit(name, limits))
        if adaptations.strict:
            for each in found:
                if isinstance(each.part, Document):
                    raise invalid(each.part.where, "files are not supported under strict_api")
        await self._decode(found, salt, key_name)
        counts = [len(each.content.pictures) if each.content else 0 for each in found]
        problem = f"the model takes {self._most_pictures} images and video chunks at most"
        _drop_oldest(found, counts, self._most_pictures, problem)
        replacements = iter([_parts(each, adaptations) for each in found])

        def resolved(part: Part) -> list[Part]:
            return next(replacements) if isinstance(part, _ATTACHED) else [part]

        return [
            replace(message, parts=[new for part in message.parts for new in resolved(part)])
            for message in conversation.messages
        ]

    async def _decode(self, found: list[_Attachment], salt: str, key_name: str) -> None:
        """The newest go first, four at a time."""
        missing = await asyncio.to_thread(self._look_up, found, salt)
        room = MAX_REQUEST_BYTES - sum(_bytes(each.content) for each in found)

        async def work() -> None:
            nonlocal room
            while missing:
                each = missing.pop()
                if room < 0:
                    each.problem = f"the request has over {MAX_REQUEST_BYTES >> 20} MiB of pictures"
                    continue
                decoded = await self._in_child(each, key_name)
                self._cache.put(each.key, decoded, _bytes(decoded.content))
                await asyncio.to_thread(_fill, each, decoded)
                room -= _bytes(each.content)

        workers = [asyncio.create_task(work()) for _ in missing[:4]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()

    def _look_up(self, found: list[_Attachment], salt: str) -> list[_Attachment]:
        """Fills in those that are cached, and returns the others."""
        missing, uses = [], Counter[bytes]()
        for each in found:
            part = each.part
            digest = blake2b(part.url.encode()).digest()
            uses[digest] += is_web_address(part.url)  # each mention of a URL has its own content
            each.key = salt, digest, uses[digest], type(part), getattr(part, "is_video", False)
            if each.problem:
                continue
            known = self._cache.get(each.key)
            if known and _still_holds(known, each):
                _fill(each, known)
            else:
                missing.append(each)
        return missing

    async def _in_child(self, each: _Attachment, key_name: str) -> _Decoded:
        part, seconds, children = each.part, self._vision.limits.document_seconds, self._files
        if isinstance(part, Image):
            if not self._vision.image_patches:
                return _Decoded(None, "this model takes no images or video", time.monotonic())
            if part.is_video:
                seconds *= VIDEO_TIME_FACTOR
            else:
                children = self._images
        children = self._urls if is_web_address(part.url) else children
        try:
            arguments = part, self._vision, self._hosts
            content = await children.run(key_name, seconds, read_attachment, *arguments)
            return _Decoded(content, "", time.monotonic())
        except Unreadable as error:
            return _Decoded(None, str(error), time.monotonic())
        except ChildFailed as error:
            if each.is_refusable and not error.by_its_input:
                message = f"{part.where}: reading it {error}"
                raise ApiError(503, message, part.where, ErrorCode.UNAVAILABLE) from None
            return _Decoded(None, f"reading it {error}", time.monotonic())


def _engine_pictures(settings: Settings) -> int:
    """How many vLLM takes in one prompt. With more, it would refuse every later turn."""
    if settings.engine.get("language_model_only"):
        return 0
    limits = settings.engine.get("limit_mm_per_prompt") or {}
    stated = [limits.get(modality, {}) for modality in ("image", "vision_chunk")]
    return min(s.get("count", _VLLM_PICTURES) if isinstance(s, dict) else s for s in stated)


def _find(conversation: Conversation) -> list[_Attachment]:
    messages = conversation.messages
    found = [
        (index, part)
        for index, message in enumerate(messages)
        for part in message.parts
        if isinstance(part, _ATTACHED)
    ]
    if not found:
        return []
    last_reply = max((i for i, m in enumerate(messages) if m.role == "assistant"), default=-1)
    newest = conversation.newest_input()
    return [
        _Attachment(part, index > last_reply, index == newest and messages[index].role == "user")
        for index, part in found
    ]


def _drop_oldest(found: list[_Attachment], counts: list[int], limit: int, problem: str) -> None:
    """Half the limit goes at a time, since each removal costs the cached prefix."""
    total, step = sum(counts), max(1, limit // 2)
    keep = total + (limit - total) // step * step
    for each, count in zip(found, counts, strict=True):
        if count and total > (limit if each.is_refusable else keep):
            each.content, each.problem = None, f"there are too many attachments: {problem}"
            total -= count


def _still_holds(known: _Decoded, each: _Attachment) -> bool:
    age = time.monotonic() - known.at
    if known.content is None:
        return not each.is_new and age < FAILURE_LIFE_S
    return not (each.is_new and age > FRESH_URL_S and is_web_address(each.part.url))


def _fill(each: _Attachment, decoded: _Decoded) -> None:
    each.content, each.problem = decoded.content, decoded.problem
    match decoded.content:
        case Content(parts=[Picture(data=b"") as picture]):  # the request's own file will do
            each.content = Content([replace(picture, data=inline_file(each.part.url)[0])])


def _bytes(content: Content | None) -> int:
    parts = content.parts if content else ()
    return sum(part.__sizeof__() if isinstance(part, str) else len(part.data) for part in parts)


def _parts(each: _Attachment, adaptations: Adaptations) -> list[Part]:
    part, content = each.part, each.content
    if isinstance(part, Image):
        subject = "A video" if part.is_video else "An image"
    else:
        subject = f"The file {part.title[:200]}" if part.title else "A file"
    if problem := content.cut if content else each.problem:
        code = ErrorCode.LIMIT_EXCEEDED if "(limits." in problem else None
        refusal = ApiError(400, f"{part.where}: {problem}", part.where, code)
        if each.is_refusable:
            raise refusal
        kind = Adaptation.DOCUMENT_TRUNCATED if content else Adaptation.PART_REPLACED
        adaptations.instead_of(refusal, kind)
    if content is None:
        return [omission_note(subject, problem)]
    for kind in content.adaptations:
        adaptations.instead_of(invalid(part.where, "the model cannot be shown all of it"), kind)
    rest = [omission_note("The rest of it", problem)] if problem else []
    if not content.is_document:
        return [*content.parts, *rest]
    adaptations.record(Adaptation.DOCUMENT_AS_TEXT)
    return [f"[{subject}, as text]\n", *content.parts, *rest]
