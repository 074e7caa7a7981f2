"""What agents got from a server, be it a live one or a simulated one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from app.sizing.traffic import StepKind

SERVED_TOKENS_PER_S = 30
FIRST_TOKEN_LIMIT_S = 10
LEFT_OUT_S = 120  # longer than a few cold prompts in a row take
MAX_FAILED_SHARE = 0.01
_TIMED_TOKENS = 16  # a shorter reply says little about the speed


class TurnRecord(msgspec.Struct, omit_defaults=True):
    """Times are in seconds, and infinite for what has not happened yet."""

    agent: str
    number: int
    sent: float
    first_token: float = math.inf
    ended: float = math.inf
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    retries: int = 0  # after a 429
    fault: str = ""
    gaps: list[float] = []  # between the events that carried output
    kind: StepKind = StepKind.TURN
    repeated_tokens: int = 0  # of the prompt, those that an earlier request had too


@dataclass(frozen=True)
class Service:
    agents: int
    turns: int
    failed_turns: int
    turns_per_minute: float
    tokens_per_s_p50: float
    tokens_per_s_p10: float
    first_token_p50_s: float
    first_token_p90_s: float
    hit_rate: float  # the share of prompt tokens that were cached
    repeated_prefill: float  # the share of prefilled tokens that had been prefilled before
    agents_left_out: int  # those that were refused, or waited for over `LEFT_OUT_S`

    def is_served(self, tokens_per_s: float = SERVED_TOKENS_PER_S) -> bool:
        """An agent that is kept waiting sends few turns, so it barely moves a percentile of turns.
        That is why nobody may be left out."""
        return (
            self.tokens_per_s_p50 >= tokens_per_s
            and self.first_token_p90_s <= FIRST_TOKEN_LIMIT_S
            and not self.agents_left_out
            and self.failed_turns <= MAX_FAILED_SHARE * self.turns
        )


def summarize(
    records: Sequence[TurnRecord], *, agents: int, start: float, end: float, speed: float = 1
) -> Service:
    """Summarizes the agents' requests from `start` to `end`, on the clock of a server that runs
    `speed` times as fast as the records' times. One without a token counts with its wait so far."""
    records = [record for record in records if record.kind is not StepKind.ONE_SHOT]
    ended = [record for record in records if start <= record.ended < end]
    finished = [record for record in ended if not record.fault]
    waits = [
        (record, (min(record.first_token, record.ended, end) - record.sent) * speed)
        for record in records
        if record.sent < end and min(record.first_token, record.ended) >= start
    ]
    speeds = [
        (record.output_tokens - 1) / (record.ended - record.first_token) / speed
        for record in finished
        if record.output_tokens >= _TIMED_TOKENS and record.ended > record.first_token
    ]
    prompt, cached = (
        sum(getattr(r, f"{n}_tokens") for r in finished) for n in ("prompt", "cached")
    )
    # Hits come in whole blocks, so the end of a repeated prefix is always computed again.
    lost = (record.repeated_tokens - record.cached_tokens for record in finished)
    return Service(
        agents=agents,
        turns=len(finished),
        failed_turns=len(ended) - len(finished),
        turns_per_minute=60 * len(finished) / ((end - start) * speed),
        tokens_per_s_p50=percentile(speeds, 50),
        tokens_per_s_p10=percentile(speeds, 10),
        first_token_p50_s=percentile((wait for _, wait in waits), 50),
        first_token_p90_s=percentile((wait for _, wait in waits), 90),
        hit_rate=cached / max(1, prompt),
        repeated_prefill=sum(tokens for tokens in lost if tokens > 1_024) / max(1, prompt - cached),
        agents_left_out=len({r.agent for r, wait in waits if r.retries or wait > LEFT_OUT_S}),
    )


def percentile(values: Iterable[float], rank: float) -> float:
    """Zero if there are no values."""
    ordered = sorted(values) or [0.0]
    return ordered[math.ceil(rank / 100 * len(ordered)) - 1]
