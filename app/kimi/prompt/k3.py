"""K3's prompt: XTML, a markup whose brackets are control tokens, encoded segment by segment."""

from collections.abc import Sequence
from itertools import groupby

from app.kimi.family import Family
from app.kimi.formats import CLOSE, OPEN, SEP, escape_attribute
from app.kimi.prompt.arguments import typed_members
from app.kimi.prompt.writer import PromptWriter, compact_json
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import (
    AnswerFormat,
    Conversation,
    Json,
    Message,
    Part,
    Picture,
    ToolCall,
)
from app.protocol.errors import invalid

# These texts are part of the format: the model was trained on them, byte for byte.
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE = {
    "required": "The system is invoked with `tool_choice=required`.\n"
    "You MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\n"
    "You MUST NOT call any tools in the next message.",
}
_JSON_ANSWER = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data "
    "without markdown code blocks (```json) or any additional formatting."
)
_UNKNOWN_TOOL = "unknown"  # for a result whose call is no longer in the history


def _tools_text(tools: list[Json]) -> str:
    return (
        "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
        f"```json\n{compact_json(tools)}\n```"
    )


def _new_tools_text(tools: list[Json]) -> str:
    return (
        "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
        "You have access to all existing and extended tools.\n"
        f"Here are the specs for the extended tools.\n\n```json\n{compact_json(tools)}\n```"
    )


def _answer_text(answer: AnswerFormat) -> str:
    if answer.schema is None:
        return _JSON_ANSWER.format("json_object")
    return (
        _JSON_ANSWER.format("json_schema") + "\nThe JSON data must match the following schema:\n"
        f"```json\n{compact_json(answer.schema)}\n```"
    )


def write_prompt(
    out: PromptWriter, conversation: Conversation, family: Family, adaptations: Adaptations
) -> None:
    thinking = family.is_thinking(conversation.thinking)
    if conversation.tools:
        _open(out, "message", role="system", type="tool-declare")
        out.declaration(conversation.tools, _tools_text)
        _end_message(out)
    if thinking:
        _notice(out, "thinking-effort", _EFFORT.format(conversation.thinking.effort or "max"))
    _write_messages(out, conversation.messages, thinking, adaptations)
    if conversation.tool_choice in _TOOL_CHOICE and not conversation.named_tool:
        _notice(out, "tool-choice", _TOOL_CHOICE[conversation.tool_choice])
    if conversation.answer_format:
        _notice(out, "response-format", _answer_text(conversation.answer_format))
    _open_reply(out, conversation.prefix or Message("assistant"), thinking)


def _open_reply(out: PromptWriter, prefix: Message, thinking: bool) -> None:
    _open_message(out, "assistant", prefix.name)
    if thinking and (prefix.reasoning or not prefix.parts):
        _open(out, "think")
        out.text(prefix.reasoning)
        if not prefix.parts:
            return
        _close(out, "think")
    _open(out, "response")
    _content(out, prefix.parts)


def _write_messages(
    out: PromptWriter, messages: list[Message], thinking: bool, adaptations: Adaptations
) -> None:
    calls: list[ToolCall] = []
    answered = 0
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            for name, result in _in_call_order(list(run), calls, answered, adaptations):
                answered += 1
                out.message(_result, name, answered, tuple(result.parts))
            continue
        for message in run:
            parts = tuple(message.parts)
            if message.tools:
                _open(out, "message", role="system", type="tool-declare")
                out.declaration(message.tools, _new_tools_text)
                _end_message(out)
            elif message.role == "assistant":
                calls, answered = message.calls, 0
                written = tuple([(call.name, call.arguments) for call in calls])
                reasoning = message.reasoning if thinking else ""
                out.message(_assistant, message.name, thinking, reasoning, parts, written)
            else:
                out.message(_plain, message.role, message.name, parts)


def _in_call_order(
    run: list[Message], calls: list[ToolCall], answered: int, adaptations: Adaptations
) -> list[tuple[str, Message]]:
    """Results with their tools' names. The prompt has no ids, so position is the only link."""
    if len(run) == len(calls) == 1 and run[0].call_id == calls[0].id:  # most turns
        return [(calls[0].name, run[0])]
    positions = {f"{call.name}:{position}": position for position, call in enumerate(calls)}
    positions |= {call.id: position for position, call in reversed(list(enumerate(calls)))}
    if all(result.call_id in positions for result in run):
        ordered = sorted(run, key=lambda result: positions[result.call_id])
        return [(calls[positions[result.call_id]].name, result) for result in ordered]
    named = []
    for position, result in enumerate(run, answered):
        name = result.name or (calls[position].name if position < len(calls) else "")
        if not name:
            refusal = invalid("messages", "a tool result's tool_call_id matches no call before it")
            adaptations.instead_of(refusal, Adaptation.ORPHAN_TOOL_RESULT)
        elif result.call_id not in positions:
            adaptations.record(Adaptation.ORPHAN_TOOL_RESULT)
        named.append((name or _UNKNOWN_TOOL, result))
    return named


def _plain(out: PromptWriter, role: str, name: str, parts: Sequence[Part]) -> None:
    _open_message(out, role, name)
    _content(out, parts)
    _end_message(out)


def _result(out: PromptWriter, tool: str, index: int, parts: Sequence[Part]) -> None:
    _open(out, "message", role="tool", tool=tool, index=str(index))
    _content(out, parts)
    _end_message(out)


def _assistant(
    out: PromptWriter,
    name: str,
    thinking: bool,
    reasoning: str,
    parts: Sequence[Part],
    calls: Sequence[tuple[str, str]],
) -> None:
    _open_message(out, "assistant", name)
    if thinking:
        _open(out, "think")
        out.text(reasoning)
        _close(out, "think")
    _open(out, "response")
    _content(out, parts)
    _close(out, "response")
    if calls:
        _open(out, "tools")
        for index, (tool, arguments) in enumerate(calls, 1):
            write_call(out, tool, index, arguments)
        _close(out, "tools")
    _end_message(out)


def write_call(out: PromptWriter, name: str, index: int, arguments: str) -> None:
    _open(out, "call", tool=name, index=str(index))
    try:
        members = typed_members(arguments) if arguments else []
    except (ValueError, RecursionError):
        _open(out, "json", type="object")
        out.text(arguments)
        _close(out, "json")
    else:
        for key, kind, value in members:
            _open(out, "argument", key=key, type=kind)
            out.text(value)
            _close(out, "argument")
    _close(out, "call")


def _open(out: PromptWriter, tag: str, **attributes: str) -> None:
    out.control(OPEN)
    out.text(tag)
    for key, value in attributes.items():
        for segment in (f" {key}", '="', escape_attribute(value), '"'):
            out.text(segment)
    out.control(SEP)


def _close(out: PromptWriter, tag: str) -> None:
    out.control(CLOSE)
    out.text(tag)
    out.control(SEP)


def _open_message(out: PromptWriter, role: str, name: str) -> None:
    _open(out, "message", role=role, **({"name": name} if name else {}))


def _end_message(out: PromptWriter) -> None:
    _close(out, "message")
    out.control("<|end_of_msg|>")


def _notice(out: PromptWriter, kind: str, text: str) -> None:
    _open(out, "message", role="system", type=kind)
    out.text(text)
    _end_message(out)


def _content(out: PromptWriter, parts: Sequence[Part]) -> None:
    for part in parts:
        if isinstance(part, str):
            out.text(part)
        elif isinstance(part, Picture):
            out.picture(part, f"image {part.width}x{part.height}")
