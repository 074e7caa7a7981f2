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
NO_REPLICA_RETRY_AFTER_S = 30  # so that a client's retries outlast a model load


class RetryPolicy:
    """One request's attempts at one stage. Each attempt takes `route` and `timeout_s` from here,
    and reports its outcome to `after`."""

    def __init__(
        self,
        stage: str,
        settings: TransportSettings,
        affinity: Affinity,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.route = Route(affinity.routing_key if settings.cache_affinity else 0)
        self.losses = 0
        self.stage, self._settings, self._clock = stage, settings, clock
        self._deadline = clock() + NEW_REQUEST_WAIT_S
        self._tokens = self._losses_without_progress = self._image_resends = 0
        self._last_lost: frozenset[str] = frozenset()  # a replica, with its gang

    @property
    def timeout_s(self) -> float:
        """How much longer to wait for a replica to take the call."""
        return self._deadline - self._clock()

    def wait_as_if_resumed(self) -> None:
        """For work that has been admitted, which waits as long as a model takes to load."""
        self._deadline = max(self._deadline, self._clock() + self._settings.resume_wait_s)

    def after(self, outcome: Outcome, tokens: int = 0, had_begun: bool = True) -> None:
        """Prepares the next attempt, or raises the error for the client. `tokens` is how many the
        request has generated in all, and `had_begun` whether this replica had begun to run it."""
        route = self.route
        route.preferred = ""
        match outcome:
            case Outcome.FULL if not route.untried:
                raise overloaded()
            case Outcome.UNAVAILABLE:
                route.dead |= route.gang
            case Outcome.IMAGE_EVICTED:
                self._image_resends += 1
                if self._image_resends > MAX_IMAGE_RESENDS:
                    raise ApiError(503, "The engine lost an image.", code=ErrorCode.UNAVAILABLE)
                route.preferred = route.replica
                self._deadline = max(self._deadline, self._clock() + NEW_REQUEST_WAIT_S)
            case Outcome.LOST | Outcome.CORE_DIED if self._is_same_loss(tokens):
                route.dead |= route.gang
            case Outcome.LOST | Outcome.CORE_DIED:
                route.tried |= route.gang
                if outcome is Outcome.CORE_DIED:
                    route.dead |= route.gang
                self._after_loss(tokens, had_begun)
        if outcome is Outcome.NO_REPLICA or self.timeout_s < 0:
            message = f"No {self.stage} replica became available in time."
            error = ApiError(503, message, code=ErrorCode.UNAVAILABLE)
            error.retry_after_s = NO_REPLICA_RETRY_AFTER_S
            raise error

    def _is_same_loss(self, tokens: int) -> bool:
        """Whether the router had not yet heard of the last death, and chose that gang again."""
        return self.route.replica in self._last_lost and tokens == self._tokens

    def _after_loss(self, tokens: int, had_begun: bool) -> None:
        self.losses += 1
        if tokens > self._tokens:
            self._losses_without_progress = 0
        elif had_begun:  # otherwise the replica was dead already, or died of something else
            self._losses_without_progress += 1
        if (
            self.losses > self._settings.max_resumes
            or self._losses_without_progress >= MAX_LOSSES_WITHOUT_PROGRESS
        ):
            message = f"{self.losses} {self.stage} replicas failed while serving this request."
            raise ApiError(503, message, code=ErrorCode.FAILOVER_EXHAUSTED)
        self._tokens, self._last_lost = tokens, self.route.gang
        self._deadline = self._clock() + self._settings.resume_wait_s
