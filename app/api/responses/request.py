"""Reads OpenAI's Responses API into a `Request`. Nothing is stored between requests."""

from typing import Literal

from msgspec import Raw
from msgspec.json import encode
from pydantic import Field, SkipValidation

from app.api import body, content, tool_use, tools
from app.api.body import Count, RequestModel
from app.api.fields import CommonFields
from app.api.reading import Reading
from app.api.responses.items import add_message, read_item
from app.api.tool_use import OpenAiToolChoice
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import (
    AnswerFormat,
    Conversation,
    Json,
    Message,
    Request,
    Sampling,
    Thinking,
    Tool,
    ToolKind,
)
from app.protocol.errors import invalid

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_ECHOED = ("instructions", "metadata", "reasoning", "temperature", "top_p")


class Reasoning(RequestModel):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class TextFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(RequestModel):
    format: TextFormat | None = None


class ResponsesRequest(CommonFields):
    input: SkipValidation[str | list[Json]]
    instructions: str | None = None
    tools: SkipValidation[list[Json] | None] = None
    tool_choice: OpenAiToolChoice = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    store: bool | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None


def read_request(document: Json, reading: Reading) -> Request:
    for field in _STATEFUL:
        if document.get(field):
            raise invalid(field, "this server stores nothing; send the whole conversation as input")
    reading.refuse_fields(document, {"top_logprobs": (0,)})
    reading.ignore_fields(document, {"context_management": ([],)}, Adaptation.FIELD_IGNORED)
    source = body.validate(ResponsesRequest, document)
    declared, tools_json = reading.value(source.tools, "tools", _read_tools)
    conversation = _conversation(source, declared, reading)
    sampling = Sampling(source.max_output_tokens, source.temperature)
    request = source.request(conversation, sampling, reading)
    request.cache_key = source.prompt_cache_key
    request.truncate = source.truncation == "auto"
    echoed = {field: document.get(field) for field in _ECHOED} | {
        "max_output_tokens": source.max_output_tokens,
        "tools": Raw(tools_json),
        "tool_choice": source.tool_choice or "auto",
        "parallel_tool_calls": conversation.parallel_calls,
        "text": document.get("text") or {"format": {"type": "text"}},
        "truncation": source.truncation or "disabled",
    }
    options, reasoning = request.options, source.reasoning or Reasoning()
    options.repeated_fields = encode(echoed)
    options.reasoning_summary = (
        reasoning.summary or reasoning.generate_summary or "none"
    ) != "none"
    options.encrypted_reasoning = source.store is False or "reasoning.encrypted_content" in (
        source.include or ()
    )
    return request


def _conversation(source: ResponsesRequest, declared: list[Tool], reading: Reading) -> Conversation:
    adaptations = reading.adaptations
    messages = content.read_system_prompt(source.instructions or "", "instructions", adaptations)
    if isinstance(source.input, str):
        messages.append(Message("user", [source.input] if source.input else []))
    else:
        for entry in reading.history(source.input, "input", read_item):
            for message in entry:
                add_message(messages, message)
    reasoning = source.reasoning or Reasoning()
    conversation = Conversation(
        messages,
        tools=declared + _take_opening_tools(messages, declared),
        parallel_calls=source.parallel_tool_calls is not False,
        answer_format=_answer_format(source.text.format if source.text else None),
        thinking=Thinking(
            enabled=reasoning.effort != "none" if reasoning.effort else None,
            keep={"all_turns": True, "current_turn": False}.get(reasoning.context or ""),
            effort=None if reasoning.effort == "none" else reasoning.effort,
            where="reasoning.effort",
        ),
    )
    tool_use.separate_namespaces(conversation)
    tool_use.apply_tool_choice(conversation, source.tool_choice)
    can_load = any(tool.kind is ToolKind.TOOL_SEARCH for tool in conversation.tools)
    tool_use.place_tools(conversation, can_load, adaptations)
    return conversation


def _take_opening_tools(messages: list[Message], declared: list[Tool]) -> list[Tool]:
    """Removes the `additional_tools` that precede the first user message, and returns their tools.

    Codex can send all its tools so. They belong at the top, where the model was trained to look.
    """
    end = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    opening = messages[:end]
    messages[:end] = [message for message in opening if message.parts]
    added = {t.name: t for message in opening for t in message.loads if isinstance(t, Tool)}
    taken = {(tool.namespace, tool.name) for tool in declared} if added else set()
    return [tool for tool in added.values() if (tool.namespace, tool.name) not in taken]


def _read_tools(value: object, where: str, adaptations: Adaptations) -> tuple[list[Tool], bytes]:
    """The tools, and their JSON for the reply to repeat."""
    return tools.read_tools(value, where, adaptations), encode(value or [])


def _answer_format(format: TextFormat | None) -> AnswerFormat | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return AnswerFormat(where="text.format")
    if format.definition is None:
        raise invalid("text.format.schema", "Field required")
    return AnswerFormat(format.definition, format.strict, "text.format")
