"""What the Ingress knows of a request so far. It is current at every moment, so a request that
fails or is abandoned is accounted for like one that completes."""

from enum import Enum, StrEnum

from msgspec import Struct, field

from app.protocol.events import Usage


class Wait(StrEnum):
    """The parts of the time to first token that are spent in an Engine."""

    ADMISSION = "admission"  # for a place in the KV cache
    GRAMMAR = "grammar"  # for the grammar to be built
    QUEUE = "queue"  # in vLLM's queue
    PREFILL = "prefill"


class Phase(Enum):
    NEW = "new"  # no Engine has it yet
    WAITING = "waiting"  # for a place in the KV cache, or for an Engine after losing one
    PREFILLING = "prefilling"  # vLLM has it, and `usage.prompt` is known
    DECODING = "decoding"  # `usage.cached` and `waits` are known
    COMPLETE = "complete"  # `calls` and `finishes` are known


class Progress(Struct):
    phase: Phase = Phase.NEW
    usage: Usage = field(default_factory=Usage)
    waits: dict[Wait, float] = {}  # seconds
    failovers: list[str] = []  # the stage of each replica that was lost under the request
    calls: list[tuple[str, str]] = []  # each tool call's outcome, and the reason for it
    finishes: list[str] = []  # how each choice ended
