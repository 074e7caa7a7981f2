"""Reads Anthropic's Messages API into a `Request`."""

from typing import Literal

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from app.api import body, content, tool_use, tools
from app.api.body import Blocks, Count, RequestModel
from app.api.chat.messages import read_if_chat_only
from app.api.fields import UNSUPPORTED_FIELDS, ConversationFields
from app.api.reading import Reading
from app.api.tool_use import AnthropicToolChoice
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import (
    Conversation,
    Json,
    Message,
    Request,
    Thinking,
    Tool,
)
from app.protocol.errors import invalid


class AnthropicMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ContextManagement(RequestModel):
    edits: list[Json] | None = None


class MessagesRequest(ConversationFields):
    messages: SkipValidation[list[AnthropicMessage]]
    system: Blocks | None = None
    tools: SkipValidation[list[Json] | None] = None
    tool_choice: AnthropicToolChoice | None = None
    context_management: ContextManagement | None = None
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = Field(None, ge=0, le=1)


def read_request(document: Json, reading: Reading) -> Request:
    reading.refuse_fields(document, UNSUPPORTED_FIELDS)
    reading.ignore_fields(document, {"container": ()})
    reading.drop_hosted_tools(document, {"mcp_servers": ([],), "web_search_options": ()})
    source = reading.fields(MessagesRequest, document)
    request = source.request(_conversation(source, reading), source.max_tokens, reading)
    request.stop = source.stop_sequences or request.stop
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
    conversation = Conversation(
        messages,
        prefix=messages.pop() if prefilled else None,
        tools=declared,
        thinking=_thinking(source, adaptations),
    )
    if source.tool_choice:
        source.tool_choice.apply(conversation)
    tool_use.place_tools(conversation, can_load, adaptations)
    return conversation


def _read_message(value: object, where: str, adaptations: Adaptations) -> list[Message]:
    if (converted := read_if_chat_only(value, where, adaptations)) is not None:
        return converted
    source = body.validate(AnthropicMessage, value, where)
    role, blocks, where = source["role"], source["content"], f"{where}.content"
    if role == "user":
        messages = content.read_user_content(blocks, where, adaptations)
        return list(map(content.with_blocks_apart, messages))
    message = content.read_content(role, blocks, where, adaptations)
    if role == "assistant":
        return [content.with_tagged_reasoning(message, adaptations)]
    return [content.with_blocks_apart(message)] if message.parts or message.loads else []


def _read_tools(value: object, where: str, adaptations: Adaptations) -> tuple[list[Tool], bool]:
    """The tools, and whether the model has a way to load the deferred ones."""
    declared = tools.read_tools(value, where, adaptations)
    types = (tool.get("type") or "" for tool in tools.list_of_tools(value, where))
    hosted_search = any(kind.startswith("tool_search") for kind in types)
    return declared, not hosted_search and any(not tool.deferred for tool in declared)


def _thinking(source: MessagesRequest, adaptations: Adaptations) -> Thinking:
    thinking = source.asked_thinking(adaptations)
    thinking.effort = (source.output_config and source.output_config.effort) or thinking.effort
    for edit in (source.context_management and source.context_management.edits) or ():
        if not str(edit.get("type")).startswith("clear_thinking"):
            adaptations.record(Adaptation.FIELD_IGNORED)
        elif thinking.enabled is not False:
            thinking.keep = _keeps_earlier_turns(edit.get("keep"))
    is_asked = source.thinking or thinking != Thinking()
    return thinking if is_asked else Thinking(enabled=False, where="")  # this API's default


def _keeps_earlier_turns(keep: object) -> bool:
    """Kimi keeps the reasoning of the open turn or of all turns, so more than one means all."""
    if isinstance(keep, dict):
        return keep.get("type") == "all" or keep.get("value") not in (None, 0, 1)
    return keep == "all"
