"""Refusing early, once the Engines have said that they are full."""

import time

from app.protocol.errors import overloaded

PROBES_A_SECOND = 8
MEMORY_S = 10.0


class Admission:
    """An Engine's refusal comes after the prompt is rendered, which a flood cannot afford. So
    after one, this replica admits only as many as were running then, and a few more each second to
    find out whether there is room again."""

    def __init__(self, most: int) -> None:
        self.open = 0
        self.running = 0  # of those, the ones that an Engine has taken
        self._most, self._ceiling, self._refused_at = most, 0, -MEMORY_S

    def __enter__(self) -> None:
        age = time.monotonic() - self._refused_at
        limit = self._ceiling + int(age * PROBES_A_SECOND) if age < MEMORY_S else self._most
        if self.open >= min(limit, self._most):
            raise overloaded()
        self.open += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.open -= 1
        if getattr(error, "code", None) == "overloaded":
            # A refusal may arrive just as many requests end, so the ceiling falls slowly.
            recent = time.monotonic() - self._refused_at < MEMORY_S
            self._ceiling = max(self.running, self._ceiling - 1 if recent else 0)
            self._refused_at = time.monotonic()
