"""OpenAI's Responses API, stateless, into a `Request`."""

import json
from typing import Annotated, Literal

from pydantic import Field, Tag

from app.api import body
from app.api.body import BY_JSON_TYPE, Count, Model, Replay
from app.config.limits import Limits
from app.protocol.conversation import (
    AnswerFormat,
    Conversation,
    Image,
    Json,
    Message,
    Request,
    Sampling,
    Thinking,
    Tool,
    ToolCall,
    function_tool,
    nearest_effort,
)
from app.protocol.errors import invalid

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_UNSUPPORTED = {"top_logprobs": (0,), "truncation": ("disabled",), "context_management": ([],)}
# Calls that a client ran by itself, and the field that holds their arguments or result.
_CALLS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "tool_search_call": "arguments",
    "local_shell_call": "action",
}
_RESULTS = {
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "tool_search_output": "tools",
    "local_shell_call_output": "output",
}


class _Tool(Model):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _NamedChoice(Model):
    type: Literal["function"]
    name: str


class _Reasoning(Model):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class _Format(Model):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class _Text(Model):
    format: _Format | None = None


class _Body(Model):
    input: Annotated[
        Annotated[str, Tag("<str>")] | Annotated[list[Json], Field(min_length=1), Tag("<list>")],
        BY_JSON_TYPE,
    ]
    model: str | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: (
        Annotated[
            Annotated[Literal["auto", "none", "required"], Tag("<str>")]
            | Annotated[_NamedChoice, Tag("<dict>")],
            BY_JSON_TYPE,
        ]
        | None
    ) = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    max_output_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    stream: bool | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    replay: Replay | None = None


def read_request(document: Json, limits: Limits) -> Request:
    for field in _STATEFUL:
        if document.get(field):
            raise invalid(field, "this server stores nothing; send the whole conversation as input")
    body.check_lengths(document, limits, "input")
    body.refuse_unsupported(document, _UNSUPPORTED)
    source = body.validate(_Body, document)
    messages = [Message("system", [source.instructions])] if source.instructions else []
    items = (
        [{"role": "user", "content": source.input}]
        if isinstance(source.input, str)
        else source.input
    )
    tools = [_tool(tool, f"tools[{place}]") for place, tool in enumerate(source.tools or ())]
    for place, item in enumerate(items):
        _add_item(messages, item, f"input[{place}]")

    choice = source.tool_choice or "auto"
    effort = source.reasoning.effort if source.reasoning else None
    conversation = Conversation(
        messages,
        tools=tools,
        tool_choice=choice if isinstance(choice, str) else "required",
        named_tool=None if isinstance(choice, str) else choice.name,
        parallel_calls=source.parallel_tool_calls is not False,
        answer_format=_answer_format(source.text.format if source.text else None),
        thinking=Thinking(
            None if effort is None else effort != "none",
            effort=nearest_effort(effort),
            where="reasoning.effort",
        ),
    )
    echoed = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p")
    return Request(
        conversation,
        Sampling(source.max_output_tokens, source.temperature, source.top_p),
        model=source.model,
        stream=bool(source.stream),
        cache_key=source.prompt_cache_key,
        replay=source.replay.token_ids if source.replay else None,
        options={field: document.get(field) for field in echoed}
        | {
            "tools": source.tools or [],
            "tool_choice": document.get("tool_choice") or "auto",
            "parallel_tool_calls": conversation.parallel_calls,
            "text": document.get("text") or {"format": {"type": "text"}},
        },
    )


def _tool(declaration: Json, where: str) -> Tool:
    if declaration.get("type") != "function":
        kind = str(declaration.get("type"))[:64]
        raise invalid(where, f"{kind!r} is a hosted or custom tool; only function tools work here")
    tool = body.validate(_Tool, declaration, where)
    return function_tool(where, tool.name, tool.description, tool.parameters, tool.strict)


def _answer_format(format: _Format | None) -> AnswerFormat | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return AnswerFormat(where="text.format")
    if format.definition is None:
        raise invalid("text.format.schema", "Field required")
    return AnswerFormat(format.definition, format.strict, "text.format")


def _add_item(messages: list[Message], item: Json, where: str) -> None:
    kind, role = str(item.get("type") or "message"), item.get("role")
    if kind == "message" and role in ("user", "system", "developer"):
        parts = _parts(item.get("content"), f"{where}.content")
        messages.append(Message("user" if role == "user" else "system", parts))
    elif kind == "message" and role == "assistant":
        _turn(messages).parts += _parts(item.get("content"), f"{where}.content")
    elif kind == "message":
        raise invalid(f"{where}.role", "must be user, assistant, system or developer")
    elif kind == "reasoning":
        if _turn(messages).parts and not messages[-1].calls:  # reasoning opens a new turn
            messages.append(Message("assistant"))
        field = "content" if item.get("content") else "summary"
        texts = _parts(item.get(field) or "", f"{where}.{field}")
        _turn(messages).reasoning += "".join(text for text in texts if isinstance(text, str))
    elif kind in _CALLS:
        name = (
            body.text_of(item, "name", where) if "name" in item or kind == "function_call" else ""
        )
        call = ToolCall(
            _call_id(item), name or kind.removesuffix("_call"), _text(item.get(_CALLS[kind]))
        )
        _turn(messages).calls.append(call)
    elif kind in _RESULTS:
        output = item.get(_RESULTS[kind])
        parts = (
            [_text(output)] if kind == "tool_search_output" else _parts(output, f"{where}.output")
        )
        messages.append(Message("tool", parts, call_id=_call_id(item)))
    else:
        raise body.unsupported_type(item, where)


def _turn(messages: list[Message]) -> Message:
    """The assistant's consecutive items are one message."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value or {}, ensure_ascii=False)


def _parts(content: object, where: str) -> list[str | Image]:
    if isinstance(content, str):
        return [content] if content else []
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise invalid(where, "must be a string or a list of parts")
    parts: list[str | Image] = []
    for place, part in enumerate(content):
        here, kind = f"{where}[{place}]", part.get("type")
        if kind in ("input_text", "output_text", "text", "reasoning_text", "summary_text"):
            parts.append(body.text_of(part, "text", here))
        elif kind == "refusal":
            parts.append(body.text_of(part, "refusal", here))
        elif kind == "input_image":
            parts.append(Image(body.text_of(part, "image_url", here), here))
        else:
            raise body.unsupported_type(part, here)
    return [part for part in parts if part]
