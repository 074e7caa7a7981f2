"""The sizes and pauses of coding agents' conversations, read from a file or generated.

A trace file has one JSON object per line, `{"shared": tokens, "turns": [turn, ...]}`. `shared` is
the size of the system prompt and tools, and a turn is a list of `TraceTurn`'s fields.
"""

import bisect
import math
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec

from app.protocol.errors import ConfigError

BUILT_IN = "built-in"
MAX_CONTEXT_TOKENS = 262_000

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Flag = bool | Annotated[int, msgspec.Meta(ge=0, le=1)]  # as an int, it also takes NumPy's 1.0


class TraceTurn(msgspec.Struct, array_like=True):
    prompt_tokens: _Count
    repeated_tokens: _Count  # the prefix that the previous turn's prompt also had
    output_tokens: _Count
    pause_s: Annotated[float, msgspec.Meta(ge=0)]  # before this turn
    ends_in_call: _Flag


class Trace(msgspec.Struct):
    system_tokens: _Count = msgspec.field(name="shared")
    turns: Annotated[list[TraceTurn], msgspec.Meta(min_length=1)]


def load_traces(source: str) -> list[Trace]:
    """Reads the file at `source`, or generates traces if it is `BUILT_IN`."""
    if source == BUILT_IN:
        rng = Random(0)
        return [_generate(rng) for _ in range(400)]
    try:
        lines = Path(source).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read the trace file {source}: {error}") from None
    traces = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                traces.append(msgspec.json.decode(line, type=Trace, strict=False))
            except msgspec.DecodeError as error:
                raise ConfigError(f"{source}, line {number}: {error}") from None
    if not traces:
        raise ConfigError(f"the trace file {source} has no conversations")
    return traces


class StartingPoints:
    """Where agents join their first conversation.

    A run is shorter than most conversations, so agents that all began at a first turn would have
    unusually short prompts. They begin anywhere instead. The picks are spread evenly over the
    prompt sizes, so that even the first few agents are a fair sample.
    """

    _GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

    def __init__(self, traces: Sequence[Trace], rng: Random) -> None:
        self._turns = [(trace, index) for trace in traces for index in range(len(trace.turns))]
        self._turns.sort(key=lambda pair: pair[0].turns[pair[1]].prompt_tokens)
        self._quantile = rng.random()

    def next(self) -> tuple[Trace, int]:
        """Returns a trace and the index of a turn in it."""
        self._quantile = (self._quantile + self._GOLDEN_RATIO) % 1
        return self._turns[int(self._quantile * len(self._turns))]


# The generator draws from these percentiles of 319 Claude Code conversations (23,654 turns), taken
# from the anonymized traces that WEKA published in github.com/callanjfox/kv-cache-tester.
_PERCENTILES = (0, 10, 25, 50, 75, 90, 97, 99, 100)
_SYSTEM_TOKENS = (4_200, 11_400, 13_000, 15_200, 15_500, 16_000, 17_600, 21_100, 21_900)
_OPENING_TOKENS = (140, 790, 3_500, 5_600, 71_000, 112_000, 197_000, 238_000, 242_000)
_TURNS = (3, 9, 21, 52, 102, 156, 281, 349, 481)
GROWTH_TOKENS = (60, 187, 325, 639, 1_480, 3_300, 7_770, 14_400, 51_000)
OUTPUT_TOKENS = (16, 104, 136, 213, 422, 886, 2_150, 3_600, 8_570)
_PAUSE_AFTER_CALL_S = (1, 4, 5, 8, 20, 79, 305, 610, 3_050)
_PAUSE_AFTER_ANSWER_S = (1, 13, 34, 128, 450, 1_760, 5_050, 13_700, 48_500)
# In a few turns the client rewrites its history: it compacts it, or changes its system prompt.
_KEPT_TOKENS = (64, 3_050, 11_800, 14_900, 15_700, 16_500, 72_800, 140_000, 153_000)
_REWRITTEN_TOKENS = (9_400, 27_300, 39_100, 70_900, 120_000, 152_000, 236_000, 256_000, 258_000)
_REWRITE_SHARE, _CALL_SHARE = 0.02, 0.86


def draw(rng: Random, values: Sequence[int]) -> int:
    """Samples a distribution given at `_PERCENTILES`, interpolating on a logarithmic scale."""
    percentile = 100 * rng.random()
    high = bisect.bisect_right(_PERCENTILES, percentile)
    low = high - 1
    fraction = (percentile - _PERCENTILES[low]) / (_PERCENTILES[high] - _PERCENTILES[low])
    return round(values[low] * (values[high] / values[low]) ** fraction)


def _generate(rng: Random) -> Trace:
    system_tokens = draw(rng, _SYSTEM_TOKENS)
    prompt, repeated, pause_s = system_tokens + draw(rng, _OPENING_TOKENS), 0, 0
    turns = []
    for _ in range(draw(rng, _TURNS)):
        output, ends_in_call = draw(rng, OUTPUT_TOKENS), rng.random() < _CALL_SHARE
        prompt = min(prompt, MAX_CONTEXT_TOKENS - output)
        turns.append(TraceTurn(prompt, min(repeated, prompt), output, pause_s, ends_in_call))
        pause_s = draw(rng, _PAUSE_AFTER_CALL_S if ends_in_call else _PAUSE_AFTER_ANSWER_S)
        repeated, prompt = prompt, prompt + draw(rng, GROWTH_TOKENS)
        if rng.random() < _REWRITE_SHARE or prompt > MAX_CONTEXT_TOKENS - OUTPUT_TOKENS[-1]:
            repeated = min(repeated, draw(rng, _KEPT_TOKENS))
            prompt = max(system_tokens + _OPENING_TOKENS[0], draw(rng, _REWRITTEN_TOKENS))
    return Trace(system_tokens, turns)
