"""A coding agent's tools and conversation."""

import json
from random import Random

from app.cli.client.chat_reply import ChatReply, ReceivedCall
from app.protocol.conversation import Json

SYSTEM = (
    "You are a coding agent in a Python repository. Use the tools to inspect and change it. "
    "Make independent calls together, and answer in a few sentences when you are done."
)
_WORDS = (
    "def", "return", "self", "value", "index", "path", "token", "stream", "config", "error", "test",
    "parse", "line", "the", "of", "if", "in", "for",
)  # fmt: skip


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


_PATH = _text("A path, relative to the repository's root.")
_TODO = {
    "type": "object",
    "properties": {"title": _text("What to do."), "status": {"enum": ["open", "doing", "done"]}},
    "required": ["title", "status"],
}
# Each tool's description, required properties and optional properties.
_TOOLS: dict[str, tuple[str, Json, Json]] = {
    "write_file": (
        "Creates or replaces a file.",
        {"path": _PATH, "content": _text("Its text.")},
        {},
    ),
    "read_file": (
        "Reads lines of a file.",
        {"path": _PATH},
        {"offset": {"type": "integer", "minimum": 0}, "limit": {"type": "integer", "minimum": 1}},
    ),
    "edit_file": (
        "Replaces text in a file.",
        {"path": _PATH, "old": _text("The text to find."), "new": _text("What replaces it.")},
        {"replace_all": {"type": "boolean"}},
    ),
    "bash": (
        "Runs a shell command.",
        {"command": _text("The command line.")},
        {"timeout_s": {"type": "integer", "minimum": 1, "maximum": 600}},
    ),
    "grep": (
        "Searches files.",
        {"pattern": _text("A regular expression.")},
        {"path": _PATH, "mode": {"type": "string", "enum": ["lines", "files", "count"]}},
    ),
    "glob": ("Lists files by name.", {"pattern": _text("A shell pattern.")}, {}),
    "set_todos": ("Replaces the plan.", {"todos": {"type": "array", "items": _TODO}}, {}),
    "run_tests": ("Runs tests.", {}, {"names": {"type": "array", "items": {"type": "string"}}}),
}


def tools(count: int) -> list[Json]:
    """After the eight built-in tools, the same ones repeat under the names of MCP servers."""
    declarations = []
    for number in range(count):
        server, index = divmod(number, len(_TOOLS))
        name, (description, required, optional) = list(_TOOLS.items())[index]
        parameters = {
            "type": "object",
            "properties": required | optional,
            "required": list(required),
        }
        function = {"description": description, "parameters": parameters}
        name = f"mcp__server{server}__{name}" if server else name
        declarations.append({"type": "function", "function": {"name": name} | function})
    return declarations


def distinct_tools(count: int, rng: Random) -> list[Json]:
    """Like `tools`, but each has one more property of its own, so no two schemas are equal."""
    declarations = tools(count)
    for tool in declarations:
        properties = tool["function"]["parameters"]["properties"]
        properties[f"option_{rng.getrandbits(32):x}"] = {"type": "string"}
    return declarations


def prose(rng: Random, tokens: int) -> str:
    return " ".join(rng.choices(_WORDS, k=tokens))


class AgentConversation:
    RESULT_TOKENS = 380
    TURN_TOKENS = RESULT_TOKENS + 42  # with the call, and the markers of both messages

    def __init__(self, rng: Random, history_tokens: int = 0, system: str = SYSTEM) -> None:
        self._rng = rng
        self.used_ids: set[str] = set()
        task = f"Task {rng.getrandbits(48)}: a test fails. Find the cause and fix it."
        self.messages: list[Json] = [
            {"role": "system", "content": system},
            {"role": "user", "content": task},
        ]
        for _ in range(history_tokens // self.TURN_TOKENS):
            self.add_made_up_turn()

    def add_made_up_turn(self) -> None:
        number = len(self.used_ids)
        arguments = json.dumps({"path": f"src/module_{number}.py"})
        self.add(
            ChatReply(calls=[ReceivedCall(f"functions.read_file:{number}", "read_file", arguments)])
        )

    def add(self, turn: ChatReply) -> None:
        """Adds the model's turn, then a result for each call or else a new user message."""
        self.messages.append(turn.message())
        for call in turn.calls:
            self.used_ids.add(call.id)
            result = prose(self._rng, self.RESULT_TOKENS)
            self.messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not turn.calls:
            self.messages.append({"role": "user", "content": "Good. Now check the next module."})
