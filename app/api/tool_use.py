"""Where each tool is declared in the prompt, and which ones the model may call."""

from typing import Annotated, Literal

from msgspec.structs import replace
from pydantic import Tag

from app.api import body
from app.api.body import BY_JSON_TYPE, Null, Object, RequestModel
from app.api.tools import qualified_name, with_function_fields
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Conversation, Json, Message, Tool, ToolChoice, ToolKind
from app.protocol.errors import invalid

OpenAiToolChoice = Annotated[
    Annotated[ToolChoice, Tag("<str>")] | Object | Null,
    BY_JSON_TYPE,
]


class _AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json]


class AnthropicToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def apply(self, conversation: Conversation) -> None:
        if self.type == "tool" and not self.name:
            raise invalid("tool_choice.name", "Field required")
        kind = self.type
        conversation.tool_choice = "required" if kind == "any" or kind == "tool" else kind
        conversation.named_tool = self.name if kind == "tool" else None
        conversation.parallel_calls &= not self.disable_parallel_tool_use


def apply_tool_choice(conversation: Conversation, choice: ToolChoice | Json | None) -> None:
    """Reads `tool_choice` in the form of chat or of Responses."""
    if not isinstance(choice, dict):
        conversation.tool_choice = choice or "auto"
        return
    loaded = (t for m in conversation.messages for t in m.loads if isinstance(t, Tool))
    tools = [*conversation.declared_tools(), *loaded]
    if choice.get("type") == "allowed_tools":
        allowed = body.validate(_AllowedTools, choice.get("allowed_tools", choice), "tool_choice")
        conversation.tool_choice = allowed.mode
        conversation.allowed_tools = [n for entry in allowed.tools for n in _select(entry, tools)]
        return
    names = _select(choice, tools)
    if not names:
        raise invalid("tool_choice", f"a tool of the type {choice['type'][:64]!r} cannot run here")
    conversation.tool_choice = "required"
    if choice["type"] == "namespace":
        conversation.allowed_tools = names
    else:
        conversation.named_tool = names[0]


def _select(entry: Json, tools: list[Tool]) -> list[str]:
    """The model's names for what an entry of `tool_choice` refers to; none for a hosted tool."""
    kind = body.text_of(entry, "type", "tool_choice")
    if kind == "namespace":
        namespace = body.text_of(entry, "name", "tool_choice")
        return [tool.name for tool in tools if tool.namespace == namespace]
    if kind not in (ToolKind.FUNCTION, ToolKind.CUSTOM):
        return [tool.name for tool in tools if tool.kind == kind]
    nested = isinstance(entry.get(kind), dict)  # as in chat
    fields, where = (entry[kind], f"tool_choice.{kind}") if nested else (entry, "tool_choice")
    name, namespace = body.text_of(fields, "name", where), str(fields.get("namespace") or "")
    exact = (t for t in tools if (t.namespace, t.member_name or t.name) == (namespace, name))
    members = (t for t in tools if not namespace and t.member_name == name)
    found = next(exact, None) or next(members, None)
    return [found.name if found else qualified_name(namespace, name)]


def place_tools(conversation: Conversation, can_load: bool, adaptations: Adaptations) -> None:
    """Declares each tool that the conversation loads at that point, which keeps the prefix cached.

    A deferred tool that nothing has loaded stays out of the prompt, as long as the model `can_load`
    it and the request does not depend on it.
    """
    if not adaptations.strict:
        _merge_twins(conversation, adaptations)
    deferred = {tool.name: tool for tool in conversation.tools if tool.deferred}
    loads = [load for message in conversation.messages for load in message.loads]
    if not (deferred or loads):
        return
    needed = {call.name for message in conversation.messages for call in message.calls}
    needed |= {conversation.named_tool or "", *(conversation.allowed_tools or ())}
    needed -= {load if isinstance(load, str) else load.name for load in loads}
    conversation.tools = [
        tool
        for tool in conversation.tools
        if not (tool.deferred and can_load and tool.name not in needed)
    ]

    declared = {tool.name: tool for tool in conversation.declared_tools()}
    messages: list[Message] = []
    pending: list[Tool] = []
    for message in conversation.messages:
        if pending and message.role != "tool":  # the results of one turn stay together
            messages.append(Message("system", tools=pending))
            pending = []
        if message.parts or not message.loads or message.role in ("tool", "assistant"):
            messages.append(message)
        for load in message.loads:
            tool = deferred.get(load) if isinstance(load, str) else load
            earlier = declared.get(tool.name) if tool else None
            if tool and not (earlier and earlier.declaration == tool.declaration):
                if earlier:
                    adaptations.record(Adaptation.TOOL_REDECLARED)
                declared[tool.name] = tool
                pending.append(replace(tool, deferred=True))
    conversation.messages = [*messages, Message("system", tools=pending)] if pending else messages


def _merge_twins(conversation: Conversation, adaptations: Adaptations) -> None:
    """Two plugins may bring one tool, and the user cannot mend that. The later one holds."""
    by_name = {tool.name: tool for tool in conversation.tools}
    if len(by_name) < len(conversation.tools):
        adaptations.record(Adaptation.TOOL_REDECLARED)
        conversation.tools = list(by_name.values())


def separate_namespaces(conversation: Conversation) -> None:
    """Renames a namespace's member whose qualified name is also that of another tool."""
    loaded = [t for m in conversation.messages for t in m.loads if isinstance(t, Tool)]
    tools = conversation.tools + loaded
    owners = {tool.name: "" for tool in conversation.tools if not tool.namespace}
    renamed: dict[tuple[str, str], str] = {}
    for tool in tools:
        name = tool.name
        while tool.namespace and owners.setdefault(name, tool.namespace) != tool.namespace:
            name = renamed[tool.namespace, tool.name] = f"{name}_"
    if not renamed:
        return

    def rename(tool: Tool) -> Tool:
        return with_function_fields(tool, name=renamed.get((tool.namespace, tool.name), tool.name))

    conversation.tools = list(map(rename, conversation.tools))
    conversation.messages = [
        replace(
            message,
            calls=[
                replace(c, name=renamed.get((c.namespace, c.name), c.name)) for c in message.calls
            ],
            loads=[rename(load) if isinstance(load, Tool) else load for load in message.loads],
        )
        for message in conversation.messages
    ]
