"""Searches the curve of agents against speed for the most agents at each speed."""

from collections.abc import Callable

from app.sizing.service import Service

SPEEDS = (50, 30, 20)  # tokens a second, of the median turn
FIRST_TRY, MAX_AGENTS = 16, 4_096
PRECISION = 0.04


class Curve:
    def __init__(self, simulate: Callable[[int], Service]) -> None:
        self._simulate, self._points = simulate, dict[int, Service]()

    @property
    def points(self) -> list[Service]:
        return [self._points[agents] for agents in sorted(self._points)]

    def at(self, agents: int) -> Service:
        if agents not in self._points:
            self._points[agents] = self._simulate(agents)
        return self._points[agents]

    def most_agents(self, tokens_per_s: float) -> int:
        """Near the limit, chance decides. No number counts that is above one seen to fail."""
        while True:
            failing = (p.agents for p in self.points if not p.is_served(tokens_per_s))
            high = min(failing, default=None)
            low = max((n for n in self._points if high is None or n < high), default=0)
            if low >= MAX_AGENTS or (high and high - low <= max(1, PRECISION * low)):
                return low
            self.at((low + high) // 2 if high else 2 * low or FIRST_TRY)
