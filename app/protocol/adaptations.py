"""What the server leaves out of a request, or replaces, in order to serve it."""

from enum import StrEnum, auto


class Adaptation(StrEnum):
    """The values are metric labels and appear in log lines. `docs/api.md` explains each."""

    BILLING_LINE_DROPPED = auto()
    CUSTOM_FORMAT_UNENFORCED = auto()
    DOCUMENT_AS_TEXT = auto()
    DOCUMENT_TRUNCATED = auto()
    EFFORT_REPLACED = auto()
    FIELD_IGNORED = auto()
    HISTORY_TRUNCATED = auto()
    HOSTED_TOOL_DROPPED = auto()
    ITEM_SKIPPED = auto()
    ORPHAN_TOOL_RESULT = auto()
    PART_REPLACED = auto()
    REASONING_UNREADABLE = auto()
    THINKING_REPLACED = auto()
    TOOL_REDECLARED = auto()
    TOOLS_MOVED_TO_TOP = auto()
