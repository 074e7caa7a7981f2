"""How often, and for how long, a stream tries to resume."""

import logging
import time

from app.config.settings import Settings
from app.protocol.errors import ApiError
from app.util import metrics

logger = logging.getLogger("ray.serve")
NEW_REQUEST_WAIT_S = 60.0
# A request that sees this many replicas die before giving it a token may be what kills them.
MAX_FRUITLESS_LOSSES = 2


class Failover:
    def __init__(self, stage: str, settings: Settings, resumed: bool = False) -> None:
        self._stage, self._settings = stage, settings
        self._losses = self._fruitless = self._progress = 0
        self.resumed = resumed
        self._deadline = time.monotonic() + (
            settings.resume_wait_s if resumed else NEW_REQUEST_WAIT_S
        )

    @property
    def wait_s(self) -> float:
        """How much longer to wait for a replica."""
        return self._deadline - time.monotonic()

    def lost(self, progress: int) -> None:
        """Notes the death of the replica that had the request, and raises if it may not go on."""
        self._losses += 1
        self._fruitless = 0 if progress > self._progress else self._fruitless + 1
        self._progress, self.resumed = progress, True
        if self._losses > self._settings.max_resumes or self._fruitless >= MAX_FRUITLESS_LOSSES:
            message = f"{self._losses} {self._stage} replicas failed while serving this request."
            logger.error("Giving up: %s", message)
            raise ApiError(503, message, code="failover_exhausted")
        logger.warning("Lost the %s replica; resuming on another", self._stage)
        metrics.failovers().inc(tags={"stage": self._stage})
        self._deadline = time.monotonic() + self._settings.resume_wait_s

    def no_replica(self) -> ApiError:
        return ApiError(
            503, f"No {self._stage} replica became available in time.", code="unavailable"
        )
