"""What agents send, as sizes and pauses. Locust and the simulation both follow it.

A trace is one chain of turns, but a real agent is a tree. Mixed traffic adds the branches, and
requests from other keys that belong to no session. Their rates are guesses.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from random import Random

from app.sizing.traces import (
    GROWTH_TOKENS,
    MAX_CONTEXT_TOKENS,
    OUTPUT_TOKENS,
    StartingPoints,
    Trace,
    TraceTurn,
    draw,
)

PAUSE_BETWEEN_SESSIONS_S = 10
FORK_SHARE = 0.5  # of answers, which a side question follows: a title, a recap or a suggestion
SUBAGENT_SHARE = 0.02  # of tool calls
SUBAGENT_TURNS = (4, 20)
SUMMARY_TOKENS = 2_000
ONE_SHOT_PERIOD_S = 10
ONE_SHOT_TOKENS = (1_000, 15_000)
_COMPACTED_SHARE = 0.6  # a prompt that shrinks below this share of the last one was compacted


class StepKind(StrEnum):
    TURN = "turn"
    FORK = "fork"  # it adds to the main conversation's last prompt, and is then dropped
    COMPACTION = "compaction"  # the same, to ask for the summary that the next turn starts from
    SUBAGENT = "subagent"
    ONE_SHOT = "one-shot"


@dataclass(frozen=True)
class AgentStep:
    """One request. Its turn's `repeated_tokens` are of the last prompt of the same `thread`."""

    kind: StepKind
    turn: TraceTurn
    session: int = 0  # numbered for each agent; 0 for a one-shot request
    thread: int = 0  # 0 is the main conversation, and each subagent has another
    opens_thread: bool = False
    system_tokens: int = 0

    @property
    def extends_thread(self) -> bool:
        return self.kind in (StepKind.TURN, StepKind.SUBAGENT)


class Traffic:
    """With one seed, the nth agent of every run sends the same steps."""

    def __init__(self, traces: list[Trace], seed: str, max_pause_s: float, mixed: bool) -> None:
        self._traces, self._seed, self._max_pause_s, self.mixed = traces, seed, max_pause_s, mixed
        self._starting_points, self._numbers = (
            StartingPoints(traces, Random(seed)),
            itertools.count(),
        )

    def new_agent(self) -> Iterator[AgentStep]:
        """One session after another, without end. The first is joined in its middle."""
        return self._agent(next(self._numbers), *self._starting_points.next())

    def new_one_shot_client(self, number: int = 0) -> Iterator[AgentStep]:
        rng = Random(f"{self._seed}/one-shot/{number}")
        while True:
            pause_s = rng.expovariate(1 / ONE_SHOT_PERIOD_S)
            turn = TraceTurn(rng.randint(*ONE_SHOT_TOKENS), 0, rng.randint(40, 200), pause_s, False)
            yield AgentStep(StepKind.ONE_SHOT, turn, opens_thread=True)

    def _agent(self, number: int, trace: Trace, start: int) -> Iterator[AgentStep]:
        choices, branches = (Random(f"{self._seed}/{number}/{use}") for use in range(2))
        threads, pause_s = itertools.count(1), 0.0
        for session in itertools.count(1):
            first = trace.turns[start]
            turn = TraceTurn(
                first.prompt_tokens, 0, first.output_tokens, pause_s, first.ends_in_call
            )
            step = AgentStep(StepKind.TURN, turn, session, 0, True, trace.system_tokens)
            yield step
            for turn in trace.turns[start + 1 :]:
                if self.mixed:
                    yield from self._branches(step, turn, next(threads), branches)
                step = replace(step, turn=self._with_pause_cut(turn), opens_thread=False)
                yield step
            trace, start = choices.choice(self._traces), 0
            pause_s = min(PAUSE_BETWEEN_SESSIONS_S, self._max_pause_s)

    def _branches(
        self, last: AgentStep, following: TraceTurn, thread: int, rng: Random
    ) -> Iterator[AgentStep]:
        """What comes between two turns of the main conversation."""
        tokens = last.turn.prompt_tokens

        def aside(kind: StepKind, output_tokens: int) -> AgentStep:
            prompt_tokens = min(tokens + 300, MAX_CONTEXT_TOKENS - output_tokens)
            turn = TraceTurn(
                prompt_tokens, min(tokens, prompt_tokens - 300), output_tokens, 0, False
            )
            return replace(last, kind=kind, turn=turn, opens_thread=False)

        if following.prompt_tokens < _COMPACTED_SHARE * tokens:
            yield aside(StepKind.COMPACTION, SUMMARY_TOKENS)
        elif not last.turn.ends_in_call and rng.random() < FORK_SHARE:
            yield aside(StepKind.FORK, 60)
        elif last.turn.ends_in_call and rng.random() < SUBAGENT_SHARE:
            repeated, prompt = 0, last.system_tokens + 2_000
            for left in reversed(range(rng.randint(*SUBAGENT_TURNS))):
                output, pause_s = draw(rng, OUTPUT_TOKENS), rng.uniform(0, 5)
                turn = self._with_pause_cut(TraceTurn(prompt, repeated, output, pause_s, left > 0))
                yield replace(
                    last,
                    kind=StepKind.SUBAGENT,
                    turn=turn,
                    thread=thread,
                    opens_thread=not repeated,
                )
                repeated, prompt = prompt, prompt + draw(rng, GROWTH_TOKENS)

    def _with_pause_cut(self, turn: TraceTurn) -> TraceTurn:
        pause_s = min(turn.pause_s, self._max_pause_s)
        tokens = turn.prompt_tokens, turn.repeated_tokens, turn.output_tokens
        return TraceTurn(*tokens, pause_s, turn.ends_in_call)
