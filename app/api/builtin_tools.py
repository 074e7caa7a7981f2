"""Schemas for the tools that run in the client but are declared by type alone.

Anthropic's and OpenAI's models were trained on them. Kimi has to be told their arguments.
"""

from app.protocol.conversation import Json, ToolKind


def object_of(properties: Json, required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _typed(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _list_of(kind: str, description: str) -> Json:
    return _typed("array", description) | {"items": {"type": kind}}


def _one_of(values: str) -> Json:
    return {"type": "string", "enum": values.split()}


def _tool(description: str, properties: Json, required: list[str]) -> Json:
    return {"description": description, "parameters": object_of(properties, required)}


OPENAI = {
    ToolKind.TOOL_SEARCH: _tool(
        "Searches for more tools, and makes those that it finds available.",
        {"query": _typed("string", "What the tool should do.")},
        ["query"],
    ),
    ToolKind.LOCAL_SHELL: _tool(
        "Runs a program on the user's machine.",
        {
            "command": _list_of("string", "The program and its arguments."),
            "working_directory": {"type": "string"},
            "timeout_ms": {"type": "integer"},
        },
        ["command"],
    ),
    ToolKind.SHELL: _tool(
        "Runs shell commands on the user's machine.",
        {"commands": _list_of("string", "Command lines."), "timeout_ms": {"type": "integer"}},
        ["commands"],
    ),
    ToolKind.APPLY_PATCH: _tool(
        "Creates, changes or deletes one file.",
        {
            "type": _one_of("create_file update_file delete_file"),
            "path": {"type": "string"},
            "diff": _typed(
                "string",
                "Not for delete_file. Each hunk opens with a line `@@`. Other lines start with a "
                "space (context), `-` or `+`. For create_file, every line starts with `+`.",
            ),
        },
        ["type", "path"],
    ),
}

_EDITING = {
    "path": _typed("string", "The file or directory."),
    "view_range": _list_of("integer", "For view: the first and last line, counted from 1."),
    "file_text": _typed("string", "For create: the whole file."),
    "old_str": _typed("string", "For str_replace: text that occurs exactly once in the file."),
    "new_str": _typed("string", "For str_replace: the text that replaces it."),
    "insert_line": _typed("integer", "For insert: the line to insert after; 0 is the top."),
    "insert_text": _typed("string", "For insert: the new text."),
}
_OLD_EDITORS = ("text_editor_20241022", "text_editor_20250124")
_FIRST_ACTIONS = (
    "screenshot key type mouse_move left_click left_click_drag right_click middle_click "
    "double_click cursor_position"
)
_LATER_ACTIONS = " triple_click left_mouse_down left_mouse_up scroll hold_key wait"


def anthropic(family: str, declaration: Json) -> Json:
    """The description and parameters of a type without its date, or {} if no client runs it."""
    if family == "bash":
        return _tool(
            "Runs a command in a bash session that keeps its state between calls.",
            {
                "command": _typed("string", "The command line."),
                "restart": _typed("boolean", "Restarts the session, in place of a command."),
            },
            [],
        )
    if family == "text_editor":
        commands, fields = "view create str_replace insert", _EDITING
        if declaration["type"] in _OLD_EDITORS:
            commands += " undo_edit"
            fields = {key: value for key, value in fields.items() if key != "insert_text"}
            fields["new_str"] = _typed("string", "For str_replace and insert: the new text.")
        properties = {"command": _one_of(commands)} | fields
        return _tool("Views, creates and edits text files.", properties, ["command", "path"])
    if family == "memory":
        renaming = {key: _typed("string", "For rename.") for key in ("old_path", "new_path")}
        return _tool(
            "Keeps notes between conversations, as files under /memories. View that first.",
            {"command": _one_of("view create str_replace insert delete rename")}
            | _EDITING
            | renaming,
            ["command"],
        )
    return _computer(declaration) if family == "computer" else {}


def _computer(declaration: Json) -> Json:
    first_version = declaration["type"] == "computer_20241022"
    size = f"{declaration.get('display_width_px')}x{declaration.get('display_height_px')}"
    return _tool(
        f"Works a screen of {size} pixels with the mouse and keyboard, and takes screenshots.",
        {
            "action": _one_of(_FIRST_ACTIONS + ("" if first_version else _LATER_ACTIONS)),
            "coordinate": _list_of("integer", "[x, y] in pixels, from the top left."),
            "start_coordinate": _list_of("integer", "For left_click_drag: where it starts."),
            "text": _typed("string", "The text to type, or keys such as ctrl+s."),
            "scroll_direction": _one_of("up down left right"),
            "scroll_amount": _typed("integer", "Clicks of the wheel."),
            "duration": _typed("number", "For hold_key and wait: seconds."),
        },
        ["action"],
    )
