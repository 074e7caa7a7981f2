"""The items of a token stream: what a callee sends its caller while their handle call is open.

docs/architecture.md shows their order. `stream` is the caller's number for the call.
"""

from enum import Enum
from typing import Literal

from msgspec import Struct

from app.protocol.conversation import Json
from app.protocol.events import Usage
from app.protocol.messages import Failure
from app.protocol.progress import Wait

FinishReason = Literal["stop", "length", "repetition"]
TokenLogprobs = tuple[list[int], list[float]]  # the sampled token, then the most likely ones


class Outcome(Enum):
    """How one attempt on one replica ended, unless it ended in an error for the client."""

    DONE = "done"
    FULL = "full"  # the Engine's batch and queue are full
    NO_PLACE = "no_place"  # its session does not live on that Engine, or no longer
    SESSION_TOO_LARGE = "session_too_large"  # to take in one more conversation
    UNAVAILABLE = "unavailable"  # its engine core is dead, or it serves another family
    UNRESPONSIVE = "unresponsive"  # the replica answers nothing, and another has not been tried
    IMAGE_EVICTED = "image_evicted"  # vLLM's image cache missed; a second attempt sends the image
    CORE_DIED = "core_died"  # the engine core died while it had the request
    LOST = "lost"  # the replica died, or the connection to it broke
    NO_REPLICA = "no_replica"  # none took the call in time


class Address(Struct):
    """Where a callee sends one stream's items."""

    host: str
    port: int
    secret: bytes
    stream: int


class Item(Struct, array_like=True, omit_defaults=True, gc=False):
    stream: int


class Waiting(Item, tag=0):
    """Parser to Ingress: the request waits for a place in the KV cache, or for an Engine."""


class Admitted(Item, tag=1):
    """vLLM has the request."""

    prompt_tokens: int


class FirstToken(Item, tag=2):
    """The prefill is done. Sent once for a request, just before its first `Step`."""

    cached_tokens: int
    waits: dict[Wait, float] = {}  # seconds


class Step(Item, tag=3):
    """Engine to Parser: the tokens that one choice has gained since its last step."""

    choice: int
    tokens: list[int]
    finish: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # for each prompt token but the first


class Interrupted(Item, tag=4):
    """The attempt is over, and another may succeed."""

    outcome: Outcome


class Failed(Item, tag=5):
    """The request ends with an error for the client."""

    failure: Failure


class ReplyChunk(Item, tag=6):
    """Parser to Ingress: bytes for the client, and the journal entry that produced them."""

    data: bytes
    entry: bytes
    completion_tokens: int  # so far
    reasoning_tokens: int


class Resuming(Item, tag=7):
    """Parser to Ingress: the request is on its way to another Engine."""

    engine_lost: bool  # otherwise this Parser has just taken over from a lost one


class Completed(Item, tag=8):
    """Parser to Ingress: the reply is whole."""

    usage: Usage
    calls: list[tuple[str, str]]  # each tool call's outcome, and the reason for it
    finishes: list[str]  # how each choice ended


class ChoiceEnded(Item, tag=9):
    """The only item that a caller sends: it needs no more of a choice."""

    choice: int
    called_tool: bool  # if so, its session is in the middle of a task


class Prefilled(Item, tag=10):
    """Prefill to Engine: the prompt's KV cache is ready to be fetched."""

    kv_transfer_params: Json


EngineEvent = Admitted | FirstToken | Step
JournalEvent = Waiting | EngineEvent  # what a reply is built from; `Waiting` opens it early
ToParser = EngineEvent | Interrupted | Failed
ToEngine = Admitted | Prefilled | Interrupted | Failed
ToIngress = (
    Waiting | Admitted | FirstToken | ReplyChunk | Resuming | Completed | Interrupted | Failed
)
