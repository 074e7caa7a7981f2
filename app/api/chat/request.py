"""Reads OpenAI's chat completions, with Moonshot's and vLLM's extensions, into a `Request`."""

from typing import Annotated, Literal

from pydantic import Field, SkipValidation

from app.api import body, tool_use
from app.api.body import CAPPED, WHOLE, Count, Natural, RequestModel
from app.api.chat.messages import ChatMessage, ChatTool, read_message, read_tools
from app.api.fields import UNSUPPORTED_VLLM_FIELDS, SamplingFields, TopLogprobs
from app.api.reading import NeutralValues, Reading
from app.api.tool_use import AnthropicToolChoice, OpenAiToolChoice
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import AnswerFormat, Conversation, Json, Request, Thinking
from app.protocol.errors import invalid

_UNSUPPORTED: NeutralValues = {
    **UNSUPPORTED_VLLM_FIELDS,
    **dict.fromkeys(["audio", "chat_template"], ()),
    **dict.fromkeys(["add_special_tokens", "continue_final_message", "echo"], (False,)),
    **dict.fromkeys(["documents", "functions", "mm_processor_kwargs"], ([], {})),
    **dict.fromkeys(["add_generation_prompt", "include_reasoning"], (True,)),
    "function_call": ("none",),
    "modalities": (["text"],),
}
_HINTS: NeutralValues = {"prediction": (), "verbosity": ("medium",)}
_OPENAI_EFFORTS = (None, "none", "minimal", "low", "medium", "high", "xhigh", "max")


class ChatThinking(RequestModel):
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    effort: str | None = None
    keep: str | None = None
    budget_tokens: Natural | None = None


class TemplateSwitches(RequestModel, extra="allow"):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    thinking_effort: str | None = None


class NamedSchema(RequestModel):
    name: str = Field(min_length=1)
    definition: Json = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChatRequest(SamplingFields):
    messages: SkipValidation[list[ChatMessage]]
    tools: SkipValidation[list[ChatTool | Json] | None] = None
    tool_choice: OpenAiToolChoice = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    thinking: ChatThinking | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateSwitches | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1), WHOLE, CAPPED] | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None


def read_request(document: Json, reading: Reading) -> Request:
    reading.refuse_fields(document, _UNSUPPORTED)
    reading.ignore_fields(document, _HINTS, Adaptation.FIELD_IGNORED)
    reading.ignore_fields(document, {"web_search_options": ()}, Adaptation.HOSTED_TOOL_DROPPED)
    chat = body.validate(ChatRequest, document)
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    sampling = chat.sampling(
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
        logprobs=(chat.top_logprobs or 0) if chat.logprobs else None,
    )
    return chat.request(_conversation(chat, reading), sampling, reading)


def _conversation(chat: ChatRequest, reading: Reading) -> Conversation:
    adaptations = reading.adaptations
    entries = reading.history(chat.messages, "messages", read_message)
    messages = [message for entry in entries for message in entry.messages]
    conversation = Conversation(
        messages,
        prefix=messages.pop() if entries[-1].partial else None,
        tools=reading.value(chat.tools, "tools", read_tools),
        parallel_calls=chat.parallel_tool_calls is not False,
        answer_format=_answer_format(chat.response_format),
        thinking=_thinking(chat, adaptations),
    )
    choice = chat.tool_choice
    if isinstance(choice, dict) and choice.get("type") in ("auto", "any", "tool", "none"):
        refusal = body.unsupported_type(choice, "tool_choice")
        adaptations.instead_of(refusal, Adaptation.SHAPE_CONVERTED)
        body.validate(AnthropicToolChoice, choice, "tool_choice").apply(conversation)
    else:
        tool_use.apply_tool_choice(conversation, choice)
    tool_use.place_tools(conversation, can_load=False, adaptations=adaptations)
    return conversation


def _answer_format(format: ResponseFormat | None) -> AnswerFormat | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return AnswerFormat()
    if format.json_schema is None:
        raise invalid("response_format.json_schema", "Field required")
    return AnswerFormat(format.json_schema.definition, format.json_schema.strict)


def _thinking(chat: ChatRequest, adaptations: Adaptations) -> Thinking:
    own, switches = chat.thinking or ChatThinking(), chat.chat_template_kwargs or TemplateSwitches()
    for key in switches.model_extra or ():
        refusal = invalid(f"chat_template_kwargs.{key[:64]}", "Kimi's template has no such switch")
        adaptations.instead_of(refusal, Adaptation.FIELD_IGNORED)
    if own.type == "adaptive":
        refusal = invalid("thinking.type", "must be enabled or disabled")
        adaptations.instead_of(refusal, Adaptation.SHAPE_CONVERTED)
    if chat.reasoning_effort not in _OPENAI_EFFORTS:
        refusal = invalid("reasoning_effort", "is not a known effort")
        adaptations.instead_of(refusal, Adaptation.EFFORT_REPLACED)

    stated = {  # in order of precedence
        "thinking.type": {"enabled": True, "disabled": False}.get(own.type or ""),
        "thinking.effort": own.effort != "none" if own.effort else None,
        "chat_template_kwargs.thinking": switches.thinking,
        "chat_template_kwargs.enable_thinking": switches.enable_thinking,
        "reasoning_effort": chat.reasoning_effort != "none" if chat.reasoning_effort else None,
    }
    where, enabled = next(((k, v) for k, v in stated.items() if v is not None), ("thinking", None))
    keep = switches.preserve_thinking
    if own.keep is not None and enabled is not False:
        keep = keep or own.keep == "all"
    effort = own.effort or switches.thinking_effort or chat.reasoning_effort
    budget = own.budget_tokens if chat.thinking_token_budget is None else chat.thinking_token_budget
    return Thinking(
        enabled,
        keep=keep,
        effort=None if effort == "none" else effort,
        budget=None if budget == -1 else budget,
        where=where,
        on_kimi_scale=True,
    )
