"""The Ingress deployment: the HTTP application, as Serve hosts it."""

import asyncio

from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from app.cluster.ray_compat import ServeDeployment, node_address
from app.config.settings import Settings
from app.ingress.access import peers
from app.ingress.access.capacity import MAX_OPEN_REQUESTS
from app.ingress.access.quotas import Report
from app.ingress.http.application import Application
from app.ingress.stages import Stages
from app.util import process, tracing

__all__ = ["MAX_OPEN_REQUESTS", "Ingress"]


class _AsgiResponse(Response):
    """Serve calls a response with the raw ASGI arguments, which skips a framework's overhead."""

    def __init__(self, application: ASGIApp) -> None:
        self._application = application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._application(scope, receive, send)


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, renderer: DeploymentHandle, parser: DeploymentHandle
    ) -> None:
        process.prepare_replica()
        process.collect_garbage_in_short_pauses()
        tracing.start_exporter()
        stages = Stages(settings, ServeDeployment(renderer), ServeDeployment(parser))
        self._application = application = Application(settings, stages)
        await stages.listen(node_address())
        loops = (
            application.tick_forever(),
            application.keys.watch(),
            peers.share_quotas(application.keys, application.quotas, peers.broadcast),
        )
        self._loops = [asyncio.create_task(loop) for loop in loops]

    async def __call__(self, request: Request) -> Response:
        return _AsgiResponse(self._application)

    async def receive_report(self, report: Report) -> None:
        self._application.quotas.receive(report)

    async def end_requests(self) -> None:
        """Called before the whole server stops. An update or a scale-down drains instead."""
        await self._application.end_requests()

    async def check_health(self) -> None:
        """Has Serve replace a replica whose background work has crashed."""
        for loop in self._loops:
            if loop.done():
                loop.result()
