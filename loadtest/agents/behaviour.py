"""What a Locust user sends next, in each of the two modes."""

import itertools
import json
from collections.abc import Iterator
from random import Random
from typing import Protocol

from app.cli.client.chat_reply import ChatReply
from app.protocol.conversation import Json
from app.sizing.traces import StartingPoints, Trace
from loadtest.agents.history import History
from loadtest.inputs import workload

_PAUSE_BETWEEN_CONVERSATIONS_S = 10


class Behaviour(Protocol):
    retries_when_overloaded: bool

    def next_request(self) -> tuple[float, bytes]:
        """Returns the seconds to pause, and the body to send after that."""

    def used_call_ids(self) -> set[str]:
        """Returns the ids that a new tool call must not repeat."""

    def receive(self, turn: ChatReply) -> None:
        """Takes a turn that had no fault."""

    def start_over(self) -> None:
        """Drops the conversation after a fault."""


class ToolLoopAgent:
    """Sends the model's turn back with a result for each call, and never pauses."""

    retries_when_overloaded = False

    def __init__(self, fields: Json, *, history_tokens: int, turns: int) -> None:
        self._fields, self._history_tokens, self._turns = fields, history_tokens, turns
        self.start_over()

    def next_request(self) -> tuple[float, bytes]:
        return 0, json.dumps({"messages": self._conversation.messages} | self._fields).encode()

    def used_call_ids(self) -> set[str]:
        return self._conversation.used_ids

    def receive(self, turn: ChatReply) -> None:
        self._conversation.add(turn)
        self._turns_left -= 1
        if not self._turns_left:
            self.start_over()

    def start_over(self) -> None:
        self._conversation = workload.AgentConversation(Random(), self._history_tokens)
        self._turns_left = self._turns


class TracePool:
    """Hands out traces. With one seed, the nth agent of every run replays the same ones."""

    def __init__(self, traces: list[Trace], seed: str) -> None:
        self.traces = traces
        self._starting_points = StartingPoints(traces, Random(seed))
        self._seeds = (f"{seed}/{number}" for number in itertools.count())

    def next_agent(self) -> tuple[Random, Trace, int]:
        """Returns the agent's choice of later traces, its first trace, and its first turn."""
        return Random(next(self._seeds)), *self._starting_points.next()


class TraceAgent:
    """Replays the sizes and pauses of one trace after another."""

    retries_when_overloaded = True

    def __init__(self, fields: Json, pool: TracePool, *, max_pause_s: float) -> None:
        self._fields, self._traces, self._max_pause_s = fields, pool.traces, max_pause_s
        self._rng, trace, first_turn = pool.next_agent()
        self._requests = self._replay(trace, first_turn, first_pause_s=0)

    def next_request(self) -> tuple[float, bytes]:
        while (request := next(self._requests, None)) is None:
            self.start_over()
        return request

    def used_call_ids(self) -> set[str]:
        return set()  # the model's calls never enter the history

    def receive(self, turn: ChatReply) -> None:
        pass

    def start_over(self) -> None:
        trace = self._rng.choice(self._traces)
        self._requests = self._replay(trace, 0, _PAUSE_BETWEEN_CONVERSATIONS_S)

    def _replay(
        self, trace: Trace, first_turn: int, first_pause_s: float
    ) -> Iterator[tuple[float, bytes]]:
        # The text is not seeded, so that a second run finds nothing of the first in the cache.
        history = History(Random(), trace.system_tokens, self._fields)
        for index, turn in enumerate(trace.turns):
            history.advance(turn)
            if index >= first_turn:
                pause_s = turn.pause_s if index > first_turn else first_pause_s
                yield min(pause_s, self._max_pause_s), history.body()
