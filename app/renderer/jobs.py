"""A request's bytes to a job: validation, prompt and grammar. The Renderer's work, without Ray."""

import time
from array import array
from functools import partial
from hashlib import blake2b
from zlib import crc32

from msgspec import Struct
from msgspec.json import encode

from app.api import rules
from app.api.body import read_json
from app.api.registry import APIS
from app.config.settings import Settings
from app.kimi import formats
from app.kimi.formats import State
from app.kimi.grammar.turn import Demands
from app.kimi.prompt import k2, k3
from app.kimi.prompt.images import Picture, read_image
from app.kimi.prompt.writer import PromptWriter, SegmentCache
from app.kimi.vocabulary import load_vocabulary
from app.protocol.conversation import Conversation, Image, Json, Request, Sampling
from app.protocol.errors import ApiError, ErrorCode, invalid
from app.protocol.messages import Affinity, Choice, Generation, Job, Submission
from app.protocol.reply_spec import ReplySpec
from app.renderer.grammars import Grammars
from app.renderer.history import Histories
from app.standin import seam
from app.util.cache import Cache

_PROMPT_WRITERS = {formats.K2: k2.write_prompt, formats.K3: k3.write_prompt}


class Prompt(Struct):
    ids: bytes
    pictures: list[Picture]
    uncounted_tokens: int

    @property
    def token_ids(self) -> list[int]:
        return array("i", self.ids).tolist()

    @property
    def counted_tokens(self) -> int:
        """The number that usage reports."""
        pads = sum(picture.tokens - 1 for picture in self.pictures)
        return len(self.ids) // 4 + pads - self.uncounted_tokens


