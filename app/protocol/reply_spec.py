"""What the Renderer tells the Parser about a request."""

from msgspec import Struct

from app.kimi.formats import State
from app.protocol.conversation import Json


class ReplySpec(Struct):
    """How to parse the generated tokens, and how to serialize the reply."""

    id: str
    api: str
    model: str
    created: int
    stream: bool
    n: int
    options: Json
    start: State
    tools: bytes  # JSON: each tool's parameters, by name
    max_calls: int | None
    history_ids: list[str]
    stop: list[str]
    uncounted_tokens: int
