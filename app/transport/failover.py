"""Applying a retry policy, with the log lines and the metric that an operator needs."""

import logging

from app.protocol.errors import ApiError, ErrorCode
from app.protocol.stream import Outcome
from app.transport.retry import RetryPolicy
from app.util import metrics

logger = logging.getLogger("ray.serve")


def prepare_retry(
    policy: RetryPolicy, outcome: Outcome, tokens: int = 0, had_begun: bool = True
) -> bool:
    """Returns whether a replica died under the request. Raises if no attempt may follow."""
    losses = policy.losses
    try:
        policy.after(outcome, tokens, had_begun)
    except ApiError as error:
        if error.code is ErrorCode.FAILOVER_EXHAUSTED:
            logger.error("Giving up: %s", error)
        raise
    if outcome is Outcome.UNRESPONSIVE:
        logger.warning("A %s replica does not answer; trying another", policy.stage)
    if policy.losses == losses:
        return False
    logger.warning("Lost the %s replica; resuming on another", policy.stage)
    metrics.failovers().inc(tags={"stage": policy.stage})
    return True
