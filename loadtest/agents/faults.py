"""What can be wrong with a turn that a server sent."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jsonschema.protocols import Validator

from app.cli.client.chat_reply import ChatReply

_MARKER = re.compile(r"<\|(tool_call|im_|open\||close\||sep\||end_of_msg)|</?think>")


def has_complete_call(turn: ChatReply) -> bool:
    return bool(turn.calls) and (
        len(turn.calls) > 1
        or turn.finish is not None
        or (
            turn.calls[0].arguments.endswith("}")
            and _parse_json(turn.calls[0].arguments) is not None
        )
    )


def faults_of(
    turn: ChatReply, validators: Mapping[str, Validator], used_ids: set[str]
) -> tuple[list[str], int]:
    """Returns what is wrong with the turn, and how many of its calls are valid."""
    faults = [turn.error] if turn.error else []
    if turn.finish is None:
        faults.append("a stream with no finish")
    if _MARKER.search(turn.reasoning) or _MARKER.search(turn.content):
        faults.append("a marker in text")
    valid, ids = 0, set()
    truncated = turn.finish in ("length", None)  # the last call may then be incomplete
    for call in turn.calls[:-1] if truncated else turn.calls:
        if call.name not in validators:
            faults.append("an undeclared tool")
        elif not validators[call.name].is_valid(_parse_json(call.arguments)):
            faults.append("arguments that break the schema")
        elif call.id in used_ids or call.id in ids:
            faults.append("a repeated id")
        else:
            valid += 1
        ids.add(call.id)
    return faults, valid


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
