"""The rules that a request must meet, whichever API it came through."""

import re

from msgspec.json import encode

from app.config.limits import Limits
from app.protocol.conversation import Conversation, Request
from app.protocol.errors import invalid, over_limit

_MOONSHOT_TOOL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,127}")


def check_request(request: Request, limits: Limits) -> None:
    conversation = request.conversation
    if request.n > limits.n:
        raise over_limit("n", "n", limits.n)
    if len(request.stop) > limits.stop_strings:
        raise over_limit("stop", "stop_strings", limits.stop_strings)
    if any(len(string) > limits.stop_length for string in request.stop):
        raise over_limit("stop", "stop_length", limits.stop_length)
    if "" in request.stop:
        raise invalid("stop", "a stop string cannot be empty")
    images = conversation.images()
    if len(images) > limits.images:
        raise over_limit(images[limits.images].where, "images", limits.images)
    answer, prefix = conversation.answer_format, conversation.prefix
    if answer and len(encode(answer.schema)) > limits.schema_bytes:
        raise over_limit(answer.where, "schema_bytes", limits.schema_bytes)
    if prefix and (prefix.calls or prefix.images):
        raise invalid("messages", "a partial message holds only text and reasoning")
    if prefix and prefix.parts and answer:
        raise invalid(answer.where, "cannot be combined with a partial message's content")
    _check_tools(conversation, limits)


def _check_tools(conversation: Conversation, limits: Limits) -> None:
    tools = conversation.callable_tools()
    if len(tools) > limits.tools:
        raise over_limit("tools", "tools", limits.tools)
    names = set()
    for tool in tools:
        if tool.name in names:
            raise invalid(tool.where, f"the name {tool.name[:128]!r} is declared twice")
        if len(encode(tool.declaration)) > limits.schema_bytes:
            raise over_limit(tool.where, "schema_bytes", limits.schema_bytes)
        names.add(tool.name)
    if conversation.named_tool is not None and conversation.named_tool not in names:
        raise invalid("tool_choice", f"no tool named {conversation.named_tool[:128]!r} is declared")
    if conversation.tool_choice == "required" and not tools:
        raise invalid("tool_choice", "a call is required, but no tool is declared")


def check_as_moonshot(request: Request) -> None:
    """The refusals of Moonshot's hosted API that ordinary OpenAI clients would not expect."""
    sampling = request.sampling
    if (sampling.temperature or 0) > 1:
        raise invalid("temperature", "must be from 0 to 1")
    fixed = {
        "top_p": (sampling.top_p, 0.95),
        "presence_penalty": (sampling.presence_penalty, 0),
        "frequency_penalty": (sampling.frequency_penalty, 0),
        "n": (request.n, 1),
    }
    for field, (value, allowed) in fixed.items():
        if value not in (None, allowed):
            raise invalid(field, f"only {allowed} is allowed for this model")
    for tool in request.conversation.callable_tools():
        if not _MOONSHOT_TOOL_NAME.fullmatch(tool.name):
            raise invalid(
                f"{tool.where}.function.name", f"must match {_MOONSHOT_TOOL_NAME.pattern}"
            )
