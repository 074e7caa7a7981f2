"""Keeping a strict call or answer from the client until it is known to be valid.

This works on tokens, ahead of the reply and its journal. Those see only what was released, so a
value that fails leaves no trace in them, and is sampled again from the tokens before it.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from app.kimi.output.lexer import TokenReader
from app.protocol.events import Block, Event, Kind, fold
from app.protocol.grammar import ANSWER
from app.protocol.stream import Step


class Value(NamedTuple):
    name: str  # a tool's, or ANSWER
    text: str


class Holdback:
    """One choice's tokens. A value in `streamed` is released as it comes, but for its end."""

    def __init__(
        self,
        parser: TokenReader,
        strict: Collection[str],
        streamed: Collection[str],
        released: Sequence[int],
    ) -> None:
        self.parser, self._strict, self._streamed = parser, strict, streamed
        self.unchecked: deque[Value] = deque()  # nothing moves until these are taken
        self._unread: deque[Step] = deque()
        self._held: list[Step] = []
        self._blocks: list[Block] = []
        self._calls: list[Block] = []
        self._closed_calls, self._answer_is_open = 0, ANSWER in strict
        self._note(parser.feed(released))
        self.unchecked.clear()

    @property
    def tokens(self) -> list[int]:
        """Those that have come, and are not released."""
        return [token for step in (*self._held, *self._unread) for token in step.tokens]

    def push(self, step: Step) -> None:
        for place, token in enumerate(step.tokens):
            logprobs = step.logprobs and step.logprobs[place : place + 1]
            self._unread.append(Step(step.stream, step.choice, [token], logprobs=logprobs))
        if step.finish:
            self._unread.append(Step(step.stream, step.choice, [], step.finish))

    def release(self) -> Step | None:
        """Reads on, up to the end of the next strict value, and returns what the client may see."""
        released: list[Step] = []
        while not self.unchecked:
            if not self._is_inside_held_value():
                released += self._held
                self._held = []
            if self.parser.done or not self._unread:
                break
            self._read(self._unread.popleft())
        if not released:
            return None
        last, tokens = released[-1], [token for step in released for token in step.tokens]
        logprobs = [row for step in released for row in step.logprobs or ()]
        return Step(last.stream, last.choice, tokens, last.finish, logprobs or None)

    def _read(self, step: Step) -> None:
        self._held.append(step)
        events, cut = self.parser.feed(step.tokens), step.finish in ("length", "repetition")
        if self.parser.done or step.finish:
            events += self.parser.finish(cut)[0]
        self._note(events, cut)

    def _note(self, events: list[Event], cut: bool = False) -> None:
        """A value that the token limit has cut is not checked: the finish reason says so."""
        for event in events:
            if fold(self._blocks, event) and event.kind is Kind.CALL:
                self._calls.append(self._blocks[-1])
        values = []
        if self._answer_is_open and (self._calls or self.parser.done):
            self._answer_is_open = False
            if self.parser.has_text or not self._calls:
                text = "".join(block.text for block in self._blocks if block.kind is Kind.TEXT)
                values.append(Value(ANSWER, text))
        closed = self._calls[self._closed_calls : len(self.parser.outcomes)]
        self._closed_calls += len(closed)
        values += [Value(call.name, call.text) for call in closed if call.name in self._strict]
        if not cut:
            self.unchecked += values

    def _is_inside_held_value(self) -> bool:
        if len(self._calls) > self._closed_calls:
            name = self._calls[-1].name
            return name in self._strict and name not in self._streamed
        return self._answer_is_open and self.parser.has_text and ANSWER not in self._streamed
