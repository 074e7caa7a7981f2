"""/v1/responses/compact: the model sums a history up, and the summary takes its place."""

from msgspec.json import decode, encode

from app.ingress.stored import items
from app.ingress.stored.common import new_id
from app.ingress.stored.turn import Turn
from app.protocol.errors import ApiError, invalid

KEPT_BYTES = 64 << 10  # of the user's latest messages, which stay beside the summary


def summary_request(turn: Turn) -> bytes:
    """It extends the history and keeps the tools, so its prompt is already in the KV cache."""
    if not items.value_of(turn.fields, "model"):
        raise invalid("model", "Field required")
    if not turn.history:
        raise invalid("input", "there is nothing to compact")
    asked = [*turn.history, encode({"type": "compaction_trigger"})]
    return turn.body(input=items.joined(asked), stream=False)


def result(history: list[bytes], reply: bytes) -> bytes:
    response = decode(reply)
    summaries = [item for item in response["output"] if item["type"] == "compaction"]
    if response["status"] != "completed" or not summaries:
        raise ApiError(500, "The model did not finish a summary. The history is unchanged.")
    kept, room = [], KEPT_BYTES
    for item in reversed(history):
        head = items.head(item)
        is_instruction = head.role in ("system", "developer") or head.type == "additional_tools"
        if is_instruction or (head.role == "user" and len(item) <= room):
            kept.append(items.describe(new_id("msg_"), item))
            room -= 0 if is_instruction else len(item)
    return encode(
        {
            "id": response["id"],
            "object": "response.compaction",
            "created_at": response["created_at"],
            "output": [*kept[::-1], *summaries],
            "usage": response["usage"],
        }
    )
