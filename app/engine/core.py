"""What the Engine needs of vLLM's engine core. `vllm/client.py` implements it."""

import itertools
from typing import Protocol

from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.messages import Choice, EngineInfo, Generation
from app.protocol.progress import Wait
from app.protocol.stream import FinishReason, Outcome, TokenLogprobs

_attempts = itertools.count()  # vLLM needs a new id when a request comes back to it


class Listener(Protocol):
    """Hears at once of the events that should not wait for the next batch of tokens."""

    def first_token(
        self, sequence: "Sequence", cached_tokens: int, waits: dict[Wait, float]
    ) -> None: ...

    def finished(self, sequence: "Sequence", reason: FinishReason) -> None: ...

    def interrupted(self, outcome: Outcome) -> None: ...

    def failed(self, error: ApiError) -> None: ...


class Sequence:
    """One choice in the engine core, which appends to `tokens` and `logprobs` at every step."""

    def __init__(self, request_id: str, choice: Choice, listener: Listener) -> None:
        self.id = f"{request_id}-{next(_attempts)}"
        self.choice, self.listener = choice, listener
        self.tokens: list[int] = []  # not yet sent to the Parser
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.generated = 0
        self.is_in_session = False  # its blocks are then kept in the host tier before others
        # For vLLM's KV connector. A remote prefill ends with those by which its blocks are fetched.
        self.kv_transfer_params: Json | None = None
        self.transferred_tokens = 0  # known from its first token


class SchedulerLoad(Protocol):
    @property
    def running(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    @property
    def kv_cache_usage(self) -> float: ...


class EngineCore(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def load(self) -> SchedulerLoad: ...

    @property
    def failure(self) -> str:
        """Why the core is dead. Empty while it works."""

    async def add(self, generation: Generation, sequences: list[Sequence], order: int) -> int:
        """Starts the sequences, and returns the prompt's length. vLLM's queue takes the lowest
        `order` first. Raises `ApiError` for a request that vLLM refuses."""

    async def abort(self, sequences: list[Sequence]) -> None:
        """Does nothing for a sequence that has ended."""

    async def release(self, kv_transfer_params: Json) -> None:
        """Has a Prefill replica free the blocks that no sequence will fetch."""
