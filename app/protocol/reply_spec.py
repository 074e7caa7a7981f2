"""What the Renderer tells the Parser about a request."""

from msgspec import Struct

from app.protocol.conversation import ReplyOptions, Sampling
from app.protocol.events import State


class ReplySpec(Struct):
    """How to parse the generated tokens, and how to serialize the reply."""

    id: str
    api: str
    model: str
    created: int
    stream: bool
    n: int
    options: ReplyOptions
    sampling: Sampling
    start: State
    tools: bytes  # JSON: each tool's parameters, by name
    max_calls: int | None  # None for any number
    history_ids: list[str]  # to avoid, if the model's own call ids are returned
    stop: list[str]
    uncounted_tokens: int  # the prompt's tokens that usage leaves out
    ignore_eos: bool = False
    min_tokens: int = 0
    echoed_prompt: bytes = b""  # 32-bit token ids
    answer: bytes = b""  # JSON: the answer's schema, under the name ANSWER
    strict: list[str] = []  # the tools, and the ANSWER, that may never be delivered invalid
    spares_repetitive_calls: bool = False  # true unless the request has its own repetition guard
