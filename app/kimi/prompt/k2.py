"""The prompt of the K2 line. All the text between two control tokens is one segment."""

from collections.abc import Sequence

from app.kimi import formats
from app.kimi.family import Family
from app.kimi.prompt.typescript import Inexpressible, declare_in_typescript
from app.kimi.prompt.writer import PromptWriter, compact_json
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Conversation, Json, Message, Part, Picture, Tool, ToolCall

_ROLE_TOKENS = {"user": "<|im_user|>", "assistant": "<|im_assistant|>"}
_END = "<|im_end|>"
_Calls = tuple[tuple[str, str], ...]  # each call's id and arguments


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
    ids, has_think = _HistoryIds(adaptations), family.thinks != "never"
    for position, message in enumerate(messages):
        role, parts = message.role, tuple(message.parts)
        if role == "assistant":
            reasoning = message.reasoning if position >= first_kept else ""
            calls = ids.rename(message.calls)
            out.message(_assistant, message.name, has_think, reasoning, parts, calls)
        elif role == "tool":
            heading = f"## Return of {ids.answered(message.call_id)}\n"
            out.message(_plain, role, message.name, (heading, *parts))
        elif message.tools:
            # The template declares tools only at the top, where a new one would cost the whole
            # cached prefix. It does allow a named system message anywhere.
            _declare(out, message.tools, family)
        else:
            out.message(_plain, role, message.name, parts)
    _open_reply(out, conversation.prefix, family, thinking)


def _declare(out: PromptWriter, tools: list[Tool], family: Family) -> None:
    _header(out, "system", "tool_declare")
    out.declaration(tools, _typescript if family.typescript_tools else compact_json)
    out.control(_END)


def _plain(out: PromptWriter, role: str, name: str, parts: Sequence[Part]) -> None:
    _header(out, role, name)
    _content(out, parts)
    out.control(_END)


def _assistant(
    out: PromptWriter,
    name: str,
    has_think: bool,
    reasoning: str,
    parts: Sequence[Part],
    calls: _Calls,
) -> None:
    _header(out, "assistant", name)
    if has_think:
        _think(out, reasoning)
    _content(out, parts)
    if calls:
        out.control(formats.SECTION)
        for call_id, arguments in calls:
            out.control(formats.CALL)
            out.text(call_id)
            out.control(formats.ARGUMENTS)
            out.text(arguments)
            out.control(formats.CALL_END)
        out.control(formats.SECTION_END)
    out.control(_END)


def _open_reply(out: PromptWriter, prefix: Message | None, family: Family, thinking: bool) -> None:
    _header(out, "assistant", prefix.name if prefix else "")
    reasoning = prefix.reasoning if prefix and thinking else ""
    if (prefix and prefix.parts) or not thinking:
        if family.thinks != "never":
            _think(out, reasoning)
        _content(out, prefix.parts if prefix else [])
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

    def rename(self, calls: list[ToolCall]) -> _Calls:
        renamed = []
        turn: dict[str, list[str]] = {}
        for call in calls:
            name = f"functions.{call.name}:{self._count}"
            self._count += 1
            turn.setdefault(call.id, []).append(name)
            renamed.append((name, call.arguments))
        self._by_client_id |= turn  # a later turn may use an id again
        return tuple(renamed)

    def answered(self, client_id: str) -> str:
        """Calls of one turn that share an id are answered in order."""
        names = self._by_client_id.get(client_id)
        if not names:
            self._adaptations.record(Adaptation.ORPHAN_TOOL_RESULT)
            return client_id
        return names.pop(0) if len(names) > 1 else names[0]


def _header(out: PromptWriter, role: str, name: str) -> None:
    out.control(_ROLE_TOKENS.get(role, "<|im_system|>"))
    out.text(name or role)
    out.control("<|im_middle|>")


def _think(out: PromptWriter, reasoning: str) -> None:
    out.control(formats.THINK)
    out.text(reasoning)
    out.control(formats.THINK_END)


def _content(out: PromptWriter, parts: Sequence[Part]) -> None:
    run: list[str] = []
    for part in parts:
        if isinstance(part, str):
            run.append(part)
        elif isinstance(part, Picture):
            out.text("".join(run))
            out.picture(part, "video" if part.is_video else "image")
            run = [] if part.is_video else ["\n"]
    out.text("".join(run))


def _typescript(declarations: list[Json]) -> str:
    try:
        return declare_in_typescript(declarations)
    except Inexpressible:  # Moonshot's template then declares every tool as JSON
        return compact_json(declarations)
