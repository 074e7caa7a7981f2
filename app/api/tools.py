"""Tool declarations of every kind, as the functions that the model is shown."""

import json
import re

from msgspec.structs import replace
from pydantic import Field

from app.api import body, builtin_tools
from app.api.body import RequestModel
from app.api.schemas import with_standard_types
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Json, Tool, ToolKind
from app.protocol.errors import invalid

FREE_TEXT_KEY = "input"  # the one argument of a custom tool
_FREE_TEXT_PARAMETERS = builtin_tools.object_of(
    {FREE_TEXT_KEY: {"type": "string", "description": "The tool's whole input, as plain text."}},
    required=[FREE_TEXT_KEY],
) | {"additionalProperties": False}
_CLIENT_RUN_KINDS = (
    ToolKind.TOOL_SEARCH,
    ToolKind.LOCAL_SHELL,
    ToolKind.SHELL,
    ToolKind.APPLY_PATCH,
)


class Function(RequestModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _AnthropicTool(RequestModel):
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _CustomTool(RequestModel):
    name: str = Field(min_length=1)
    description: str | None = None
    format: Json | None = None


class _Namespace(RequestModel):
    name: str = Field(min_length=1)
    description: str | None = None
    tools: list[Json]


def read_tools(declarations: object, where: str, adaptations: Adaptations) -> list[Tool]:
    """The tools of a Messages or Responses request."""
    tools = []
    for index, declaration in enumerate(list_of_tools(declarations, where)):
        tools += read_tool(declaration, f"{where}[{index}]", adaptations)
    return tools


def list_of_tools(declarations: object, where: str) -> list[Json]:
    return [] if declarations is None else body.validate(list[Json], declarations, where)


def read_tool(source: object, where: str, adaptations: Adaptations) -> list[Tool]:
    """A namespace gives several tools, and a hosted tool none."""
    declaration = body.validate(Json, source, where)
    kind = declaration.get("type")
    if kind is not None and not isinstance(kind, str):
        raise invalid(f"{where}.type", "must be a string")
    if kind == "function" and isinstance(declaration.get("function"), dict):  # as in chat
        adaptations.instead_of(
            invalid(f"{where}.name", "Field required"), Adaptation.SHAPE_CONVERTED
        )
        declaration = declaration | declaration["function"]
    if kind == "namespace":
        tools = _namespace(body.validate(_Namespace, declaration, where), where, adaptations)
    elif kind == "function" or (kind is None and "parameters" in declaration):
        tools = [function_tool(body.validate(Function, declaration, where), where)]
    elif kind is None or "input_schema" in declaration:
        tool = body.validate(_AnthropicTool, declaration, where)
        fields = tool.model_dump(exclude={"input_schema"})
        tools = [function_tool(Function(**fields, parameters=tool.input_schema), where)]
    elif kind == "custom":
        tools = [custom_tool(declaration, where, adaptations)]
    else:
        tools = _typed_tool(kind, declaration, where, adaptations)
    tools = [with_standard_schema(tool, adaptations) for tool in tools]
    if declaration.get("defer_loading"):
        return [replace(tool, deferred=True) for tool in tools]
    return tools


def function_tool(function: Function, where: str, kind: ToolKind = ToolKind.FUNCTION) -> Tool:
    """A tool with the fields that a chat request would have carried."""
    fields = {key: value for key, value in function if value is not None}
    return Tool({"type": "function", "function": fields}, where, kind)


def custom_tool(declaration: object, where: str, adaptations: Adaptations) -> Tool:
    """A tool whose input is free text, as a function of one string."""
    tool = body.validate(_CustomTool, declaration, where)
    paragraphs = [tool.description or ""]
    grammar = (tool.format or {}).get("grammar", tool.format)  # the chat API nests it
    if isinstance(grammar, dict) and grammar.get("definition"):
        adaptations.record(Adaptation.CUSTOM_FORMAT_UNENFORCED)
        paragraphs.append(
            f"The text in `{FREE_TEXT_KEY}` must match this {grammar.get('syntax', '')} grammar:\n"
            f"{grammar['definition']}"
        )
    description = "\n\n".join(filter(None, paragraphs)) or None
    function = Function(name=tool.name, description=description, parameters=_FREE_TEXT_PARAMETERS)
    return function_tool(function, where, ToolKind.CUSTOM)


def free_text_arguments(text: str) -> str:
    """The arguments that the model wrote, or would have, for a custom tool's input."""
    return json.dumps({FREE_TEXT_KEY: text}, ensure_ascii=False)


def qualified_name(namespace: str, name: str) -> str:
    """The model's name for a namespace's member. Kimi's formats have only one namespace."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def with_function_fields(tool: Tool, **fields: object) -> Tool:
    function = tool.declaration["function"] | fields
    return replace(tool, declaration=tool.declaration | {"function": function})


def with_standard_schema(tool: Tool, adaptations: Adaptations) -> Tool:
    standard = with_standard_types(tool.parameters, adaptations)
    return tool if standard == tool.parameters else with_function_fields(tool, parameters=standard)


def _namespace(namespace: _Namespace, where: str, adaptations: Adaptations) -> list[Tool]:
    if any(member.get("type") == "namespace" for member in namespace.tools):
        raise invalid(f"{where}.tools", "a namespace cannot hold another")
    members = [
        replace(
            with_function_fields(tool, name=qualified_name(namespace.name, tool.name)),
            namespace=namespace.name,
            member_name=tool.name,
        )
        for tool in read_tools(namespace.tools, f"{where}.tools", adaptations)
    ]
    if members and namespace.description:  # it can be pages long, so only one member carries it
        own = members[0].declaration["function"].get("description", "")
        description = f"{own}\n\nAbout the {namespace.name} tools: {namespace.description}"
        members[0] = with_function_fields(members[0], description=description.lstrip())
    return members


def _typed_tool(kind: str, declaration: Json, where: str, adaptations: Adaptations) -> list[Tool]:
    """A tool whose schema the vendor's own models know. Some of these run in the client."""
    environment = declaration.get("environment")
    hosted = declaration.get("execution") == "server" or (
        isinstance(environment, dict) and environment.get("type") != "local"
    )
    if kind == ToolKind.TOOL_SEARCH:
        hosted = declaration.get("execution") != "client"
    if kind in _CLIENT_RUN_KINDS and not hosted:
        own = {
            key: declaration[key] for key in ("description", "parameters") if declaration.get(key)
        }
        fields = {"name": kind} | builtin_tools.OPENAI[ToolKind(kind)] | own
        return [function_tool(body.validate(Function, fields, where), where, ToolKind(kind))]
    if fields := builtin_tools.anthropic(re.sub(r"_\d{8}$", "", kind), declaration):
        fields = {"name": declaration.get("name")} | fields
        return [function_tool(body.validate(Function, fields, where), where)]
    adaptations.drop_tool(where, kind)
    return []
