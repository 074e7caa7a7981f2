"""Runs coroutines on a clock that jumps from one event to the next."""

import heapq
import itertools
import math
import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any

from app.util.clock import Clock

Resume = Callable[..., None]  # takes an optional delay in seconds
Activity = Coroutine[Any, None, None]


@types.coroutine
def suspend(keep: Callable[[Resume], object]) -> Generator[Any, None, None]:
    """Stops the caller until somebody calls the function that `keep` is given."""
    yield keep


class VirtualTime(Clock):
    def __init__(self) -> None:
        self._now, self._order = 0.0, itertools.count()
        self._due: list[tuple[float, int, Activity]] = []

    def now(self) -> float:
        return self._now

    @property
    def next_event_at(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def start(self, activity: Activity, delay_s: float = 0) -> None:
        heapq.heappush(self._due, (self._now + delay_s, next(self._order), activity))

    async def sleep(self, seconds: float) -> None:
        await suspend(lambda resume: resume(seconds))

    def run_until(self, end: float) -> None:
        """What is unfinished by then is dropped."""
        while self.next_event_at <= end:
            self._now, _, activity = heapq.heappop(self._due)
            try:
                activity.send(None)(partial(self.start, activity))
            except StopIteration:
                continue
        for _, _, activity in self._due:
            activity.close()
