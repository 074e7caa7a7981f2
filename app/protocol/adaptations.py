"""What the server leaves out of a request, or replaces, in order to serve it.

An agent resends its whole history, so refusing one part of it would refuse every later turn.
"""

from enum import StrEnum, auto

from app.protocol.errors import ApiError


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

    def record(self, kind: Adaptation) -> None:
        """Notes an adaptation that is made even under `strict_api`."""
        self.kinds.add(kind)

    def instead_of(self, refusal: ApiError, kind: Adaptation) -> None:
        """Notes an adaptation, or under `strict_api` raises the refusal that it avoids."""
        if self.strict:
            raise refusal
        self.kinds.add(kind)
