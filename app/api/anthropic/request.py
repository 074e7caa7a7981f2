"""Reads Anthropic's Messages API into a `Request`."""

from typing import Annotated, Literal

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from app.api import body, content, tool_use, tools
from app.api.body import BY_JSON_TYPE, WHOLE, Count, Natural, Objects, RequestModel, Text
from app.api.fields import CommonFields
from app.api.reading import Reading
from app.api.tool_use import AnthropicToolChoice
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
)
from app.protocol.errors import invalid

Blocks = Annotated[Text | Objects, BY_JSON_TYPE]


class AnthropicMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class AnthropicThinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Natural | None = None


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextManagement(RequestModel):
    edits: list[Json] | None = None


class MessagesRequest(CommonFields):
    messages: SkipValidation[list[AnthropicMessage]]
    system: Blocks | None = None
    tools: SkipValidation[list[Json] | None] = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: AnthropicThinking | None = None
    context_management: ContextManagement | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    top_k: Annotated[int, Field(ge=0, lt=2**31), WHOLE] | None = None


def read_request(document: Json, reading: Reading) -> Request:
    hosted: dict[str, tuple[object, ...]] = {"mcp_servers": ([],), "container": ()}
    reading.ignore_fields(document, hosted, Adaptation.HOSTED_TOOL_DROPPED)
    source = body.validate(MessagesRequest, document)
    sampling = Sampling(source.max_tokens, source.temperature, top_k=source.top_k)
    request = source.request(_conversation(source, reading), sampling, reading)
    request.stop = source.stop_sequences or []
    return request


def _conversation(source: MessagesRequest, reading: Reading) -> Conversation:
    adaptations = reading.adaptations
    messages = content.read_system_prompt(source.system or "", "system", adaptations)
    for entry in reading.history(source.messages, "messages", _read_message):
        if entry and messages and entry[0].role == messages[-1].role == "assistant":
            messages[-1] = content.join_turn(messages[-1], entry[0])
        else:
            messages += entry
    if not messages:
        raise invalid("messages", "holds nothing for the model to read")
    prefilled = messages[-1].role == "assistant" and not messages[-1].calls
    declared, can_load = reading.value(source.tools, "tools", _read_tools)
    answer = (source.output_config and source.output_config.format) or source.output_format
    conversation = Conversation(
        messages,
        prefix=messages.pop() if prefilled else None,
        tools=declared,
        thinking=_thinking(source, adaptations),
    )
    if answer:
        conversation.answer_format = AnswerFormat(answer.definition, where="output_config.format")
    if source.tool_choice:
        source.tool_choice.apply(conversation)
    tool_use.place_tools(conversation, can_load, adaptations)
    return conversation


def _read_message(value: object, where: str, adaptations: Adaptations) -> list[Message]:
    source = body.validate(AnthropicMessage, value, where)
    role, blocks, where = source["role"], source["content"], f"{where}.content"
    if role == "user":
        return content.read_user_content(blocks, where, adaptations)
    message = content.read_content(role, blocks, where, adaptations)
    return [message] if role == "assistant" or message.parts or message.loads else []


def _read_tools(value: object, where: str, adaptations: Adaptations) -> tuple[list[Tool], bool]:
    """The tools, and whether the model has a way to load the deferred ones."""
    declared = tools.read_tools(value, where, adaptations)
    types = (tool.get("type") or "" for tool in tools.list_of_tools(value, where))
    hosted_search = any(kind.startswith("tool_search") for kind in types)
    return declared, not hosted_search and any(not tool.deferred for tool in declared)


def _thinking(source: MessagesRequest, adaptations: Adaptations) -> Thinking:
    thinking = Thinking(effort=source.output_config.effort if source.output_config else None)
    if source.thinking:
        thinking.budget = source.thinking.budget_tokens
        thinking.enabled = {"enabled": True, "disabled": False}.get(source.thinking.type)
    for edit in (source.context_management and source.context_management.edits) or ():
        if not str(edit.get("type")).startswith("clear_thinking"):
            adaptations.record(Adaptation.FIELD_IGNORED)
        elif thinking.enabled is not False:
            thinking.keep = _keeps_earlier_turns(edit.get("keep"))
    return thinking


def _keeps_earlier_turns(keep: object) -> bool:
    """Kimi keeps the reasoning of the open turn or of all turns, so more than one means all."""
    if isinstance(keep, dict):
        return keep.get("type") == "all" or keep.get("value") not in (None, 0, 1)
    return keep == "all"
