"""Reads OpenAI's Responses API into a `Request`. The Ingress has put stored items inline."""

from typing import Literal

from msgspec import Raw
from msgspec.json import encode
from pydantic import SkipValidation

from app.api import body, content, tool_use, tools
from app.api.body import Count, Natural
from app.api.fields import UNSUPPORTED_FIELDS, ConversationFields
from app.api.reading import Reading
from app.api.responses.items import COMPACTION_TRIGGER, add_message, read_item
from app.api.tool_use import OpenAiToolChoice
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import (
    Conversation,
    Json,
    Message,
    Request,
    Tool,
    ToolKind,
)
from app.protocol.errors import invalid

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_REPEATED = ("instructions", "max_tool_calls", "metadata", "prompt_cache_key", "safety_identifier")
_FUNCTION_FIELDS = dict.fromkeys(["description", "parameters", "strict"])  # a reply has them all


class ResponsesRequest(ConversationFields):
    input: SkipValidation[str | list[Json]]
    instructions: str | None = None
    tools: SkipValidation[list[Json] | None] = None
    tool_choice: OpenAiToolChoice = None
    parallel_tool_calls: bool | None = None
    include: list[str] | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Count | None = None
    metadata: dict[str, str] | None = None
    max_tool_calls: Natural | None = None  # of hosted tools, of which none runs here
    safety_identifier: str | None = None


def read_request(document: Json, reading: Reading) -> Request:
    for field in _STATEFUL:
        if document.get(field):
            raise invalid(field, "not available here; send the whole conversation as input")
    reading.refuse_fields(document, {**UNSUPPORTED_FIELDS, "top_logprobs": (0,)})
    reading.ignore_fields(document, {"context_management": ([],)})
    reading.drop_hosted_tools(document, {"mcp_servers": ([],), "web_search_options": ()})
    source = reading.fields(ResponsesRequest, document)
    if "message.output_text.logprobs" in (included := source.include or ()):
        reading.adaptations.instead_of(body.unsupported("include"), Adaptation.FIELD_IGNORED)
    declared, tools_json = reading.value(source.tools, "tools", _read_tools)
    conversation = _conversation(source, declared, reading)
    request = source.request(conversation, source.max_output_tokens, reading)
    request.truncate = source.truncation == "auto"
    options, reasoning = request.options, source.reasoning
    summary = reasoning and (reasoning.summary or reasoning.generate_summary)
    options.reasoning_summary = summary not in (None, "", "none")
    options.encrypted_reasoning = source.store is False or "reasoning.encrypted_content" in included
    if conversation.messages and conversation.messages[-1] is COMPACTION_TRIGGER:
        options.compaction = options.hide_reasoning = True
        conversation.tool_choice, conversation.named_tool = "none", None
        conversation.answer_format = None
    options.repeated_fields = encode(
        {field: getattr(source, field) for field in _REPEATED}
        | {
            "max_output_tokens": source.max_output_tokens,
            "reasoning": reasoning and {"effort": reasoning.effort, "summary": reasoning.summary},
            "tools": Raw(tools_json),
            "tool_choice": source.tool_choice or "auto",
            "parallel_tool_calls": conversation.parallel_calls,
            "text": {"format": {"type": "text"}} | (document.get("text") or {}),
            "truncation": source.truncation or "disabled",
        }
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
    conversation = Conversation(
        messages,
        tools=declared + _take_opening_tools(messages, declared),
        parallel_calls=source.parallel_tool_calls is not False,
        thinking=source.asked_thinking(adaptations),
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
    repeated = [
        _FUNCTION_FIELDS | tool if tool.get("type") == "function" else tool
        for tool in tools.list_of_tools(value, where)
    ]
    return tools.read_tools(value, where, adaptations), encode(repeated)