class JobBuilder:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._family = settings, settings.model_family
        self.vocabulary = load_vocabulary(settings.vocabulary_source, self._family)
        eighth = (settings.prompt_cache_mb << 20) // 8
        self._segments: SegmentCache = Cache(3 * eighth)
        self._histories = Histories(
            partial(self._read, "chat"), settings.limits.messages, 3 * eighth
        )
        self._grammars = Grammars(settings, self.vocabulary, eighth)
        self._pictures: Cache[tuple[str, str], Picture] = Cache(eighth)

    def read(self, submission: Submission) -> Request:
        settings = self._settings
        if submission.api == "chat":
            request = self._histories.read(submission.body, submission.context.caller.cache_salt)
        else:
            request = self._read(submission.api, submission.body)
        rules.check_request(request, settings.limits)
        if settings.strict_api:
            rules.check_as_moonshot(request)
        return request

    def _read(self, api: str, body: bytes) -> Request:
        return APIS[api].read(read_json(body), self._settings.limits)

    def _check_model(self, name: str | None) -> None:
        served = self._settings.served_model_name
        if name not in (None, served):
            message = f"model: this server has only the model {served!r}"
            raise ApiError(404, message, "model", ErrorCode.MODEL_NOT_FOUND)

    def job(self, submission: Submission, request: Request) -> Job:
        self._check_model(request.model)
        salt = submission.context.caller.cache_salt
        if request.cache_salt:
            salt = blake2b(encode([salt, request.cache_salt]), digest_size=16).hexdigest()
        demands = self._demands(request.conversation)
        sampling = self._sampling(request)
        prompt, grammar = self.prompt(request.conversation, salt), self._grammars.get(demands, salt)
        generation = Generation(
            prompt=prompt.ids,
            sampling=sampling,
            grammar=grammar,
            salt=salt,
            images=[picture.data for picture in prompt.pictures],
            image_tokens=[picture.tokens for picture in prompt.pictures],
            choices=[
                Choice(index, None if sampling.seed is None else (sampling.seed + index) % 2**63)
                for index in range(request.n)
            ],
        )
        seam.adapt_generation(self._settings, self.vocabulary, request, demands, generation)
        return Job(
            context=submission.context,
            reply=self.reply_spec(submission, request),
            generation=generation,
            affinity=_affinity(request, salt),
            priority=submission.context.caller.priority,
        )

    def tokenize(self, submission: Submission) -> Json:
        """The prompt's ids, and the count that usage would report."""
        document = read_json(submission.body)
        if "messages" not in document and isinstance(text := document.get("prompt"), str):
            ids = self.vocabulary.encode(text)
            return {"tokens": ids, "counted": len(ids)}
        request = self.read(submission)
        self._check_model(request.model)
        prompt = self.prompt(request.conversation, submission.context.caller.cache_salt)
        return {"tokens": prompt.token_ids, "counted": prompt.counted_tokens}

    def prompt(self, conversation: Conversation, salt: str) -> Prompt:
        family = self._family

        def picture(image: Image) -> Picture:
            found = self._pictures.get((salt, image.url))
            if found is None:
                found = read_image(image, family, self._settings.limits)
                self._pictures.put((salt, image.url), found, len(image.url) + len(found.data))
            return found

        out = PromptWriter(self.vocabulary, self._segments, salt, picture)
        thinking = family.is_thinking(conversation.thinking)
        _PROMPT_WRITERS[family.format](out, conversation, family, thinking)
        return Prompt(out.ids(), out.pictures, self._uncounted(conversation))

    def reply_spec(self, submission: Submission, request: Request) -> ReplySpec:
        conversation = request.conversation
        tools = conversation.callable_tools()
        may_call = tools and conversation.tool_choice != "none"
        return ReplySpec(
            id=submission.context.id,
            api=submission.api,
            model=self._settings.model_name,
            created=int(time.time()),
            stream=request.stream,
            n=request.n,
            options=request.options,
            start=self._start(conversation),
            tools=encode({tool.name: tool.parameters for tool in tools}),
            max_calls=(None if conversation.parallel_calls else 1) if may_call else 0,
            history_ids=list(
                {c.id for m in conversation.messages for c in m.calls}
                | {m.call_id for m in conversation.messages if m.call_id}
            ),
            stop=request.stop,
            uncounted_tokens=self._uncounted(conversation),
        )

    def _uncounted(self, conversation: Conversation) -> int:
        return 0 if conversation.prefix else self._family.pending_tokens

    def _start(self, conversation: Conversation) -> State:
        """The state in which the prompt leaves the model."""
        prefix = conversation.prefix
        if (prefix and prefix.parts) or not self._family.is_thinking(conversation.thinking):
            return State.CONTENT
        return State.REASONING if self._family.prompt_opens_think or prefix else State.MESSAGE

    def _demands(self, conversation: Conversation) -> Demands:
        named, choice = conversation.named_tool, conversation.tool_choice
        tools = [] if choice == "none" else conversation.callable_tools()
        start = self._start(conversation)
        return Demands(
            start,
            tools=[tool for tool in tools if named in (None, tool.name)],
            must_call=choice == "required",
            forbids_calls=choice == "none",
            parallel=conversation.parallel_calls and named is None,
            enforce_schemas=self._settings.enforce_schemas or choice == "required",
            answer=conversation.answer_format,
            thinking_budget=None if start is State.CONTENT else conversation.thinking.budget,
        )

    def _sampling(self, request: Request) -> Sampling:
        sampling, family = request.sampling, self._family
        if any(token >= len(self.vocabulary.pieces) for token in sampling.logit_bias or ()):
            raise invalid("logit_bias", "a token id is outside the vocabulary")
        if sampling.temperature is None:
            sampling.temperature = 1.0 if family.is_thinking(request.conversation.thinking) else 0.6
        sampling.top_p = sampling.top_p or family.top_p
        return sampling


def _affinity(request: Request, salt: str) -> Affinity:
    if request.cache_key:
        return Affinity(crc32((salt + request.cache_key).encode()))
    messages = request.conversation.messages
    replies = [place for place, message in enumerate(messages) if message.role == "assistant"]
    opening = crc32(encode([salt, messages[: replies[0] if replies else None]]))

    def turn_ending_at(end: int) -> int:
        """Tells apart conversations that open alike. It need not read the whole history."""
        return crc32(encode([end, messages[max(0, end - 2) : end]]), opening)

    return Affinity(
        opening, turn_ending_at(replies[-1]) if replies else 0, turn_ending_at(len(messages))
    )
