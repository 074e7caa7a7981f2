"""How each coding agent names its session. `subagent` is empty for the main conversation."""

from collections.abc import Callable

from app.protocol.conversation import Json

Naming = Callable[[str, str], tuple[dict[str, str], Json]]  # gives headers, and fields of the body


def claude_code(session: str, subagent: str) -> tuple[dict[str, str], Json]:
    agent = {"x-claude-code-agent-id": subagent} if subagent else {}
    return {"X-Claude-Code-Session-Id": session} | agent, {}


def codex(session: str, subagent: str) -> tuple[dict[str, str], Json]:
    return {"session-id": session, "thread-id": subagent or session}, {"prompt_cache_key": session}


def opencode(session: str, subagent: str) -> tuple[dict[str, str], Json]:
    parent = {"x-parent-session-id": session} if subagent else {}
    return {"x-session-id": subagent or session} | parent, {}


def kimi_code(session: str, subagent: str) -> tuple[dict[str, str], Json]:
    return {}, {"prompt_cache_key": session}


NAMINGS: tuple[Naming, ...] = (claude_code, codex, opencode, kimi_code)
