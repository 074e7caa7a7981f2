"""Paces the replay worker's steps."""

import logging
import os
import time

from app.standin import LAG_VARIABLE
from app.util.clock import Clock

logger = logging.getLogger("vllm.kimi_serve")  # vLLM sets up logging only under its own name

CATCH_UP_S = 0.03  # a late step shortens the following ones by up to this much real time
_REPORT_PERIOD_S = 10.0
_REPORTED_SHARE = 0.05


class ScaledClock(Clock):
    """The replay worker's time, as the stages see it."""

    def __init__(self, speed: float) -> None:
        self._speed = speed

    def now(self) -> float:
        return time.monotonic() * self._speed

    def real_seconds(self, seconds: float) -> float:
        return seconds / self._speed


class GpuClock:
    """The timeline of a GPU that runs steps back to back. The deadlines are absolute, so the
    CPU's work overlaps a step, as it does on a GPU, and is not added to it."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self._free_at = 0.0
        self.lag_s = 0.0  # real time lost because the CPU did not keep up
        self._reported_at, self._reported_lag_s = time.monotonic(), 0.0

    def schedule(self, modelled_s: float, continues: bool, now: float) -> float:
        """Returns when a step ends. It `continues` if it has work that the last one left over,
        so that a GPU would not have been idle in between."""
        start = max(self._free_at, now - CATCH_UP_S if continues else now)
        if continues:
            self.lag_s += start - self._free_at
        self._free_at = start + modelled_s / self._speed
        return self._free_at

    def report_lag(self, now: float) -> None:
        elapsed, lag_s = now - self._reported_at, self.lag_s - self._reported_lag_s
        if elapsed < _REPORT_PERIOD_S:
            return
        self._reported_at, self._reported_lag_s = now, self.lag_s
        if path := os.environ.get(LAG_VARIABLE):
            with open(path, "a") as file:
                print(f"{lag_s:.3f}", file=file)
        if lag_s > _REPORTED_SHARE * elapsed:
            logger.warning(
                "The replay worker fell behind: %.0f%% of the last %.0f s. Lower replay_speed.",
                100 * lag_s / elapsed,
                elapsed,
            )


def sleep_until(deadline: float) -> None:
    if (remaining := deadline - time.monotonic()) > 0:
        time.sleep(remaining)
