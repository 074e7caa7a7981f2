"""The log of turns that Locust writes, and the figures for a window of it."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import msgspec

FIRST_TOKEN_LIMIT_S = 10
MAX_LEFT_OUT_SHARE = 0.1
MAX_FAILED_SHARE = 0.01


class TurnRecord(msgspec.Struct, omit_defaults=True):
    """Logged when the turn is sent, at its first token, and at its end, so that the log also shows
    the turns that are still waiting. Times are Unix seconds."""

    agent: str
    number: int
    sent: float
    first_token: float = math.inf
    ended: float = math.inf
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    retries: int = 0
    fault: str = ""
    gaps: list[float] = []  # between the events that carried output


class TurnLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, record: TurnRecord) -> None:
        with self._path.open("ab", buffering=0) as file:  # one write, so processes can share it
            file.write(msgspec.json.encode(record) + b"\n")

    def read(self) -> list[TurnRecord]:
        """Returns the latest state of each turn."""
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        records = (msgspec.json.decode(line, type=TurnRecord) for line in lines)
        return list({(record.agent, record.number): record for record in records}.values())


@dataclass(frozen=True)
class Service:
    """What a number of agents got from a server. Times are in seconds on the server's clock."""

    agents: int
    turns: int
    failed_turns: int
    turns_per_minute: float
    hit_rate: float  # the share of prompt tokens that were cached
    first_token_p50_s: float
    first_token_p90_s: float
    agents_left_out: float  # on average, how many had been waiting for longer than the limit
    long_waits: int  # over the limit, including those that had not ended
    long_wait_p50_s: float
    long_wait_max_s: float
    still_waiting: int  # of the long waits, those that had not ended
    token_gap_p99_s: float = 0.0

    @property
    def served(self) -> bool:
        """An agent that is kept waiting sends few turns, so it barely moves a percentile of turns.
        The limit therefore also applies to nine agents in ten."""
        return (
            self.turns > 0
            and self.first_token_p90_s <= FIRST_TOKEN_LIMIT_S
            and self.agents_left_out <= MAX_LEFT_OUT_SHARE * self.agents
            and self.failed_turns <= MAX_FAILED_SHARE * self.turns
        )


def summarize(
    records: list[TurnRecord], *, agents: int, start: float, end: float, speed: float
) -> Service:
    """Summarizes the window from `start` to `end`, on a server that runs `speed` times as fast as
    real time. A turn that has no token by `end` counts with its wait so far."""
    ended = [record for record in records if start <= record.ended < end]
    finished = [record for record in ended if not record.fault]
    spans = [
        (record.sent, min(record.first_token, record.ended, end))
        for record in records
        if record.sent < end and min(record.first_token, record.ended) >= start
    ]
    waits = sorted((stop - sent) * speed for sent, stop in spans) or [0.0]
    limit = FIRST_TOKEN_LIMIT_S / speed
    late = [(sent, stop) for sent, stop in spans if stop - sent > limit]
    long_waits = [(stop - sent) * speed for sent, stop in late] or [0.0]
    prompt_tokens = sum(record.prompt_tokens for record in finished)
    return Service(
        agents=agents,
        turns=len(finished),
        failed_turns=len(ended) - len(finished),
        turns_per_minute=60 * len(finished) / ((end - start) * speed),
        hit_rate=sum(record.cached_tokens for record in finished) / max(1, prompt_tokens),
        first_token_p50_s=statistics.median(waits),
        first_token_p90_s=waits[math.ceil(0.9 * len(waits)) - 1],
        agents_left_out=sum(stop - max(start, sent + limit) for sent, stop in late) / (end - start),
        long_waits=len(late),
        long_wait_p50_s=statistics.median(long_waits),
        long_wait_max_s=max(long_waits),
        still_waiting=sum(stop == end for _, stop in late),
        token_gap_p99_s=_token_gap_p99(finished) * speed,
    )


def _token_gap_p99(records: list[TurnRecord]) -> float:
    """An event can carry several tokens, of which all but the first have a gap of zero."""
    longest_first = sorted((gap for record in records for gap in record.gaps), reverse=True)
    rank = sum(record.output_tokens for record in records) // 100
    return longest_first[rank] if rank < len(longest_first) else 0.0
