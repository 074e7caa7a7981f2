"""Sending this replica's use of the quotas to every Ingress replica, off the request path."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import cache

from ray import serve
from ray.serve.handle import DeploymentHandle

from app.ingress.access.keys import Keys
from app.ingress.access.quotas import PEER_EXPIRY_S, Quotas, Report

REPORT_PERIOD_S = 0.25
HEARTBEAT_S = PEER_EXPIRY_S / 3
logger = logging.getLogger("ray.serve")


async def broadcast(report: Report) -> None:
    """A replica that is draining no longer receives reports, but still sends its own."""
    response = own_deployment().broadcast("receive_report", report)
    await response.results_async(timeout_s=HEARTBEAT_S, return_exceptions=True)


async def share_quotas(
    keys: Keys, quotas: Quotas, send: Callable[[Report], Awaitable[None]]
) -> None:
    """Reports each change, and otherwise sends a heartbeat. Sends nothing if no key has a quota."""

    async def deliver(report: Report) -> None:
        try:
            await send(report)
        except Exception as error:  # no replica is running yet, or one hangs; the next one mends it
            logger.debug("A quota report did not reach every replica: %r", error)

    last_use, sent_at = None, 0.0
    async with asyncio.TaskGroup() as deliveries:  # a frozen replica must not delay the others
        while True:
            await asyncio.sleep(REPORT_PERIOD_S)
            if not any(key.has_quota for key in keys.by_name.values()):
                continue
            report = quotas.report()
            use = report.open_requests, report.charged
            if use != last_use or time.monotonic() - sent_at >= HEARTBEAT_S:
                last_use, sent_at = use, time.monotonic()
                deliveries.create_task(deliver(report))


@cache
def own_deployment() -> DeploymentHandle:
    context = serve.get_replica_context()
    return serve.get_deployment_handle(context.deployment, context.app_name)
