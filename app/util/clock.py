"""The time by which waits and pauses are measured."""

import time


class Clock:
    def now(self) -> float:
        """Seconds, comparable within one process."""
        return time.monotonic()

    def real_seconds(self, seconds: float) -> float:
        """How long to sleep for that much of this clock's time to pass."""
        return seconds
