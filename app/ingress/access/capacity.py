"""How many requests and bytes one Ingress replica holds, and its early refusal of a flood.

The Engines decide who is served, but they see a request only after it has been rendered, and
rendering a flood just to refuse it would delay everybody. So when the Engines have just refused a
key, this replica refuses that key's new conversations itself, for as long as nothing suggests that
there is room again.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from app.protocol.errors import ApiError, ErrorCode, overloaded

MAX_OPEN_REQUESTS = 4_000
MAX_UPLOADS, MAX_UPLOADS_PER_KEY = 3_500, 2_000
# The chart gives a pod 8 GiB. A body is copied twice on its way to the Renderer, and a job twice
# on its way to the Engine.
BODY_BYTES, BODY_BYTES_PER_KEY = 1_024 << 20, 512 << 20  # until they are rendered
KEPT_BYTES, KEPT_BYTES_PER_KEY = 2_048 << 20, 1_536 << 20  # jobs and histories, until replies end
# Room can also appear unseen, through another replica or a new Engine. So some requests go through
# as probes, and their number doubles at this interval until one is refused.
PROBE_DOUBLING_S = 0.25
REFUSAL_MEMORY_S = 3.0


@dataclass
class _Refusal:
    """When the Engines last refused a key, and how many requests were open then."""

    at: float
    open_in_all: int
    open_of_key: int


class _Tally:
    def __init__(self) -> None:
        self.total = 0
        self.by_key: Counter[str] = Counter()

    @contextmanager
    def one_more(self, key: str) -> Iterator[None]:
        self.add(key, 1)
        try:
            yield
        finally:
            self.add(key, -1)

    def add(self, key: str, amount: int) -> None:
        self.total += amount
        self.by_key[key] += amount


class Budget:
    def __init__(self, in_all: int, per_key: int) -> None:
        self._in_all, self._per_key, self._bytes = in_all, per_key, _Tally()

    @contextmanager
    def account(self, key: str) -> Iterator[Callable[[int], None]]:
        """Gives one request a function by which it says how many bytes it holds now. That refuses
        the request if it grows past the budget, unless it is alone."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            tally, more, held = self._bytes, size - held, size
            tally.add(key, more)
            over_in_all = tally.total > max(self._in_all, size)
            if more > 0 and (over_in_all or tally.by_key[key] > max(self._per_key, size)):
                message = "The server holds too many large requests at once. Retry shortly."
                raise ApiError(429, message, "body", ErrorCode.OVERLOADED)

        try:
            yield hold
        finally:
            hold(0)


class Capacity:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open, self._uploads = _Tally(), _Tally()
        self.bodies = Budget(BODY_BYTES, BODY_BYTES_PER_KEY)
        self.kept = Budget(KEPT_BYTES, KEPT_BYTES_PER_KEY)
        self._refusals: dict[str, _Refusal] = {}

    @property
    def open(self) -> int:
        return self._open.total

    def upload(self, key: str) -> AbstractContextManager[None]:
        """Counts an upload. It is not an open request, so a stalled one keeps nobody out."""
        if self._uploads.total >= MAX_UPLOADS or self._uploads.by_key[key] >= MAX_UPLOADS_PER_KEY:
            raise overloaded()
        return self._uploads.one_more(key)

    def ticket(
        self, key: str, body: bytes, names_a_session: bool = False
    ) -> AbstractContextManager[None]:
        """Counts an open request, or refuses it."""
        is_flood = self._is_throttled(key) and not (names_a_session or _may_be_admitted(body))
        if self.open >= MAX_OPEN_REQUESTS or is_flood:
            raise overloaded()
        return self._open.one_more(key)

    def engines_refused(self, key: str) -> None:
        """Notes that no Engine had room to queue a request, which still holds its ticket."""
        in_all, of_key = self.open - 1, self._open.by_key[key] - 1
        if last := self._recent_refusal(key):
            # A refusal can arrive just after many requests have ended, so the limits fall slowly.
            in_all, of_key = max(in_all, last.open_in_all - 1), max(of_key, last.open_of_key - 1)
        self._refusals[key] = _Refusal(self._clock(), open_in_all=in_all, open_of_key=of_key)

    def _is_throttled(self, key: str) -> bool:
        if (refusal := self._recent_refusal(key)) is None:
            return False
        probes = int(2 ** ((self._clock() - refusal.at) / PROBE_DOUBLING_S)) - 1
        return (
            self.open >= refusal.open_in_all + probes
            and self._open.by_key[key] >= refusal.open_of_key + probes
        )

    def _recent_refusal(self, key: str) -> _Refusal | None:
        refusal = self._refusals.get(key)
        return refusal if refusal and self._clock() - refusal.at < REFUSAL_MEMORY_S else None


def _may_be_admitted(body: bytes) -> bool:
    """Whether it names a session, or its history has a turn of the model, in any API. A false match
    only costs a rendering."""
    return any(word in body for word in (b'"assistant"', b'"call_id"', b'"prompt_cache_key"'))
