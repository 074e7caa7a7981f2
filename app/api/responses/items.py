"""The input items of a Responses request, as messages."""

from msgspec.structs import replace

from app.api import body, content, tools
from app.api.chat.messages import read_if_chat_only
from app.api.responses.reasoning import unpack_reasoning
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Json, Message, Tool, ToolCall, ToolKind
from app.protocol.errors import ApiError, invalid
from app.protocol.notes import omission_note

# For each kind of tool, the type of a call's item and the field that holds its arguments.
CALL_ITEMS = {
    ToolKind.FUNCTION: ("function_call", "arguments"),
    ToolKind.CUSTOM: ("custom_tool_call", "input"),
    ToolKind.TOOL_SEARCH: ("tool_search_call", "arguments"),
    ToolKind.LOCAL_SHELL: ("local_shell_call", "action"),
    ToolKind.SHELL: ("shell_call", "action"),
    ToolKind.APPLY_PATCH: ("apply_patch_call", "operation"),
}
# Clients check an item against its type's schema even before the arguments have come.
REQUIRED_FIELDS: dict[ToolKind, Json] = {
    ToolKind.LOCAL_SHELL: {"type": "exec", "command": [], "env": {}},
    ToolKind.SHELL: {"commands": []},
    ToolKind.APPLY_PATCH: {"type": "update_file", "path": "", "diff": ""},
}
COMPACTION_TRIGGER = Message(
    "user",
    [
        "Do not go on with the task. Write a summary that will replace this conversation, from "
        "which you can continue: the user's goals and constraints, what was done and found, the "
        "exact names, paths and figures that matter, and what is left to do."
    ],
)
_CALL_KINDS = {item_type: kind for kind, (item_type, _) in CALL_ITEMS.items()}


def read_item(value: object, where: str, adaptations: Adaptations) -> list[Message]:
    if (converted := read_if_chat_only(value, where, adaptations)) is not None:
        return converted
    return list(
        map(content.with_blocks_apart, _item(body.validate(Json, value, where), where, adaptations))
    )


def _item(item: Json, where: str, adaptations: Adaptations) -> list[Message]:
    is_reference = "id" in item and "role" not in item
    kind = str(item.get("type") or ("item_reference" if is_reference else "message"))
    if kind == "message":
        return _message(item, where, adaptations)
    if kind == "agent_message":  # Codex's, from one of its agents to another
        return content.read_user_content(item.get("content") or "", f"{where}.content", adaptations)
    if kind == "reasoning":
        return [Message("assistant", reasoning=_reasoning(item, where, adaptations))]
    if kind in _CALL_KINDS:
        return [Message("assistant", calls=[_call(_CALL_KINDS[kind], item, where)])]
    if kind == "tool_search_output":
        return [_search_result(item, where, adaptations)]
    if kind.endswith("_output") and kind.removesuffix("_output") in _CALL_KINDS:
        return [_result(kind, item, where, adaptations)]
    if kind == "additional_tools":
        added = tools.read_tools(item.get("tools"), f"{where}.tools", adaptations)
        return [Message("system", loads=list(added))] if added else []
    if kind == "compaction" and (summary := unpack_reasoning(item.get("encrypted_content"))):
        return [Message("user", [f"A summary of the conversation so far:\n{summary}"])]
    if kind == "compaction_trigger":
        return [COMPACTION_TRIGGER]
    # A reference to stored state, a hosted tool's call, or a type that is newer than this server.
    adaptations.instead_of(body.unsupported_type(item, where), Adaptation.ITEM_SKIPPED)
    reason = "this server cannot read it, or does not hold it"
    note = omission_note(f"An item of type {kind[:64]}", reason)
    refusal = where, f"an item of the type {kind[:64]!r} cannot be served: {reason}"
    # A reference at the end stands for the newest input. Agents add the other types themselves.
    return [Message("system", [note], refusals=[refusal] if kind == "item_reference" else [])]


def add_message(messages: list[Message], message: Message) -> None:
    """The assistant's consecutive items are one message, but reasoning after an answer is not."""
    if messages and messages[-1].role == message.role == "assistant":
        answered = messages[-1].parts and not messages[-1].calls
        if not (answered and message.reasoning):
            messages[-1] = content.join_turn(messages[-1], message)
            return
    messages.append(message)


def _message(item: Json, where: str, adaptations: Adaptations) -> list[Message]:
    role, given = item.get("role"), item.get("content")
    if role == "user":
        return content.read_user_content(given, f"{where}.content", adaptations)
    if role in ("system", "developer"):
        return content.read_system_prompt(given, f"{where}.content", adaptations)
    if role != "assistant":
        raise invalid(f"{where}.role", "must be user, assistant, system or developer")
    message = content.read_content("assistant", given or "", f"{where}.content", adaptations)
    return [content.with_tagged_reasoning(message, adaptations)]


def _reasoning(item: Json, where: str, adaptations: Adaptations) -> str:
    def text_in(field: str) -> str:
        found = content.read_content(
            "assistant", item.get(field) or "", f"{where}.{field}", adaptations
        )
        return "".join(part for part in found.parts if isinstance(part, str))

    packed = item.get("encrypted_content")
    text = text_in("content") or unpack_reasoning(packed) or text_in("summary")
    if packed and not text:
        adaptations.record(Adaptation.REASONING_UNREADABLE)
    return text


def _call(kind: ToolKind, item: Json, where: str) -> ToolCall:
    named = kind is ToolKind.FUNCTION or "name" in item
    name = (body.text_of(item, "name", where) if named else "") or kind.value
    given = item.get(CALL_ITEMS[kind][1])
    if kind is ToolKind.LOCAL_SHELL and isinstance(given, dict):  # the model did not write these
        given = {k: v for k, v in given.items() if (k, v) not in (("type", "exec"), ("env", {}))}
    arguments = content.arguments_text(given if isinstance(given, str) else given or {})
    if kind is ToolKind.CUSTOM:
        arguments = tools.free_text_arguments(arguments)
    namespace = str(item.get("namespace") or "")
    return ToolCall(_call_id(item), tools.qualified_name(namespace, name), arguments, namespace)


def _result(kind: str, item: Json, where: str, adaptations: Adaptations) -> Message:
    output = item.get("output") or ""
    if kind == "apply_patch_call_output":
        output = f"{item.get('status', '')}\n{output}".strip()
    elif kind == "shell_call_output" or isinstance(output, dict):  # records, not content parts
        output = content.arguments_text(output)
    result = content.read_content("tool", output, f"{where}.output", adaptations)
    return replace(result, call_id=_call_id(item))


def _search_result(item: Json, where: str, adaptations: Adaptations) -> Message:
    found: list[Tool] = []
    for index, tool in enumerate(tools.list_of_tools(item.get("tools"), f"{where}.tools")):
        try:
            here = f"{where}.tools[{index}]"
            found += tools.read_tool({"type": "function"} | tool, here, adaptations)
        except ApiError:  # a search can find anything, and its result stays in the history
            adaptations.record(Adaptation.ITEM_SKIPPED)
    text = "".join(content.availability_text(tool.name) for tool in found) or "No tool was found."
    return Message("tool", [text], call_id=_call_id(item), loads=list(found))


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")
