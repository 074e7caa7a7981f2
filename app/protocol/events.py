"""The events of a turn. A stream serializes each one; a whole reply gathers them in blocks."""

from enum import Enum
from typing import Literal

from msgspec import Struct


class State(Enum):
    """Where the model is in its turn. `kimi/formats.py` has the moves between these."""

    MESSAGE = "message"  # between elements
    REASONING = "reasoning"
    CONTENT = "content"
    TOOLS = "tools"  # between calls
    CALL_ID = "call_id"  # an id that names the function
    CALL = "call"  # between a call's elements
    JSON = "json"  # the arguments as one JSON text
    VALUE = "value"  # one argument
    ENDED = "ended"


class Kind(Enum):
    REASONING = "reasoning"
    TEXT = "text"
    CALL = "call"  # `text` is the tool's name
    ARGUMENTS = "arguments"  # a fragment of the latest call's JSON


class Event(Struct, gc=False):
    kind: Kind
    text: str
    call_id: str = ""


class Finish(Struct):
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None
    repetition: bool = False  # the turn was cut because it was repeating itself


class Usage(Struct):
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0


class Logprob(Struct):
    token: bytes
    value: float
    top: list["Logprob"] = []
    scored: bool = True  # a prompt's first token has no probability


class Block(Struct):
    """A run of reasoning or of text, or one call."""

    kind: Kind
    pieces: list[str]
    name: str = ""
    call_id: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def fold(blocks: list[Block], event: Event) -> bool:
    """Adds an event to the reply so far, and tells whether it opened a block."""
    if event.kind is Kind.CALL:
        blocks.append(Block(Kind.CALL, [], event.text, event.call_id))
    elif event.kind is Kind.ARGUMENTS or (blocks and blocks[-1].kind is event.kind):
        blocks[-1].pieces.append(event.text)
        return False
    else:
        blocks.append(Block(event.kind, [event.text]))
    return True
