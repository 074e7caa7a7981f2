"""One request in the Engine: the engine core's events in, the Parser's items out."""

import asyncio
from collections.abc import Callable

from app.engine.core import Sequence
from app.protocol.errors import ApiError
from app.protocol.messages import EngineRequest
from app.protocol.progress import Wait
from app.protocol.stream import (
    Admitted,
    ChoiceEnded,
    FinishReason,
    FirstToken,
    Interrupted,
    Outcome,
    Step,
)
from app.transport.outbox import Sender


class Turn:
    """It is over when the Parser has ended every choice, or when the engine core gives up."""

    def __init__(
        self, request: EngineRequest, parser: Sender, on_first_token: Callable[["Turn"], None]
    ) -> None:
        self.sequences = [
            Sequence(request.context.id, choice, self) for choice in request.generation.choices
        ]
        for sequence in self.sequences:
            sequence.is_in_session = bool(request.ticket.session)
        self.mid_task = True  # until a choice ends in an answer, and no other in a tool call
        self._called_tool = False
        self.remote_prefill_s = 0.0
        self._parser, self._on_first_token = parser, on_first_token
        self._open = {sequence.choice.index: sequence for sequence in self.sequences}
        self._unwanted: list[Sequence] = []
        self._changed = asyncio.Event()
        self._error: ApiError | None = None
        self._prompt_tokens = request.generation.prompt_tokens
        self._announced = self._prefilled = False
        parser.on_choice_ended = self._choice_ended

    @property
    def generated_tokens(self) -> int:
        return sum(
            sequence.generated + len(sequence.choice.generated) for sequence in self.sequences
        )

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def admitted(self, prompt_tokens: int) -> None:
        """Takes vLLM's count, which can differ from the Renderer's for a prompt with images."""
        self._prompt_tokens = prompt_tokens

    async def wait_for_prefill(self) -> None:
        """Returns at the first token, or when the engine core gives up."""
        while self._open and not self._prefilled:
            self._changed.clear()
            await self._changed.wait()

    async def unwanted_sequences(self) -> list[Sequence]:
        """Waits until the Parser ends some choices, and returns them. Empty once all have ended."""
        while self._open and not self._unwanted:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        unwanted, self._unwanted = self._unwanted, []
        return unwanted

    def take_sequences(self) -> list[Sequence]:
        """Ends the turn. Its sequences refer to it, and that cycle would keep the prompt and its
        images in memory until the garbage collector's next full pass."""
        sequences, self.sequences, self._unwanted = self.sequences, [], []
        self._close()
        return sequences

    def flush(self) -> None:
        """Sends what the sequences have gained."""
        self._announce()
        for sequence in self._open.values():
            if sequence.tokens:
                self._send_step(sequence)

    def first_token(self, sequence: Sequence, cached_tokens: int, waits: dict[Wait, float]) -> None:
        self._announce()
        if not self._prefilled:
            self._prefilled = True
            self._changed.set()
            waits[Wait.PREFILL] = waits.get(Wait.PREFILL, 0.0) + self.remote_prefill_s
            self._parser.send(FirstToken(self._parser.stream, cached_tokens, waits))
            self._on_first_token(self)
        self._send_step(sequence)

    def finished(self, sequence: Sequence, reason: FinishReason) -> None:
        self._announce()
        self._send_step(sequence, reason)

    def interrupted(self, outcome: Outcome) -> None:
        if self._open:
            if self._prefilled:
                self.flush()
            self._parser.send(Interrupted(self._parser.stream, outcome))
            self._close()

    def failed(self, error: ApiError) -> None:
        self._error = error
        self._close()

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            self._parser.send(Admitted(self._parser.stream, self._prompt_tokens))

    def _send_step(self, sequence: Sequence, finish: FinishReason | None = None) -> None:
        self._parser.send(
            Step(
                stream=self._parser.stream,
                choice=sequence.choice.index,
                tokens=sequence.tokens,
                finish=finish,
                logprobs=sequence.logprobs or None,
                prompt_logprobs=sequence.prompt_logprobs or None,
            )
        )
        sequence.tokens, sequence.logprobs, sequence.prompt_logprobs = [], [], []

    def _choice_ended(self, item: ChoiceEnded) -> None:
        self.mid_task = self._called_tool = self._called_tool or item.called_tool
        if sequence := self._open.pop(item.choice, None):
            self._unwanted.append(sequence)
            self._changed.set()

    def _close(self) -> None:
        self._open.clear()
        self._changed.set()
