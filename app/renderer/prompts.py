"""A request's prompt as token ids, adapted to what the model can take."""

import sys
from array import array

from msgspec import Struct
from msgspec.structs import replace

from app.config.settings import Settings
from app.kimi.prompt.raw import write_raw_text
from app.kimi.prompt.writer import ID_BYTES, PromptWriter, SegmentCache
from app.kimi.vocabulary import Vocabulary
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Message, Picture, Request, Thinking
from app.protocol.errors import invalid, too_long
from app.renderer.notices import with_notices
from app.renderer.truncation import shortened
from app.util.cache import Cache

_NEAREST_EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "max"}
UNLIMITED = sys.maxsize // 2  # the context length until an Engine has reported it


class Prompt(Struct):
    ids: bytes
    pictures: list[Picture] = []
    uncounted_tokens: int = 0  # those that usage leaves out
    skipped_tokens: int = 0  # an estimate for what was not tokenized, in a prompt far too long

    @property
    def token_ids(self) -> list[int]:
        return array("i", self.ids).tolist()

    def expanded_ids(self, pad: int | None) -> list[int]:
        """The ids as the model gets them, with each image's pad repeated."""
        if not self.pictures:
            return self.token_ids
        counts = (picture.tokens for picture in self.pictures)
        return [i for i in self.token_ids for _ in range(next(counts) if i == pad else 1)]

    @property
    def length(self) -> int:
        """The tokens that it takes in the model's context."""
        pads = sum(picture.tokens - 1 for picture in self.pictures)
        return len(self.ids) // ID_BYTES + pads + self.skipped_tokens

    @property
    def counted_tokens(self) -> int:
        """The number that usage reports."""
        return self.length - self.uncounted_tokens


class PromptBuilder:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, cache_bytes: int) -> None:
        self._settings, self._family, self._vocabulary = settings, settings.model_family, vocabulary
        self._segments: SegmentCache = Cache(cache_bytes)

    def build(
        self, request: Request, messages: list[Message], salt: str, context_length: int = UNLIMITED
    ) -> Prompt:
        """`messages` are the request's, with their attachments decoded. Refuses a prompt that
        leaves no room in the context for a reply."""
        if request.raw_prompt is None:
            prompt = self._conversation(request, messages, salt, context_length)
        else:
            prompt = self._raw(request.raw_prompt, salt, context_length)
        if prompt.length >= context_length:
            raise too_long(prompt.length, context_length)
        return prompt

    def _writer(self, salt: str, context_length: int) -> PromptWriter:
        # Agents choose how much to drop from the count in the error, so a near miss is exact.
        return PromptWriter(self._vocabulary, self._segments, salt, 2 * context_length)

    def _raw(self, prompt: str | list[int], salt: str, context_length: int) -> Prompt:
        if isinstance(prompt, list):
            if max(prompt) >= len(self._vocabulary.pieces):
                raise invalid("prompt", "a token id is outside the vocabulary")
            return Prompt(array("i", prompt).tobytes())
        out = self._writer(salt, context_length)
        write_raw_text(out, prompt, self._vocabulary)
        return Prompt(out.ids(), skipped_tokens=out.skipped_tokens())

    def _conversation(
        self, request: Request, messages: list[Message], salt: str, context_length: int
    ) -> Prompt:
        family, adaptations = self._family, request.adaptations
        conversation = replace(
            request.conversation,
            thinking=self._nearest_thinking(request.conversation.thinking, adaptations),
            messages=messages,
        )

        def render(messages: list[Message]) -> Prompt:
            out = self._writer(salt, context_length)
            messages = with_notices(messages, request, family)
            family.write_prompt(out, replace(conversation, messages=messages), family, adaptations)
            uncounted = 0 if conversation.prefix else family.pending_tokens
            return Prompt(out.ids(), out.pictures, uncounted, out.skipped_tokens())

        prompt = render(conversation.messages)
        if request.truncate and prompt.length >= context_length:
            adaptations.record(Adaptation.HISTORY_TRUNCATED)
            for fewer in shortened(conversation.messages, context_length):
                prompt = render(fewer)
                if prompt.length <= context_length * 7 // 8:  # the reply needs room too
                    break
        return prompt

    def _nearest_thinking(self, asked: Thinking, adaptations: Adaptations) -> Thinking:
        family, effort = self._family, asked.effort
        if asked.where and (family.thinks, asked.enabled) in (("never", True), ("always", False)):
            refusal = invalid(asked.where, f"this model ({family.name}) {family.thinks} thinks")
            adaptations.instead_of(refusal, Adaptation.THINKING_REPLACED)
        if effort and effort not in family.efforts and family.is_thinking(asked):
            if family.efforts and asked.on_kimi_scale:
                refusal = invalid(asked.where, f"the effort is one of {', '.join(family.efforts)}")
                adaptations.instead_of(refusal, Adaptation.EFFORT_REPLACED)
            adaptations.record(Adaptation.EFFORT_REPLACED)
            effort = _NEAREST_EFFORTS.get(effort)
        keep = self._settings.keep_reasoning if asked.keep is None else asked.keep
        return replace(asked, effort=effort, keep=keep)
