"""/v1/responses/compact: the model sums a history up, and the summary takes its place."""

from msgspec.json import decode, encode

from app.api.responses.reasoning import pack_reasoning
from app.ingress.stored import items
from app.ingress.stored.common import new_id
from app.ingress.stored.turn import Turn
from app.protocol.errors import ApiError, invalid

KEPT_BYTES = 64 << 10  # of the user's latest messages, which stay beside the summary
INSTRUCTION = (
    "Stop here, and call no tool. The conversation so far will be replaced by a summary that you "
    "write now, and you will continue from that alone. State the user's goals and constraints, "
    "what has been done and learned, the exact names, paths and figures that still matter, and "
    "what remains to be done. Reply with only the summary."
)


def summary_request(turn: Turn) -> bytes:
    """It extends the history and keeps the tools, so its prompt is already in the KV cache."""
    if not items.value_of(turn.fields, "model"):
        raise invalid("model", "Field required")
    if not turn.history:
        raise invalid("input", "there is nothing to compact")
    asked = [*turn.history, encode({"role": "user", "content": INSTRUCTION})]
    return turn.body(input=items.joined(asked), stream=False, tool_choice="none", text=None)


def result(history: list[bytes], reply: bytes) -> bytes:
    response = decode(reply)
    messages = (item for item in response["output"] if item["type"] == "message")
    summary = "".join(part["text"] for message in messages for part in message["content"])
    if response["status"] != "completed" or not summary.strip():
        raise ApiError(500, "The model did not finish a summary. The history is unchanged.")
    kept, room = [], KEPT_BYTES
    for item in reversed(history):
        head = items.head(item)
        is_instruction = head.role in ("system", "developer") or head.type == "additional_tools"
        if is_instruction or (head.role == "user" and len(item) <= room):
            kept.append(items.describe(new_id("msg_"), item))
            room -= 0 if is_instruction else len(item)
    compaction = {
        "type": "compaction",
        "id": new_id("cmp_"),
        "encrypted_content": pack_reasoning(summary),
    }
    return encode(
        {
            "id": response["id"],
            "object": "response.compaction",
            "created_at": response["created_at"],
            "output": [*kept[::-1], compaction],
            "usage": response["usage"],
        }
    )
