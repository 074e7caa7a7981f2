"""What the server leaves out of a request, or replaces, in order to serve it.

An agent resends its whole history, so refusing one part of it would refuse every later turn.
"""

from enum import StrEnum, auto

from app.protocol.errors import ApiError, invalid


class Adaptation(StrEnum):
    """The values are metric labels and appear in log lines. `docs/api.md` explains each."""

    BILLING_LINE_DROPPED = auto()
    CUSTOM_FORMAT_UNENFORCED = auto()
    DOCUMENT_AS_TEXT = auto()
    DOCUMENT_TRUNCATED = auto()
    EFFORT_REPLACED = auto()
    FIELD_IGNORED = auto()
    GRAMMAR_DROPPED = auto()
    HISTORY_TRUNCATED = auto()
    HOSTED_TOOL_DROPPED = auto()
    ITEM_SKIPPED = auto()
    MEDIA_REDUCED = auto()
    ORPHAN_TOOL_RESULT = auto()
    PART_REPLACED = auto()
    REASONING_UNREADABLE = auto()
    SHAPE_CONVERTED = auto()
    THINKING_REPLACED = auto()
    TOOL_REDECLARED = auto()


class Adaptations:
    """The adaptations of one request."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.kinds: set[Adaptation] = set()
        self.dropped_tools: list[tuple[str, str]] = []  # the field that declares each, and its type

    def record(self, kind: Adaptation) -> None:
        """Notes an adaptation that is made even under `strict_api`."""
        self.kinds.add(kind)

    def instead_of(self, refusal: ApiError, kind: Adaptation) -> None:
        """Notes an adaptation, or under `strict_api` raises the refusal that it avoids."""
        if self.strict:
            raise refusal
        self.kinds.add(kind)

    def drop_tool(self, where: str, kind: str) -> None:
        self.instead_of(no_such_tool(where, kind), Adaptation.HOSTED_TOOL_DROPPED)
        self.dropped_tools.append((where, kind[:64]))

    def include(self, other: "Adaptations") -> None:
        self.kinds |= other.kinds
        self.dropped_tools += other.dropped_tools


def no_such_tool(where: str, kind: str) -> ApiError:
    problem = "this server cannot search, browse or run code, and no such tool can run here"
    return invalid(where, f"{kind[:64]!r} is a hosted tool, or an unknown one: {problem}")
