"""The rules that a request must meet, whichever API it came through."""

import re

from msgspec.json import encode

from app.config.limits import Limits
from app.kimi import formats
from app.kimi.family import Family
from app.protocol.adaptations import Adaptation, Adaptations, no_such_tool
from app.protocol.conversation import Conversation, Request
from app.protocol.errors import invalid, over_limit

_MOONSHOT_TOOL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,127}")


def check_request(request: Request, limits: Limits) -> None:
    conversation, sampling = request.conversation, request.sampling
    for message in conversation.messages[conversation.newest_input() :]:
        for refusal in message.refusals:
            raise invalid(*refusal)
    if request.n > limits.n:
        raise over_limit("n", "n", limits.n)
    if len(request.stop) > limits.stop_strings:
        raise over_limit("stop", "stop_strings", limits.stop_strings)
    if any(len(string) > limits.stop_length for string in request.stop):
        raise over_limit("stop", "stop_length", limits.stop_length)
    if "" in request.stop:
        raise invalid("stop", "a stop string cannot be empty")
    answer, prefix = conversation.answer_format, conversation.prefix
    if answer and len(encode(answer.schema)) > limits.schema_bytes:
        raise over_limit(answer.where, "schema_bytes", limits.schema_bytes)
    if prefix and (prefix.calls or not all(isinstance(part, str) for part in prefix.parts)):
        raise invalid("messages", "a partial message holds only text and reasoning")
    if prefix and prefix.parts and answer:
        raise invalid(answer.where, "cannot be combined with a partial message's content")
    if sampling.ignore_eos and (
        answer or conversation.tool_choice == "required" or conversation.allowed_tools is not None
    ):
        raise invalid(
            "ignore_eos", "cannot be combined with a forced call, allowed_tools or a JSON answer"
        )
    _check_tools(conversation, limits, request.adaptations)


def _check_tools(conversation: Conversation, limits: Limits, adaptations: Adaptations) -> None:
    tools = conversation.declared_tools()
    if len(tools) > limits.tools:
        raise over_limit("tools", "tools", limits.tools)
    if not tools and conversation.tool_choice != "none":
        for where, kind in adaptations.dropped_tools:
            # The model would answer from memory, and the client would take that for a search.
            if not where.startswith(("input", "messages")):
                raise no_such_tool(where, kind)
    names = set()
    for tool in tools:
        if tool.name in names and not tool.deferred:
            refusal = invalid(tool.where, f"the name {tool.name[:128]!r} is declared twice")
            adaptations.instead_of(refusal, Adaptation.TOOL_REDECLARED)
        if len(encode(tool.declaration)) > limits.schema_bytes:
            raise over_limit(tool.where, "schema_bytes", limits.schema_bytes)
        names.add(tool.name)
    for name in (conversation.named_tool, *(conversation.allowed_tools or ())):
        if name is not None and name not in names:
            problem = f"no tool named {name[:128]!r} is declared that can run here"
            raise invalid("tool_choice", problem)
    if conversation.tool_choice == "required" and (not tools or conversation.allowed_tools == []):
        raise invalid(
            "tool_choice", "a call is required, but no tool is declared that can run here"
        )


def check_as_moonshot(request: Request, family: Family) -> None:
    """The refusals of Moonshot's hosted API that ordinary OpenAI clients would not expect."""
    if request.raw_prompt is not None:  # Moonshot has no such API
        return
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
    for tool in request.conversation.declared_tools():
        if not _MOONSHOT_TOOL_NAME.fullmatch(tool.name):
            problem = f"must match {_MOONSHOT_TOOL_NAME.pattern}"
            raise invalid(f"{tool.where}.function.name", problem)
    if family.format is not formats.K3:
        for message in request.conversation.messages:
            if message.tools and not message.tools[0].deferred:
                raise invalid(message.tools[0].where, "only K3 takes tools declared on a message")
