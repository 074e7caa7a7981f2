"""Replaces each document with its text, and each image that the model cannot see with a note."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from app.config.limits import Limits
from app.kimi.prompt.images import Picture
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Conversation, Document, Image, Message, Part
from app.protocol.errors import ApiError, invalid, over_limit
from app.protocol.notes import omission_note
from app.renderer.documents import DocumentReader, prompt_text


class MediaResolver:
    """The media of one request."""

    def __init__(
        self,
        read_image: Callable[[Image], Picture],
        documents: DocumentReader,
        limits: Limits,
        salt: str,
        adaptations: Adaptations,
    ) -> None:
        self._read_image, self._documents, self._limits = read_image, documents, limits
        self._salt, self._adaptations = salt, adaptations
        self._deadline = time.monotonic() + limits.document_seconds
        self._excess: dict[Image | Document, ApiError] = {}
        self.pictures: dict[Image, Picture] = {}  # of the images that remain

    def resolve(self, conversation: Conversation) -> list[Message]:
        """The messages, with only text and readable images in them."""
        media = conversation.media()
        if not media:
            return conversation.messages
        for kind, name in ((Image, "images"), (Document, "documents")):
            self._mark_excess([part for part in media if isinstance(part, kind)], name)
        return [replace(m, parts=list(map(self._part, m.parts))) for m in conversation.messages]

    def _mark_excess(self, parts: list[Image | Document], limit_name: str) -> None:
        """The oldest go, half the limit at a time: each removal costs the cached prefix."""
        limit = getattr(self._limits, limit_name)
        if len(parts) > limit:
            step = max(1, limit // 2)
            count = -(-(len(parts) - limit) // step) * step
            refusal = over_limit(parts[limit].where, limit_name, limit)
            self._excess |= dict.fromkeys(parts[:count], refusal)

    def _part(self, part: Part) -> Part:
        if isinstance(part, str):
            return part
        if self._excess and part in self._excess:
            self._adaptations.instead_of(self._excess[part], Adaptation.PART_REPLACED)
            return omission_note("An older attachment", "the conversation holds too many")
        return self._image(part) if isinstance(part, Image) else self._document(part)

    def _image(self, image: Image) -> Part:
        try:
            self.pictures[image] = self._read_image(image)
        except ApiError as refusal:
            self._adaptations.instead_of(refusal, Adaptation.PART_REPLACED)
            return omission_note("An image", refusal.message.removeprefix(f"{image.where}: "))
        return image

    def _document(self, document: Document) -> str:
        if self._adaptations.strict:
            raise invalid(document.where, "files are not supported under strict_api")
        out_of_time = time.monotonic() > self._deadline
        extract = self._documents.read(document, self._salt, out_of_time)
        record = self._adaptations.record
        record(Adaptation.DOCUMENT_AS_TEXT if extract.text else Adaptation.PART_REPLACED)
        if extract.text and extract.problem:
            record(Adaptation.DOCUMENT_TRUNCATED)
        return prompt_text(document, extract)
