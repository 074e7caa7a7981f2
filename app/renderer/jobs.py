"""Turns a request's bytes into a job. This is the Renderer's work, without Ray."""

import asyncio
import time
from array import array
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, TypeVar

from msgspec.json import encode
from msgspec.structs import replace

from app.api import body, rules
from app.api.registry import APIS
from app.api.tokens import DETOKENIZE, DetokenizeRequest, TokenizeRequest
from app.config.limits import JSON_VALUES
from app.config.settings import Settings
from app.kimi.formats import State
from app.kimi.grammar.turn import TurnConstraints
from app.kimi.vocabulary import load_vocabulary
from app.protocol.adaptations import Adaptation
from app.protocol.conversation import Conversation, Json, Message, Request, Sampling
from app.protocol.errors import ApiError, ErrorCode, invalid, over_limit
from app.protocol.grammar import ANSWER, GrammarSpec
from app.protocol.messages import Choice, Generation, Job, Submission
from app.protocol.reply_spec import ReplySpec
from app.renderer.affinity import conversation_affinity, raw_affinity
from app.renderer.grammars import Grammars
from app.renderer.history import Histories
from app.renderer.media.attachments import Attachments
from app.renderer.prompts import UNLIMITED, Prompt, PromptBuilder
from app.util.children import Children, preload
from app.util.shares import Shares

T = TypeVar("T")
INLINE_BYTES = 512 << 10  # a larger body is read and rendered on a thread
DETOKENIZED_BYTES = 8 << 20  # twice the text of the longest context
MIN_PRIORITY = -1_000


