"""The Ingress deployment: the HTTP application, as Serve hosts it."""

import asyncio
import logging
import os

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from app.cluster import haproxy
from app.cluster.nodes import cluster_addresses, node_address
from app.cluster.ray_compat import ServeDeployment, http_host
from app.config.settings import Settings
from app.ingress.access import peers
from app.ingress.access.anonymous import AnonymousAccess
from app.ingress.access.capacity import MAX_OPEN_REQUESTS
from app.ingress.access.quotas import Report
from app.ingress.admin.cluster import ServeCluster
from app.ingress.http.application import Application
from app.ingress.stages import Stages
from app.store.database import URL_VARIABLE, store_url
from app.store.store import Store
from app.util import process, tracing

__all__ = ["MAX_OPEN_REQUESTS", "Ingress"]
logger = logging.getLogger("ray.serve")
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, renderer: DeploymentHandle, parser: DeploymentHandle
    ) -> None:
        process.prepare_replica()
        process.collect_garbage_in_short_pauses()
        tracing.start_exporter()
        stages = Stages(settings, ServeDeployment(renderer), ServeDeployment(parser))
        store = _open_store(settings)
        are_hidden = haproxy.hides_clients() and http_host() not in _LOOPBACK_HOSTS
        anonymous = AnonymousAccess(settings, cluster_addresses, are_hidden)
        application = Application(settings, stages, store, ServeCluster(), anonymous)
        self._application = application
        await stages.listen(node_address())
        loops = [
            application.tick_forever(),
            application.keys.watch(),
            application.meter.flush_forever(),
            peers.share_quotas(application.keys, application.quotas, peers.broadcast),
        ]
        if store:
            loops += [store.expire_forever(), application.stored.background.claim_forever()]
        self._loops = [asyncio.create_task(loop) for loop in loops]

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._application

    async def activity(self, method: str, args: tuple[object, ...]) -> object:
        """For the `/admin` routes of every replica."""
        return getattr(self._application.activity, method)(*args)

    async def __del__(self) -> None:
        """Serve calls this once the replica has drained."""
        if hasattr(self, "_application"):
            await self._application.meter.flush()

    async def receive_report(self, report: Report) -> None:
        self._application.quotas.receive(report)

    async def refuse_requests(self) -> int:
        return self._application.refuse_requests()

    async def end_requests(self) -> str | None:
        """Called before the whole server stops. Returns the actor's name, for its killer."""
        await self._application.end_requests()
        return ray.get_runtime_context().get_actor_name()

    async def check_health(self) -> None:
        """Has Serve replace a replica whose background work has crashed."""
        for loop in self._loops:
            if loop.done():
                loop.result()


def _open_store(settings: Settings) -> Store | None:
    if not settings.store:
        return None
    if URL_VARIABLE not in os.environ and len(cluster_addresses()) > 1:
        # Each node would have its own SQLite file, and miss what the others had stored.
        logger.warning("Nothing is stored: several nodes need PostgreSQL, in %s.", URL_VARIABLE)
        return None
    return Store(store_url(), settings)
