"""A cache under a byte budget."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

ENTRY_OVERHEAD = 250


class Cache(Generic[K, V]):
    """Two generations: when the young one has half the budget, the old one is dropped.

    That approximates least-recently-used, a hit costs one dictionary lookup, and threads that
    race can only cause a miss.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._half = budget_bytes // 2
        self._young: dict[K, tuple[V, int]] = {}
        self._old: dict[K, tuple[V, int]] = {}
        self._young_bytes = 0

    def get(self, key: K) -> V | None:
        entry = self._young.get(key)
        if entry is None:
            entry = self._old.pop(key, None)
            if entry is None:
                return None
            self.put(key, *entry)
        return entry[0]

    def put(self, key: K, value: V, size: int) -> None:
        cost = size + ENTRY_OVERHEAD
        if cost > self._half:
            return
        if replaced := self._young.pop(key, None):
            self._young_bytes -= replaced[1] + ENTRY_OVERHEAD
        if self._young_bytes + cost > self._half:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young[key] = value, size
        self._young_bytes += cost
