"""Counting each key's usage into the store, off the request path, and its monthly budget."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from app.ingress.access.keys import Key, Keys
from app.protocol.errors import ApiError, ErrorCode
from app.store import usage
from app.store.store import Store
from app.store.usage import Bucket

FLUSH_PERIOD_S = 2.0


def utc_now() -> datetime:
    return datetime.now(UTC)


class UsageMeter:
    """Counts stay here for as long as they cannot be written, and still count against budgets."""

    def __init__(
        self, store: Store | None, keys: Keys, model: str, now: Callable[[], datetime] = utc_now
    ) -> None:
        self._store, self._keys, self._model, self.now = store, keys, model, now
        self._unwritten: defaultdict[Bucket, Counter[str]] = defaultdict(Counter)
        self._month = self._this_month()
        self._stored: dict[str, int] = {}  # this month's tokens by key, from every replica
        self._added: Counter[str] = Counter()  # and those counted here that it lacks
        self._flushing = asyncio.Lock()
        self.is_failing = False

    def count(self, key: str, counts: Counter[str]) -> None:
        self._roll_over()
        self._unwritten[Bucket(self.now().date(), key, self._model)].update(counts)
        self._added[key] += _charged(counts)

    def spent(self, key: str) -> int:
        self._roll_over()
        return self._stored.get(key, 0) + self._added[key]

    def renews_on(self) -> date:
        return (self._this_month() + timedelta(days=31)).replace(day=1)

    def check_budget(self, key: Key) -> None:
        if key.tokens_per_month and self.spent(key.name) >= key.tokens_per_month:
            renews = self.renews_on()
            message = (
                f"The key {key.name!r} has spent its budget of {key.tokens_per_month} tokens "
                f"(tokens_per_month). It renews on {renews}, at 00:00 UTC."
            )
            error = ApiError(429, message, "tokens_per_month", ErrorCode.INSUFFICIENT_QUOTA)
            wait = datetime(renews.year, renews.month, 1, tzinfo=UTC) - self.now()
            error.retry_after_s = math.ceil(wait.total_seconds())
            raise error

    async def flush_forever(self) -> None:
        while True:
            await self.flush()
            await asyncio.sleep(FLUSH_PERIOD_S)

    async def flush(self) -> None:
        """Also reads what the other replicas have counted, if any key has a budget."""
        if self._store is None:
            return
        async with self._flushing:
            try:
                await self._write(self._store)
                if any(key.tokens_per_month for key in self._keys.by_name.values()):
                    await self._read_month(self._store)
                self.is_failing = False
            except ApiError:  # the store has logged it
                self.is_failing = True

    async def _write(self, store: Store) -> None:
        if batch := {bucket: counts.copy() for bucket, counts in self._unwritten.items()}:
            await store.run(lambda connection: usage.add(connection, batch))
        for bucket, counts in batch.items():
            self._unwritten[bucket] -= counts
            if not self._unwritten[bucket]:
                del self._unwritten[bucket]

    async def _read_month(self, store: Store) -> None:
        month = self._this_month()
        stored = await store.run(lambda connection: usage.charged_since(connection, month))
        self._month, self._stored, self._added = month, stored, Counter()
        for bucket, counts in self._unwritten.items():
            self._added[bucket.key_name] += _charged(counts) * (bucket.day >= month)

    def _this_month(self) -> date:
        return self.now().date().replace(day=1)

    def _roll_over(self) -> None:
        if (month := self._this_month()) != self._month:
            self._month, self._stored, self._added = month, {}, Counter()


def _charged(counts: Counter[str]) -> int:
    return counts["prompt_tokens"] - counts["cached_tokens"] + counts["completion_tokens"]
