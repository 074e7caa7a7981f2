"""How callers share one Engine's batch and queue."""

import contextlib
from collections import Counter
from collections.abc import Iterator

_PRIORITY_STEP = 1 << 40  # larger than any virtual time


class FairShare:
    """Bounds the open sequences, and orders them in vLLM's queue: by priority, and then by
    start-time fair queuing, under which a caller's next request goes behind its own backlog and
    not behind anyone else's."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()  # sequences, by caller
        self._priorities: Counter[int] = Counter()
        self._last_tags: dict[str, int] = {}
        self._virtual_time = 0

    @property
    def open(self) -> int:
        return self._open.total()

    def has_room(self, caller: str, priority: int, capacity: int) -> bool:
        """One caller's flood must not shut out the others. So a full Engine still takes a caller
        that has less than an equal share, or that outranks an open request, up to twice its
        capacity."""
        total = self.open
        if total < capacity:
            return True
        equal_share = capacity / len(self._open.keys() | {caller})
        lowest = min(self._priorities)
        entitled = priority > lowest or (priority == lowest and self._open[caller] < equal_share)
        return entitled and total < 2 * capacity

    @contextlib.contextmanager
    def hold(self, caller: str, priority: int, sequences: int) -> Iterator[int]:
        """Counts a request as open, and gives its order in vLLM's queue."""
        tag = max(self._virtual_time, self._last_tags.get(caller, 0))
        self._last_tags[caller] = tag + sequences
        self._open[caller] += sequences
        self._priorities[priority] += 1
        try:
            yield tag - priority * _PRIORITY_STEP
        finally:
            self._open -= Counter({caller: sequences})
            self._priorities -= Counter([priority])
            if caller not in self._open:
                del self._last_tags[caller]

    def started(self, order: int) -> None:
        """Notes that the request with this order has left vLLM's queue."""
        self._virtual_time = max(self._virtual_time, order % _PRIORITY_STEP)
