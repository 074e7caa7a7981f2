"""What follows an attempt that did not finish: another attempt, or an error. This does no I/O."""

import time
from collections.abc import Callable

from app.config.transport import TransportSettings
from app.protocol.errors import ApiError, ErrorCode, overloaded
from app.protocol.messages import Affinity
from app.protocol.stream import Outcome
from app.transport.picker import Route

NEW_REQUEST_WAIT_S = 60.0
# A request that sees this many replicas die before it gains a token may be what kills them.
MAX_LOSSES_WITHOUT_PROGRESS = 2
MAX_IMAGE_RESENDS = 3
# A request that waits for a place in one Engine's cache asks the other Engines this often.
LOOK_ELSEWHERE_S = 30.0


class RetryPolicy:
    """One request's attempts at one stage. Each attempt takes `route`, `timeout_s` and
    `wait_for_place_s` from here, and reports its outcome to `after`."""

    def __init__(
        self,
        stage: str,
        settings: TransportSettings,
        affinity: Affinity,
        resumed: bool = False,  # whether it has already lost a replica of an earlier stage
        speed: float = 1.0,  # how much faster than the clock the Engines' time runs
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.route = Route(affinity if settings.cache_affinity else Affinity())
        self.losses = 0
        self.wait_for_place_s = 0.0
        self.stage, self._settings, self._speed, self._clock = stage, settings, speed, clock
        self._deadline = clock() + (settings.resume_wait_s if resumed else NEW_REQUEST_WAIT_S)
        self._place_deadline = clock() + settings.admission_wait_s / speed
        self._tokens = self._losses_without_progress = self._image_resends = 0
        self._last_lost: frozenset[str] = frozenset()  # a replica, with its gang
        self._queue_replica = ""

    @property
    def timeout_s(self) -> float:
        """How much longer to wait for a replica to take the call."""
        return self._deadline - self._clock()

    def after(self, outcome: Outcome, tokens: int = 0) -> None:
        """Prepares the next attempt, or raises the error for the client. `tokens` is how many the
        request has generated in all."""
        route = self.route
        route.preferred, self.wait_for_place_s = "", 0.0
        match outcome:
            case Outcome.FULL | Outcome.NO_PLACE:
                self._after_refusal(outcome)
            case Outcome.UNAVAILABLE:
                route.dead |= route.gang
            case Outcome.IMAGE_EVICTED:
                self._image_resends += 1
                if self._image_resends > MAX_IMAGE_RESENDS:
                    raise ApiError(503, "The engine lost an image.", code=ErrorCode.UNAVAILABLE)
                route.preferred = route.replica
                self._deadline = self._clock() + NEW_REQUEST_WAIT_S
            case Outcome.LOST | Outcome.CORE_DIED if self._is_same_loss(tokens):
                route.dead |= route.gang
            case Outcome.LOST | Outcome.CORE_DIED:
                route.tried |= route.gang
                if outcome is Outcome.CORE_DIED:
                    route.dead |= route.gang
                self._after_loss(tokens)
        if outcome is Outcome.NO_REPLICA or self.timeout_s < 0:
            message = f"No {self.stage} replica became available in time."
            raise ApiError(503, message, code=ErrorCode.UNAVAILABLE)

    def _after_refusal(self, outcome: Outcome) -> None:
        """Asks each Engine once. Then it queues at the first that lacked only cache space."""
        route, now = self.route, self._clock()
        self._deadline = now + NEW_REQUEST_WAIT_S
        if outcome is Outcome.NO_PLACE:
            self._queue_replica = self._queue_replica or route.replica
        elif route.replica == self._queue_replica:
            self._queue_replica = ""
        if route.untried:
            return
        if not self._queue_replica:
            raise overloaded()
        if now >= self._place_deadline:
            message = "Other conversations fill the KV cache. A retry keeps its turn in the queue."
            raise ApiError(429, message, code=ErrorCode.OVERLOADED)
        route.tried.clear()
        route.preferred = self._queue_replica
        self.wait_for_place_s = min(LOOK_ELSEWHERE_S / self._speed, self._place_deadline - now)

    def _is_same_loss(self, tokens: int) -> bool:
        """Whether the router had not yet heard of the last death, and chose that gang again."""
        return self.route.replica in self._last_lost and tokens == self._tokens

    def _after_loss(self, tokens: int) -> None:
        self.losses += 1
        progressed = tokens > self._tokens
        self._losses_without_progress = 0 if progressed else self._losses_without_progress + 1
        if (
            self.losses > self._settings.max_resumes
            or self._losses_without_progress >= MAX_LOSSES_WITHOUT_PROGRESS
        ):
            message = f"{self.losses} {self.stage} replicas failed while serving this request."
            raise ApiError(503, message, code=ErrorCode.FAILOVER_EXHAUSTED)
        self._tokens, self._last_lost = tokens, self.route.gang
        self._deadline = self._clock() + self._settings.resume_wait_s
