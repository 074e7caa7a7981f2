"""How fast an Engine's streams have lately been decoding."""

from collections import deque
from statistics import median

WINDOW_S = 300.0  # a cold prompt slows every stream for ten seconds, which is no reason to scale
MIN_TOKENS = 16  # a shorter reply says little about the speed
MAX_TURNS = 1_024


class StreamSpeeds:
    def __init__(self) -> None:
        self._turns: deque[tuple[float, float, float]] = deque(maxlen=MAX_TURNS)

    def add(self, tokens: int, first_token_at: float, now: float) -> float | None:
        """Notes a turn that has ended. Returns its tokens a second, if it counts."""
        if tokens < MIN_TOKENS or now <= first_token_at:
            return None
        speed = (tokens - 1) / (now - first_token_at)
        self._turns.append((now, now - first_token_at, speed))
        return speed

    def recent(self, now: float) -> tuple[float, float]:
        """The median turn's tokens a second, and how many streams decoded at once on average.
        Both are zero after a while without turns."""
        turns = [turn for turn in self._turns if now - turn[0] < WINDOW_S]
        if not turns:
            return 0.0, 0.0
        return median(turn[2] for turn in turns), sum(turn[1] for turn in turns) / WINDOW_S
