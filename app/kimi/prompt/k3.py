"""K3's prompt: XTML, a markup whose brackets are control tokens, encoded segment by segment."""

import json
import re

from app.kimi.families import Family
from app.kimi.formats import CLOSE, OPEN, SEP, escape_attribute
from app.kimi.prompt.writer import PromptWriter, compact_json
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import (
    AnswerFormat,
    Conversation,
    Image,
    Json,
    Message,
    Part,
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
    _open_message(out, prefix)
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
    answered = position = 0
    while position < len(messages):
        message = messages[position]
        if message.role == "tool":
            end = position
            while end < len(messages) and messages[end].role == "tool":
                end += 1
            for name, result in _in_call_order(
                messages[position:end], calls, answered, adaptations
            ):
                answered += 1
                _open(out, "message", role="tool", tool=name, index=str(answered))
                _content(out, result.parts)
                _end_message(out)
            position = end
            continue
        if message.tools:
            _open(out, "message", role="system", type="tool-declare")
            out.declaration(message.tools, _new_tools_text)
        elif message.role == "assistant":
            calls, answered = message.calls, 0
            _open_message(out, message)
            _assistant_body(out, message, thinking)
        else:
            _open_message(out, message)
            _content(out, message.parts)
        _end_message(out)
        position += 1


def _in_call_order(
    run: list[Message], calls: list[ToolCall], answered: int, adaptations: Adaptations
) -> list[tuple[str, Message]]:
    """Results with their tools' names. The prompt has no ids, so position is the only link."""
    places = {f"{call.name}:{place}": place for place, call in enumerate(calls)}
    places |= {call.id: place for place, call in reversed(list(enumerate(calls)))}
    if all(result.call_id in places for result in run):
        ordered = sorted(run, key=lambda result: places[result.call_id])
        return [(calls[places[result.call_id]].name, result) for result in ordered]
    named = []
    for place, result in enumerate(run, answered):
        name = result.name or (calls[place].name if place < len(calls) else "")
        if not name:
            refusal = invalid("messages", "a tool result's tool_call_id matches no call before it")
            adaptations.instead_of(refusal, Adaptation.ORPHAN_TOOL_RESULT)
        elif result.call_id not in places:
            adaptations.record(Adaptation.ORPHAN_TOOL_RESULT)
        named.append((name or _UNKNOWN_TOOL, result))
    return named


def _assistant_body(out: PromptWriter, message: Message, thinking: bool) -> None:
    if thinking:
        _open(out, "think")
        out.text(message.reasoning)
        _close(out, "think")
    _open(out, "response")
    _content(out, message.parts)
    _close(out, "response")
    if message.calls:
        _open(out, "tools")
        for index, call in enumerate(message.calls, 1):
            out.phrase(write_call, call.name, index, call.arguments)
        _close(out, "tools")


def write_call(out: PromptWriter, name: str, index: int, arguments: str) -> None:
    _open(out, "call", tool=name, index=str(index))
    try:
        members = _members(arguments) if arguments else []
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


_DECODER = json.JSONDecoder(strict=False)
_PUNCTUATION = re.compile(r"[ \t\r\n]*(.?)[ \t\r\n]*", re.DOTALL)
_TYPES = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def _members(text: str) -> list[tuple[str, str, str]]:
    """An object's (key, type, value), one level deep. Only strings are decoded, so that the
    model sees its own bytes again."""

    def after(position: int, expected: str) -> tuple[str, int]:
        match = _PUNCTUATION.match(text, position)
        if not (match and match[1] and match[1] in expected):
            raise ValueError
        return match[1], match.end()

    mark, position = after(0, "{")
    members: list[tuple[str, str, str]] = []
    if text.startswith("}", position):
        return members
    while mark != "}":
        key, position = _DECODER.raw_decode(text, position)
        _, start = after(position, ":")
        value, position = _DECODER.raw_decode(text, start)
        if not isinstance(key, str):
            raise ValueError
        if isinstance(value, str):
            members.append((key, "string", value))
        else:
            members.append((key, _TYPES.get(text[start], "number"), text[start:position]))
        mark, position = after(position, ",}")
    return members


def _open(out: PromptWriter, tag: str, **attributes: str) -> None:
    out.phrase(_write_open_tag, tag, *attributes.items())


def _write_open_tag(out: PromptWriter, tag: str, *attributes: tuple[str, str]) -> None:
    out.control(OPEN)
    out.text(tag)
    for key, value in attributes:
        for segment in (f" {key}", '="', escape_attribute(value), '"'):
            out.text(segment)
    out.control(SEP)


def _close(out: PromptWriter, tag: str) -> None:
    out.control(CLOSE)
    out.text(tag)
    out.control(SEP)


def _open_message(out: PromptWriter, message: Message) -> None:
    _open(out, "message", role=message.role, **({"name": message.name} if message.name else {}))


def _end_message(out: PromptWriter) -> None:
    _close(out, "message")
    out.control("<|end_of_msg|>")


def _notice(out: PromptWriter, kind: str, text: str) -> None:
    _open(out, "message", role="system", type=kind)
    out.text(text)
    _end_message(out)


def _content(out: PromptWriter, parts: list[Part]) -> None:
    for part in parts:
        if isinstance(part, str):
            out.text(part)
        elif isinstance(part, Image):
            out.image(part, "image {width}x{height}")
