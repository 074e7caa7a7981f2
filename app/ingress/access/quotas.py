"""Each key's quotas, held across Ingress replicas.

Every replica keeps the whole account of every key, and tells the others what it has added in a
`Report` (see `peers.py`). So a request is checked against local numbers, and there is no shared
store whose loss would matter.

`tokens_per_minute` is a leaky bucket that holds one minute's worth. A request is admitted while
the bucket is not full, and is charged as it runs. A large one can overfill the bucket; the key then
waits until the excess has drained.
"""

import asyncio
import math
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from app.ingress.access.keys import Key, Keys
from app.ingress.http.exchange import Headers
from app.protocol.errors import ApiError, ErrorCode

PEER_EXPIRY_S = 6.0  # a silent replica's open requests count for so long
PEER_MEMORY_S = 120.0  # and its charges are remembered for so long, in case it was only frozen
# A client that keeps exactly `max_open_requests` open must not be refused just because another
# replica has yet to report the end of its last request.
OPEN_GRACE_S = 1.0
_RECHECK_S = 0.05


class Report(Struct):
    """One replica's use of the quotas, by key name."""

    replica: str
    number: int  # reports can overtake each other
    open_requests: dict[str, int]
    charged: dict[str, int]  # tokens since the replica started, so a lost report loses nothing
    levels: dict[str, float]  # of the buckets, for a replica that has just started
    heard: dict[str, dict[str, int]]  # the other replicas' `charged` that those levels include


class OverQuota(ApiError):
    def __init__(self, key: Key, quota: str, retry_after_s: int) -> None:
        message = (
            f"The key {key.name!r} has reached its quota of {getattr(key, quota)} ({quota}). "
            f"Please try again in {retry_after_s}s."  # Codex reads the delay from these words
        )
        super().__init__(429, message, quota, ErrorCode.RATE_LIMIT_EXCEEDED)
        self.retry_after_s = retry_after_s


@dataclass
class _Peer:
    report: Report
    heard_at: float


class Quotas:
    def __init__(self, keys: Keys, clock: Callable[[], float] = time.monotonic) -> None:
        self._keys, self._clock = keys, clock
        self._replica, self._reports = uuid.uuid4().hex, 0
        self._open: Counter[str] = Counter()
        self._charged: Counter[str] = Counter()
        self._buckets: dict[str, tuple[float, float]] = {}  # a level, and when it was measured
        self._peers: dict[str, _Peer] = {}

    async def acquire(self, key: Key) -> None:
        """Counts one more open request, or raises `OverQuota`. `release` undoes it."""
        if key.tokens_per_minute and (excess := self._level(key) - key.tokens_per_minute) >= 0:
            wait_s = math.floor(excess * 60 / key.tokens_per_minute) + 1
            raise OverQuota(key, "tokens_per_minute", wait_s)
        waited_s = 0.0
        while key.max_open_requests and self._open_everywhere(key) >= key.max_open_requests:
            if waited_s >= OPEN_GRACE_S:
                raise OverQuota(key, "max_open_requests", 1)
            await asyncio.sleep(_RECHECK_S)
            waited_s += _RECHECK_S
        self._open[key.name] += 1

    def release(self, key: Key) -> None:
        self._open[key.name] -= 1

    def charge(self, name: str, tokens: int) -> None:
        if self._fill(name, tokens):
            self._charged[name] += tokens

    def headers(self, key: Key) -> Headers:
        """The state of the key's quotas, under the names that OpenAI and Anthropic use."""
        headers: Headers = []
        if limit := key.max_open_requests:
            headers += _rate_limit_headers("requests", limit, self._open_everywhere(key), 1)
        if limit := key.tokens_per_minute:
            level = self._level(key)
            headers += _rate_limit_headers("tokens", limit, level, math.ceil(level * 60 / limit))
        return headers

    def report(self) -> Report:
        keys = [key for key in self._keys.by_name.values() if key.has_quota]
        self._reports += 1
        return Report(
            replica=self._replica,
            number=self._reports,
            open_requests={key.name: count for key in keys if (count := self._open[key.name])},
            charged=dict(self._charged),
            levels={key.name: level for key in keys if (level := self._level(key))},
            heard={name: peer.report.charged for name, peer in self._peers.items()},
        )

    def receive(self, report: Report) -> None:
        peer, now = self._peers.get(report.replica), self._clock()
        if report.replica == self._replica or (peer and report.number <= peer.report.number):
            return
        if peer:
            for name, total in report.charged.items():
                self._fill(name, total - peer.report.charged.get(name, 0))
        else:
            self._merge_first_report(report)
        self._peers[report.replica] = _Peer(report, now)
        self._peers = {r: p for r, p in self._peers.items() if now - p.heard_at < PEER_MEMORY_S}

    def _merge_first_report(self, report: Report) -> None:
        """Either replica may be new, and each may have charges that the other has not heard of.
        Some of those have drained, so each side's sum is an upper bound."""
        ours = {name: peer.report.charged for name, peer in self._peers.items()}
        ours[self._replica] = self._charged
        theirs = report.heard | {report.replica: report.charged}
        for name, their_level in report.levels.items():
            if key := self._keys.by_name.get(name):
                level = self._level(key)
                together = min(
                    level + _unheard(name, theirs, ours), their_level + _unheard(name, ours, theirs)
                )
                self._fill(name, max(their_level, together) - level)

    def _open_everywhere(self, key: Key) -> int:
        expired = self._clock() - PEER_EXPIRY_S
        reports = (peer.report for peer in self._peers.values() if peer.heard_at > expired)
        return self._open[key.name] + sum(r.open_requests.get(key.name, 0) for r in reports)

    def _level(self, key: Key) -> float:
        if not key.tokens_per_minute or key.name not in self._buckets:
            return 0.0
        level, measured_at = self._buckets[key.name]
        return max(0.0, level - (self._clock() - measured_at) * key.tokens_per_minute / 60)

    def _fill(self, name: str, tokens: float) -> bool:
        """Adds to a key's bucket, and returns whether there was anything to add."""
        key = self._keys.by_name.get(name)
        if tokens <= 0 or key is None or not key.tokens_per_minute:
            return False
        self._buckets[name] = self._level(key) + tokens, self._clock()
        return True


def _unheard(key: str, known: dict[str, dict[str, int]], to: dict[str, dict[str, int]]) -> int:
    """The tokens charged to a key that one replica knows of, and another does not."""
    return sum(
        max(0, charged.get(key, 0) - to.get(replica, {}).get(key, 0))
        for replica, charged in known.items()
    )


def _rate_limit_headers(unit: str, limit: int, used: float, reset_s: int) -> Headers:
    remaining = max(0, math.floor(limit - used))
    reset_at = datetime.now(UTC) + timedelta(seconds=reset_s)
    headers = {
        f"x-ratelimit-limit-{unit}": limit,
        f"x-ratelimit-remaining-{unit}": remaining,
        f"x-ratelimit-reset-{unit}": f"{reset_s}s",
        f"anthropic-ratelimit-{unit}-limit": limit,
        f"anthropic-ratelimit-{unit}-remaining": remaining,
        f"anthropic-ratelimit-{unit}-reset": f"{reset_at:%Y-%m-%dT%H:%M:%SZ}",
    }
    return [(name.encode(), str(value).encode()) for name, value in headers.items()]
