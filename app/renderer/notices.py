"""What the server itself tells the model, as system messages."""

import json

from app.kimi.family import Family
from app.protocol.conversation import Json, Message, Request
from app.protocol.notes import omission_note

HISTORY_CUT = Message("system", [omission_note("The start of this conversation", "it is too long")])


def with_notices(messages: list[Message], request: Request, family: Family) -> list[Message]:
    """Each goes where it leaves the prefix of earlier and later turns as it is."""
    if dropped := request.adaptations.dropped_tools:
        kinds = ", ".join(dict.fromkeys(kind for _, kind in dropped))
        note = omission_note(f"The tool {kinds}", "it cannot run here, so do not claim to use it")
        end = next((i for i, m in enumerate(messages) if m.role == "assistant"), len(messages))
        messages = [*messages[:end], Message("system", [note]), *messages[end:]]
    answer = request.conversation.answer_format
    if not answer or answer.schema is None or family.states_answer_schema:
        return messages
    if not family.shows_answer_schema(request.adaptations.strict):
        return messages
    return [*messages, Message("system", [_schema_notice(answer.schema)])]


def _schema_notice(schema: Json) -> str:
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return f"Your final answer must be raw JSON, with no code fence, that fits this schema:\n{text}"