class JobBuilder:
    def __init__(self, settings: Settings, children: type[Children] = Children) -> None:
        self._settings, self._family = settings, settings.model_family
        self.vocabulary = load_vocabulary(settings.vocabulary_source, self._family)
        self._guard = settings.repetition_detection.model_dump()
        preload(__name__)
        self._threads = Shares(per_key=2, in_all=4)  # Serve gives a replica of one CPU five
        share = (settings.prompt_cache_mb << 20) // 16
        self._histories = Histories(settings.limits, 6 * share)
        self._attachments = Attachments(settings, 3 * share, children)
        self._prompts = PromptBuilder(settings, self.vocabulary, 6 * share)
        self._grammars = Grammars(settings, self.vocabulary, share, children)

    async def job(self, submission: Submission) -> Job:
        """A follow-up turn stays on the event loop, where it is cheapest."""
        large = len(submission.body) > INLINE_BYTES
        request = await self._call(large, submission, self.read, submission)
        self._check_model(request.model)
        constraints = self.constraints(request)
        enforced = constraints
        if request.sampling.ignore_eos and constraints.need_grammar:  # which would force a stop
            request.adaptations.record(Adaptation.GRAMMAR_DROPPED)
            enforced = TurnConstraints(constraints.start, tools=[])
        salt, key_name = _salt(submission, request), submission.context.caller.name
        grammar, cached = await self._grammars.get(enforced, salt, key_name)
        messages = await self._messages(submission, request)
        # With a new grammar come new tools, whose part of the prompt is not cached either.
        slow = large or not cached or messages is not request.conversation.messages
        return await self._call(
            slow, submission, self._job, submission, request, messages, constraints, grammar
        )

    async def _call(
        self, on_thread: bool, submission: Submission, function: Callable[..., T], *args: Any
    ) -> T:
        if not on_thread:
            return function(*args)
        async with self._threads.turn(submission.context.caller.name):
            return await asyncio.to_thread(function, *args)

    def read(self, submission: Submission) -> Request:
        """Parses and checks a request. It decodes no attachment, and tokenizes nothing."""
        caller = submission.context.caller
        strict = self._settings.strict_api or caller.strict_api
        request = self._histories.read(
            APIS[submission.api], submission.body, caller.cache_salt, strict
        )
        rules.check_request(request, self._settings.limits)
        if strict:
            rules.check_as_moonshot(request, self._family)
        request.sampling = self._sampling(request)
        request.options.reasoning_events = self._settings.reasoning_events
        return request

    async def _messages(self, submission: Submission, request: Request) -> list[Message]:
        salt, key_name = _salt(submission, request), submission.context.caller.name
        return await self._attachments.resolve(
            request.conversation, salt, key_name, request.adaptations
        )

    def _job(
        self,
        submission: Submission,
        request: Request,
        messages: list[Message],
        constraints: TurnConstraints,
        grammar: GrammarSpec | None,
    ) -> Job:
        salt, sampling = _salt(submission, request), request.sampling
        context_length = submission.context_length or UNLIMITED
        prompt = self._prompts.build(request, messages, salt, context_length)
        limit = self._settings.limits.prompt_logprobs
        if sampling.prompt_logprobs is not None and prompt.length > limit:
            raise over_limit("prompt", "prompt_logprobs", limit)
        seeds = [
            None if sampling.seed is None else (sampling.seed + i) % 2**63 for i in range(request.n)
        ]
        generation = Generation(
            prompt=prompt.ids,
            sampling=sampling,
            grammar=grammar,
            salt=salt,
            images=[picture.data for picture in prompt.pictures],
            image_tokens=[picture.tokens for picture in prompt.pictures],
            choices=[Choice(index, seed) for index, seed in enumerate(seeds)],
        )
        self._settings.adapt_generation(request, constraints, generation)
        priority = submission.context.caller.priority
        if request.priority is not None:
            priority = min(priority, max(request.priority, MIN_PRIORITY))
        return Job(
            context=submission.context,
            reply=self.reply_spec(submission, request, prompt),
            generation=generation,
            affinity=conversation_affinity(request, submission.context, salt)
            if request.raw_prompt is None
            else raw_affinity(request, submission.context, salt, prompt.ids),
            family=self._family.name,
            priority=priority,
            adaptations=sorted(kind.value for kind in request.adaptations.kinds),
        )

    async def prompt(self, submission: Submission, request: Request) -> Prompt:
        """The prompt alone, even if it is longer than the context."""
        messages, salt = await self._messages(submission, request), _salt(submission, request)
        return await self._call(
            True, submission, self._prompts.build, request, messages, salt, JSON_VALUES
        )

    async def tokenize(self, submission: Submission) -> Json:
        """The prompt's ids and the count that usage would report; for `DETOKENIZE`, the text."""
        request = await self._call(True, submission, self._read_for_tokens, submission)
        if not isinstance(request, Request):
            return request
        self._check_model(request.model)
        prompt = await self.prompt(submission, request)
        ids = [] if submission.count_only else await asyncio.to_thread(self._model_ids, prompt)
        return {"tokens": ids, "counted": prompt.counted_tokens}

    def _model_ids(self, prompt: Prompt) -> list[int]:
        return prompt.expanded_ids(self.vocabulary.control.get("<|media_pad|>"))

    def _read_for_tokens(self, submission: Submission) -> Request | Json:
        """The request to render, or the answer if there is nothing to render."""
        if submission.api == DETOKENIZE:
            ids = body.validate(DetokenizeRequest, body.read_json(submission.body)).tokens
            if max(ids, default=0) >= len(self.vocabulary.pieces):
                raise invalid("tokens", "a token id is outside the vocabulary")
            if sum(len(self.vocabulary.pieces[id] or b"") for id in ids) > DETOKENIZED_BYTES:
                problem = f"tokens: their text is over the limit of {DETOKENIZED_BYTES} bytes"
                raise ApiError(413, problem, "tokens", ErrorCode.LIMIT_EXCEEDED)
            return {"prompt": self.vocabulary.decode(ids)}
        document = body.read_json(submission.body)
        if "messages" not in document and "prompt" in document:
            if not (text := body.validate(TokenizeRequest, document).prompt):
                return {"tokens": [], "counted": 0}
            submission = replace(submission, api="completions", body=encode({"prompt": text}))
        return self.read(submission)

    def reply_spec(self, submission: Submission, request: Request, prompt: Prompt) -> ReplySpec:
        conversation = request.conversation
        tools, messages = conversation.callable_tools(), conversation.messages
        may_call = tools and conversation.tool_choice != "none" and conversation.allowed_tools != []
        if request.options.token_ids:
            request.options.prompt_token_ids = array("i", self._model_ids(prompt)).tobytes()
        answer, strict = conversation.answer_format, [tool.name for tool in tools if tool.strict]
        schema = None if answer is None else answer.schema
        if answer and answer.strict and schema is not None:
            strict.append(ANSWER)
        return ReplySpec(
            id=submission.context.id,
            api=submission.api,
            model=request.model or self._settings.model_name,
            created=int(time.time()),
            stream=request.stream,
            n=request.n,
            options=request.options,
            sampling=request.sampling,
            start=self._start(conversation),
            tools=encode({tool.name: tool.parameters for tool in tools}),
            max_calls=(None if conversation.parallel_calls else 1) if may_call else 0,
            history_ids=_call_ids(messages) if request.options.native_call_ids else [],
            answer=b"" if schema is None else encode({ANSWER: schema}),
            strict=strict,
            spares_repetitive_calls=request.sampling.repetition_detection == self._guard,
            stop=request.stop,
            uncounted_tokens=prompt.uncounted_tokens,
            ignore_eos=request.sampling.ignore_eos,
            min_tokens=request.sampling.min_tokens,
            echoed_prompt=prompt.ids if request.echo else b"",
        )

    def _check_model(self, name: str | None) -> None:
        if name is not None and not self._settings.serves(name):
            served = ", ".join(map(repr, self._settings.model_patterns))
            message = f"model: this server has only the model {served}"
            raise ApiError(404, message, "model", ErrorCode.MODEL_NOT_FOUND)

    def _start(self, conversation: Conversation) -> State:
        """The state in which the prompt leaves the model."""
        prefix = conversation.prefix
        if (prefix and prefix.parts) or not self._family.is_thinking(conversation.thinking):
            return State.CONTENT
        return State.REASONING if self._family.prompt_opens_think or prefix else State.MESSAGE

    def constraints(self, request: Request) -> TurnConstraints:
        """What the grammar must enforce."""
        conversation = request.conversation
        named, choice = conversation.named_tool, conversation.tool_choice
        allowed = conversation.allowed_tools if named is None else [named]
        forbidden = choice == "none" or allowed == []
        tools = [] if forbidden else conversation.callable_tools()
        start = self._start(conversation)
        return TurnConstraints(
            start,
            tools=[tool for tool in tools if allowed is None or tool.name in allowed],
            must_call=choice == "required",
            forbids_calls=forbidden,
            parallel=conversation.parallel_calls and named is None,
            enforce_schemas=self._settings.enforce_schemas or choice == "required" or bool(allowed),
            answer=conversation.answer_format,
            thinking_budget=None if start is State.CONTENT else conversation.thinking.budget,
        )

    def _sampling(self, request: Request) -> Sampling:
        """The request's sampling parameters, with the model's defaults filled in."""
        sampling, family = replace(request.sampling), self._family
        if any(token >= len(self.vocabulary.pieces) for token in sampling.logit_bias or ()):
            raise invalid("logit_bias", "a token id is outside the vocabulary")
        if sampling.repetition_detection is None and not sampling.ignore_eos:
            sampling.repetition_detection = self._guard
        if request.raw_prompt is not None:
            return sampling
        if sampling.temperature is None:
            thinks = family.thinks == "always" or family.is_thinking(request.conversation.thinking)
            sampling.temperature = 1.0 if thinks else 0.6
        sampling.top_p = sampling.top_p or family.top_p
        return sampling


def _call_ids(messages: list[Message]) -> list[str]:
    calls = {call.id for message in messages for call in message.calls}
    return list(calls | {message.call_id for message in messages if message.call_id})


def _salt(submission: Submission, request: Request) -> str:
    salt = submission.context.caller.cache_salt
    if not request.cache_salt:
        return salt
    return blake2b(encode([salt, request.cache_salt]), digest_size=16).hexdigest()
