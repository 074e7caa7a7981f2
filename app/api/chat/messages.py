"""The messages and tools of a chat request."""

from typing import Annotated, Literal, NotRequired

from msgspec import Struct
from msgspec.structs import replace
from typing_extensions import TypedDict

from app.api import body, content, tools
from app.api.body import BY_JSON_TYPE, Null, Object, Objects, RequestModel, Text
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Image, Json, Message, Tool, ToolCall
from app.protocol.errors import invalid

_NATIVE_PARTS = ("text", "refusal", "image_url", "video_url")
# Anthropic's blocks, which Cursor sends here, and the thinking parts of other vendors' chat APIs.
_CONVERTED_PARTS = ("thinking", "think", "reasoning", "tool_use", "tool_result", "image")


# Typed dictionaries validate several times faster than models, and a history has hundreds.
class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[Annotated[Text | Object | Null, BY_JSON_TYPE]]


class CalledCustomTool(TypedDict):
    name: str
    input: str


class ChatToolCall(TypedDict):
    id: NotRequired[str | None]
    function: NotRequired[CalledFunction | None]
    custom: NotRequired[CalledCustomTool | None]


class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[Annotated[Text | Objects | Null, BY_JSON_TYPE]]
    name: NotRequired[str | None]
    tool: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    tool_calls: NotRequired[list[ChatToolCall] | None]
    tool_call_id: NotRequired[str | None]
    tools: NotRequired[list[Json] | None]
    partial: NotRequired[bool | None]
    function_call: NotRequired[None]


class ChatTool(RequestModel):
    type: Literal["function"]
    function: tools.Function


class Entry(Struct, frozen=True):
    """What one element of `messages` gives."""

    messages: list[Message]
    partial: bool = False


def read_message(value: object, where: str, adaptations: Adaptations) -> Entry:
    source = body.validate(ChatMessage, value, where)
    role, given = source["role"], source.get("content") or ""
    if role != "assistant" and (source.get("partial") or source.get("tool_calls")):
        raise invalid(where, "only an assistant message is partial or has tool_calls")
    if isinstance(given, list):
        _note_foreign_parts(given, f"{where}.content", adaptations)
    results: list[Message] = []
    if role == "user":
        *results, message = content.read_user_content(given, f"{where}.content", adaptations)
    else:
        role = "system" if role == "developer" else role
        message = content.read_content(role, given, f"{where}.content", adaptations)
    if source.get("tools"):
        if role != "system" or given:
            raise invalid(
                f"{where}.tools", "only a system message without content may declare tools"
            )
        declared = read_tools(source["tools"], f"{where}.tools", adaptations)
        return Entry([Message("system", tools=declared)] if declared else [])
    if role == "system" and not message.parts and content.BILLING_HEADER in str(given):
        return Entry([])
    message = _with_own_fields(message, source, where, adaptations)
    return Entry([*results, message], partial=bool(source.get("partial")))


def read_if_chat_only(value: object, where: str, adaptations: Adaptations) -> list[Message] | None:
    """For the other APIs: a message that only chat has, whose calls or result would be lost."""
    if not isinstance(value, dict):
        return None
    if not (
        value.get("tool_calls") or value.get("reasoning_content") or value.get("role") == "tool"
    ):
        return None
    refusal = invalid(where, "this message has the shape of /v1/chat/completions")
    adaptations.instead_of(refusal, Adaptation.SHAPE_CONVERTED)
    return read_message(value, where, adaptations).messages


def _with_own_fields(
    message: Message, source: ChatMessage, where: str, adaptations: Adaptations
) -> Message:
    name = source.get("name") or ""
    if source["role"] == "tool":
        if (call_id := source.get("tool_call_id")) is None:
            raise invalid(f"{where}.tool_call_id", "a tool message needs one")
        return replace(message, call_id=call_id, name=source.get("tool") or name)
    if source["role"] == "user":
        return replace(message, name=name) if name and message.role == "user" else message
    for part in message.parts:
        if adaptations.strict and isinstance(part, Image):
            raise invalid(part.where, "only user messages and tool results hold images")
    message = replace(message, name=name)
    if message.role != "assistant":
        return message
    calls = [
        _call(call, f"{where}.tool_calls[{index}]")
        for index, call in enumerate(source.get("tool_calls") or ())
    ]
    # Gateways send the same reasoning and calls both as fields and as parts.
    reasoning = source.get("reasoning_content") or source.get("reasoning") or message.reasoning
    message = replace(message, reasoning=reasoning, calls=calls or message.calls)
    return content.with_tagged_reasoning(message, adaptations)


def _note_foreign_parts(parts: list[Json], where: str, adaptations: Adaptations) -> None:
    for index, part in enumerate(parts):
        kind = part.get("type")
        if kind in _CONVERTED_PARTS or (adaptations.strict and kind not in _NATIVE_PARTS):
            refusal = body.unsupported_type(part, f"{where}[{index}]")
            adaptations.instead_of(refusal, Adaptation.SHAPE_CONVERTED)


def _call(call: ChatToolCall, where: str) -> ToolCall:
    call_id = call.get("id") or ""
    if function := call.get("function"):
        arguments = function.get("arguments")
        text = "" if arguments is None else content.arguments_text(arguments)
        return ToolCall(call_id, function["name"], text)
    if custom := call.get("custom"):
        return ToolCall(call_id, custom["name"], tools.free_text_arguments(custom["input"]))
    raise invalid(f"{where}.function", "Field required")


def read_tools(declarations: object, where: str, adaptations: Adaptations) -> list[Tool]:
    found = []
    for index, declaration in enumerate(tools.list_of_tools(declarations, where)):
        found += _tool(declaration, f"{where}[{index}]", adaptations)
    return found


def _tool(declaration: Json, where: str, adaptations: Adaptations) -> list[Tool]:
    kind = declaration.get("type")
    if not adaptations.strict:
        if kind == "builtin_function":  # these run on Moonshot's side
            function = declaration.get("function")
            name = function.get("name") if isinstance(function, dict) else None
            adaptations.drop_tool(where, str(name or kind))
            return []
        if kind == "custom" and "custom" in declaration:
            return [tools.custom_tool(declaration["custom"], f"{where}.custom", adaptations)]
        if "function" not in declaration and (
            "name" in declaration or kind not in (None, "function")
        ):
            if converted := tools.read_tool(declaration, where, adaptations):
                adaptations.record(Adaptation.SHAPE_CONVERTED)
            return converted
    body.validate(ChatTool, declaration, where)
    return [tools.with_standard_schema(Tool(declaration, where), adaptations)]
