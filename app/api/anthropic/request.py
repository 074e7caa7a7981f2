"""Anthropic's Messages API into a `Request`."""

import json
from typing import Annotated, Literal

from pydantic import Field, Tag
from typing_extensions import TypedDict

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

Blocks = Annotated[
    Annotated[str, Tag("<str>")] | Annotated[list[Json], Tag("<list>")], BY_JSON_TYPE
]


class _Message(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class _Tool(Model):
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ToolChoice(Model):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Model):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class _OutputFormat(Model):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Model):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None


class _Body(Model):
    messages: list[_Message] = Field(min_length=1)
    model: str | None = None
    system: Blocks | None = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    replay: Replay | None = None


def read_request(document: Json, limits: Limits) -> Request:
    body.check_lengths(document, limits, "messages")
    body.refuse_unsupported(document, {"mcp_servers": ([],), "container": ()})
    source = body.validate(_Body, document)
    messages = [Message("system", _parts(source.system, "system"))] if source.system else []
    for place, message in enumerate(source.messages):
        where, content = f"messages[{place}].content", message["content"]
        blocks: list[Json] = (
            [{"type": "text", "text": content}] if isinstance(content, str) else content
        )
        if message["role"] == "assistant":
            _add_assistant(messages, blocks, where)
        elif message["role"] == "user":
            messages += _from_user(blocks, where)
        else:
            messages.append(Message("system", _parts(blocks, where)))
    prefilled = messages[-1].role == "assistant" and not messages[-1].calls

    choice = source.tool_choice or _ToolChoice(type="auto")
    if choice.type == "tool" and not choice.name:
        raise invalid("tool_choice.name", "Field required")
    output = source.output_config or _OutputConfig()
    answer = output.format or source.output_format
    thinking = Thinking(effort=nearest_effort(output.effort))
    if source.thinking:
        thinking.budget = source.thinking.budget_tokens
        thinking.enabled = {"enabled": True, "disabled": False}.get(source.thinking.type)
    conversation = Conversation(
        messages,
        prefix=messages.pop() if prefilled else None,
        tools=[_tool(tool, f"tools[{place}]") for place, tool in enumerate(source.tools or ())],
        tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        named_tool=choice.name if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        answer_format=AnswerFormat(answer.definition, where="output_config.format")
        if answer
        else None,
        thinking=thinking,
    )
    return Request(
        conversation,
        Sampling(source.max_tokens, source.temperature, source.top_p, source.top_k),
        model=source.model,
        stream=bool(source.stream),
        stop=source.stop_sequences or [],
        replay=source.replay.token_ids if source.replay else None,
    )


def _tool(declaration: Json, where: str) -> Tool:
    if declaration.get("type") not in (None, "custom"):
        raise invalid(where, f"{str(declaration['type'])[:64]!r} is a hosted tool; none runs here")
    tool = body.validate(_Tool, declaration, where)
    return function_tool(where, tool.name, tool.description, tool.input_schema, tool.strict)


def _add_assistant(messages: list[Message], blocks: list[Json], where: str) -> None:
    """Consecutive assistant messages are one turn."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    message = messages[-1]
    for place, block in enumerate(blocks):
        here, kind = f"{where}[{place}]", block.get("type")
        if kind == "thinking":
            message.reasoning += body.text_of(block, "thinking", here)
        elif kind == "tool_use":
            call_id, name = body.text_of(block, "id", here), body.text_of(block, "name", here)
            arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
            message.calls.append(ToolCall(call_id, name, arguments))
        elif kind != "redacted_thinking":  # only its issuer can read that
            message.parts += _part(block, here)


def _from_user(blocks: list[Json], where: str) -> list[Message]:
    results, parts = [], []
    for place, block in enumerate(blocks):
        here = f"{where}[{place}]"
        if block.get("type") != "tool_result":
            parts += _part(block, here)
            continue
        content = _parts(block.get("content") or "", f"{here}.content")
        if block.get("is_error"):  # Kimi's format has no flag for it
            first = content.pop(0) if content and isinstance(content[0], str) else ""
            content.insert(0, f"Error: {first}")
        results.append(Message("tool", content, call_id=body.text_of(block, "tool_use_id", here)))
    return [*results, Message("user", parts)] if parts or not results else results


def _parts(content: object, where: str) -> list[str | Image]:
    if isinstance(content, str):
        return [content] if content else []
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        raise invalid(where, "must be a string or a list of blocks")
    return [part for i, block in enumerate(content) for part in _part(block, f"{where}[{i}]")]


def _part(block: Json, where: str) -> list[str | Image]:
    kind, source = block.get("type"), block.get("source")
    if kind == "text":
        return _parts(body.text_of(block, "text", where), where)
    if kind == "tool_reference":  # the tool itself is declared in `tools`
        return [f"The tool {body.text_of(block, 'tool_name', where)} is available.\n"]
    if kind == "image":
        if not isinstance(source, dict) or source.get("type") != "base64":
            raise invalid(where, "only base64 images are read; the server fetches nothing")
        return [Image("data:image;base64," + body.text_of(source, "data", where), where)]
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        return [body.text_of(source, "data", where)]
    raise body.unsupported_type(block, where)
