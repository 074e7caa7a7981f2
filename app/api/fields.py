"""The request fields that several APIs share."""

from typing import Annotated

from pydantic import Field, Tag

from app.api.answer import AnswerFields
from app.api.body import (
    BY_JSON_TYPE,
    CAPPED,
    WHOLE,
    Count,
    Int64,
    Natural,
    Null,
    RequestModel,
    Text,
)
from app.api.reading import NeutralValues, Reading
from app.api.thinking import ThinkingFields
from app.protocol.conversation import ClientTool, Conversation, Request, Sampling, ToolKind
from app.protocol.errors import invalid
from app.protocol.repetition import RepetitionDetection

_LEAST_TOP_P = 1e-6  # for 0, by which OpenAI means the likeliest token alone. vLLM refuses 0
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20), WHOLE]

# Fields of vLLM's and llama.cpp's that would change the result.
UNSUPPORTED_FIELDS: NeutralValues = {
    **dict.fromkeys(
        ["guided_choice", "guided_grammar", "guided_regex", "prompt_logprobs", "structural_tag",
         "allowed_token_ids", "kv_transfer_params", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(
        ["include_stop_str_in_output", "return_tokens_as_token_ids", "use_beam_search"], (False,)),
    **dict.fromkeys(["bad_words", "logits_processors", "stop_token_ids", "vllm_xargs"], ([], {})),
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    "grammar": ("",),
}  # fmt: skip


class StreamOptions(RequestModel):
    include_usage: bool | None = None


class CommonFields(RequestModel):
    """The fields of every API."""

    model: str | None = None
    stream: bool | None = None
    priority: Int64 | None = None
    repetition_detection: RepetitionDetection | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    stop: Annotated[Text | Annotated[list[str], Tag("<list>")] | Null, BY_JSON_TYPE] = None
    min_tokens: Natural | None = None
    ignore_eos: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Annotated[int, Field(ge=-1), WHOLE, CAPPED] | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=1024
    )
    seed: Int64 | None = None

    def request(
        self, conversation: Conversation, max_tokens: int | None, reading: Reading
    ) -> Request:
        request = Request(
            conversation,
            self._sampling(max_tokens),
            model=self.model,
            stream=bool(self.stream),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            priority=self.priority,
            cache_key=self.prompt_cache_key,
            cache_salt=self.cache_salt,
            adaptations=reading.adaptations,
        )
        request.options.tools = {
            tool.name: ClientTool(tool.kind, tool.namespace, tool.member_name or tool.name)
            for tool in conversation.declared_tools()
            if tool.namespace or tool.kind is not ToolKind.FUNCTION
        }
        return request

    def _sampling(self, max_tokens: int | None) -> Sampling:
        bias, detection = self.logit_bias or {}, self.repetition_detection
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in bias):
            raise invalid("logit_bias", "its keys must be token ids")
        if max_tokens and (self.min_tokens or 0) > max_tokens:
            raise invalid("min_tokens", f"cannot exceed max_tokens, which is {max_tokens}")
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or 0,
            ignore_eos=bool(self.ignore_eos),
            temperature=self.temperature,
            top_p=_LEAST_TOP_P if self.top_p == 0 else self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(key): value for key, value in bias.items()} or None,
            seed=self.seed,
            repetition_detection=None if detection is None else detection.model_dump(),
        )


class ConversationFields(CommonFields, ThinkingFields, AnswerFields):
    """The fields of chat, Messages and Responses."""

    def request(
        self, conversation: Conversation, max_tokens: int | None, reading: Reading
    ) -> Request:
        conversation.answer_format = self.answer_format(reading.adaptations)
        request = super().request(conversation, max_tokens, reading)
        request.options.hide_reasoning = self.hides_reasoning
        return request


class ChoicesFields(CommonFields):
    """The fields of both chat and completions."""

    stream_options: StreamOptions | None = None
    n: Count | None = None
    max_tokens: Count | None = None
    return_token_ids: bool | None = None

    def ask_for_choices(self, request: Request, logprobs: int | None) -> None:
        request.n, request.sampling.logprobs, options = self.n or 1, logprobs, request.options
        options.include_usage = bool(self.stream_options and self.stream_options.include_usage)
        options.logprobs = logprobs is not None
        options.token_ids = bool(self.return_token_ids)
