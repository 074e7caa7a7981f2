"""What a Locust user sends next, in each of the two modes."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from app.cli.client.chat_reply import ChatReply
from app.protocol.conversation import Json
from app.sizing.traffic import AgentStep, StepKind
from loadtest.agents.history import History, one_shot_body
from loadtest.agents.session_names import Naming
from loadtest.inputs import workload


@dataclass(frozen=True)
class Outgoing:
    body: bytes
    pause_s: float = 0  # before it is sent
    headers: dict[str, str] = field(default_factory=dict)
    kind: StepKind = StepKind.TURN
    repeated_tokens: int = 0


class Behaviour(Protocol):
    retries_when_overloaded: bool

    def next_request(self) -> Outgoing: ...

    def used_call_ids(self) -> set[str]:
        """Returns the ids that a new tool call must not repeat."""

    def receive(self, turn: ChatReply) -> None:
        """Takes a turn that had no fault."""

    def start_over(self) -> None:
        """Follows a turn that had one."""


class ToolLoopAgent:
    """Sends the model's turn back with a result for each call, and never pauses."""

    retries_when_overloaded = False

    def __init__(self, fields: Json, *, history_tokens: int, turns: int) -> None:
        self._fields, self._history_tokens, self._turns = fields, history_tokens, turns
        self.start_over()

    def next_request(self) -> Outgoing:
        body = {"messages": self._conversation.messages} | self._fields
        return Outgoing(json.dumps(body).encode())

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


class TraceAgent:
    """Sends the steps of the traffic model, whatever the replies are."""

    retries_when_overloaded = True

    def __init__(self, fields: Json, steps: Iterator[AgentStep], naming: Naming) -> None:
        self._fields, self._steps, self._naming = fields, steps, naming
        self._name = uuid.uuid4().hex
        self._histories: dict[bool, History] = {}  # the main one, and the latest subagent's

    def next_request(self) -> Outgoing:
        step = next(self._steps)
        turn, is_subagent = step.turn, step.thread > 0
        if step.kind is StepKind.ONE_SHOT:
            return Outgoing(one_shot_body(self._fields, turn), turn.pause_s, kind=step.kind)
        session = f"{self._name}-{step.session}"
        headers, fields = self._naming(session, f"{session}-{step.thread}" if is_subagent else "")
        if step.opens_thread:
            # The text is not seeded, so that a second run finds nothing of the first in the cache.
            history = History(Random(), step.system_tokens, self._fields | fields)
            self._histories[is_subagent] = history
        history = self._histories[is_subagent]
        history = history if step.extends_thread else history.fork()
        history.advance(turn)
        return Outgoing(history.body(), turn.pause_s, headers, step.kind, turn.repeated_tokens)

    def used_call_ids(self) -> set[str]:
        return set()  # the model's calls never enter the history

    def receive(self, turn: ChatReply) -> None:
        pass

    def start_over(self) -> None:
        pass
