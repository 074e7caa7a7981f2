"""The prompt of the K2 line. All the text between two control tokens is one segment."""

from app.kimi import formats
from app.kimi.families import Family
from app.kimi.prompt.typescript import Inexpressible, declare_in_typescript
from app.kimi.prompt.writer import PromptWriter, compact_json
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Conversation, Image, Json, Message, Part, Tool

_ROLE_TOKENS = {"user": "<|im_user|>", "assistant": "<|im_assistant|>"}
_END = "<|im_end|>"


def write_prompt(
    out: PromptWriter, conversation: Conversation, family: Family, adaptations: Adaptations
) -> None:
    messages, thinking = conversation.messages, family.is_thinking(conversation.thinking)
    if conversation.tools:
        _declare(out, conversation.tools, family)
    if family.default_system and not (messages and messages[0].role == "system"):
        _header(out, "system", "")
        out.text(family.default_system)
        out.control(_END)
        out.text(family.after_default_system)

    first_kept = _first_with_reasoning(conversation, family, thinking)
    ids = _HistoryIds(adaptations)
    for position, message in enumerate(messages):
        if message.tools:
            # The template declares tools only at the top, where a new one would cost the whole
            # cached prefix. It does allow a named system message anywhere.
            _declare(out, message.tools, family)
            continue
        if message.role == "tool" and family.results_as_user:
            _result_as_user(out, message, ids)
            continue
        _header(out, message.role, message.name)
        if message.role == "assistant":
            if family.thinks != "never":
                _think(out, message.reasoning if position >= first_kept else "")
            _content(out, "", message.parts)
            _calls(out, message, ids)
        elif message.role == "tool":
            _content(out, f"## Return of {ids.answered(message.call_id)}\n", message.parts)
        else:
            _content(out, "", message.parts)
        out.control(_END)
    _open_reply(out, conversation.prefix, family, thinking)


def _declare(out: PromptWriter, tools: list[Tool], family: Family) -> None:
    _header(out, "system", "tool_declare")
    out.declaration(tools, _typescript if family.typescript_tools else compact_json)
    out.control(_END)


def _result_as_user(out: PromptWriter, result: Message, ids: "_HistoryIds") -> None:
    name = ids.answered(result.call_id).removeprefix("functions.").rpartition(":")[0]
    _header(out, "user", "")
    _content(out, f"The tool {name} returned this:\n", [*result.parts, "\nUse it to answer me."])
    out.control(_END)


def _open_reply(out: PromptWriter, prefix: Message | None, family: Family, thinking: bool) -> None:
    _header(out, "assistant", prefix.name if prefix else "")
    reasoning = prefix.reasoning if prefix and thinking else ""
    if (prefix and prefix.parts) or not thinking:
        if family.thinks != "never":
            _think(out, reasoning)
        _content(out, "", prefix.parts if prefix else [])
    elif family.prompt_opens_think or prefix:
        out.control(formats.THINK)
        out.text(reasoning)


def _first_with_reasoning(conversation: Conversation, family: Family, thinking: bool) -> int:
    """The position from which assistant messages keep their reasoning."""
    messages, keeps = conversation.messages, family.keeps_reasoning
    if keeps == "always" or (keeps == "on request" and conversation.thinking.keep):
        return 0
    if not thinking and family.thinks != "always":
        return len(messages)
    for position in reversed(range(len(messages))):
        if messages[position].role == "assistant" and not messages[position].calls:
            return position + 1
    return 0


class _HistoryIds:
    """Renames calls to `functions.NAME:N`: the model imitates the ids that it sees."""

    def __init__(self, adaptations: Adaptations) -> None:
        self._adaptations = adaptations
        self._count = 0
        self._by_client_id: dict[str, list[str]] = {}

    def rename(self, message: Message) -> list[str]:
        names = [f"functions.{c.name}:{n}" for n, c in enumerate(message.calls, self._count)]
        self._count += len(names)
        for call in message.calls:  # a later turn may use an id again
            self._by_client_id[call.id] = []
        for call, name in zip(reversed(message.calls), reversed(names), strict=True):
            self._by_client_id[call.id].append(name)
        return names

    def answered(self, client_id: str) -> str:
        """Calls of one turn that share an id are answered in order."""
        names = self._by_client_id.get(client_id)
        if not names:
            self._adaptations.record(Adaptation.ORPHAN_TOOL_RESULT)
            return client_id
        return names.pop() if len(names) > 1 else names[0]


def _header(out: PromptWriter, role: str, name: str) -> None:
    out.phrase(_write_header, role, name)


def _write_header(out: PromptWriter, role: str, name: str) -> None:
    out.control(_ROLE_TOKENS.get(role, "<|im_system|>"))
    out.text(name or role)
    out.control("<|im_middle|>")


def _think(out: PromptWriter, reasoning: str) -> None:
    out.control(formats.THINK)
    out.text(reasoning)
    out.control(formats.THINK_END)


def _content(out: PromptWriter, heading: str, parts: list[Part]) -> None:
    run = [heading]
    for part in parts:
        if isinstance(part, str):
            run.append(part)
        elif isinstance(part, Image):
            out.joined_text(run)
            out.image(part, "image")
            run = ["\n"]
    out.joined_text(run)


def _calls(out: PromptWriter, message: Message, ids: _HistoryIds) -> None:
    if not message.calls:
        return
    out.control(formats.SECTION)
    for call, call_id in zip(message.calls, ids.rename(message), strict=True):
        out.control(formats.CALL)
        out.text(call_id)
        out.control(formats.ARGUMENTS)
        out.text(call.arguments)
        out.control(formats.CALL_END)
    out.control(formats.SECTION_END)


def _typescript(declarations: list[Json]) -> str:
    try:
        return declare_in_typescript(declarations)
    except Inexpressible:  # Moonshot's template then declares every tool as JSON
        return compact_json(declarations)
