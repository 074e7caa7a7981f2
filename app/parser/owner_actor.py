"""The owner of the session table, as a named Ray actor.

The first Parser that needs it starts it. It dies with that Parser, and the next one that needs it
starts another, so nothing is left behind when the application is deleted.
"""

import asyncio
import logging
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from app.admission.owner import Owner, ReplicaCounts
from app.cluster.ray_compat import ServeDeployment
from app.config.settings import Settings
from app.protocol.admission import Arrival, Decision
from app.protocol.stream import Outcome
from app.transport.deployment import CallInterrupted
from app.util.quiet import quiet_warnings

HUNG_AFTER_S = 45.0  # it answers within seconds
START_S = 300.0  # on a busy node, replacing one that is still importing would only start that again
MAX_OPEN_CALLS = 100_000

logger = logging.getLogger("ray.serve")


class SessionOwner:
    def __init__(self, settings: Settings, application: str, deployment: str) -> None:
        quiet_warnings()
        self._settings, self._application, self._deployment = settings, application, deployment
        self._owner: Owner | None = None

    async def call(self, method: str, *args: object) -> Any:
        return await getattr(self._started(), method)(*args)

    def _started(self) -> Owner:
        """Ray runs an actor's constructor outside its event loop."""
        if self._owner is None:
            handle = serve.get_deployment_handle(self._deployment, self._application)
            family, clock = self._settings.model_family.name, self._settings.clock
            self._owner = Owner(ServeDeployment(handle), family, clock, self._count_replicas)
        return self._owner

    async def _count_replicas(self) -> ReplicaCounts:
        try:
            status = await asyncio.to_thread(serve.status)
            deployment = status.applications[self._application].deployments[self._deployment]
        except (KeyError, RayError, RayServeException):  # Serve is building, or restarting
            return ReplicaCounts(running=1, loading=0)  # a call to the Engines will tell
        states: dict[Any, int] = deployment.replica_states
        return ReplicaCounts(states.get("RUNNING", 0), states.get("STARTING", 0))


class ActorClient:
    """`OwnerClient`, in a Parser replica."""

    def __init__(self, settings: Settings, engines: DeploymentHandle) -> None:
        context = serve.get_replica_context()
        # Parsers of two versions run side by side in a rollout, and their messages may differ.
        self._name = f"kimi-sessions:{context.app_name}:{context.code_version}"
        self._arguments = settings, context.app_name, engines.deployment_name
        self._actor: Any = None
        self._answering: Any = None  # the latest actor that has answered
        self._finding = asyncio.Lock()

    async def ask(self, arrival: Arrival, waiting_session: int = 0) -> Decision:
        return await self.call("ask", arrival, waiting_session)

    async def check_health(self) -> None:
        await self.call("check_health")

    async def call(self, method: str, *args: object) -> Any:
        actor = self._actor or await self._find()
        try:
            async with asyncio.timeout(HUNG_AFTER_S if actor is self._answering else START_S):
                answer = await actor.call.remote(method, *args)
            self._answering = actor
            return answer
        except (RayError, TimeoutError) as error:
            is_a_fault_of_the_request = isinstance(error, ray.exceptions.RayTaskError) and args
            if is_a_fault_of_the_request:
                raise
            if self._actor is actor:
                logger.warning("Replacing the owner of the session table: %r", error)
                self._actor = None
                ray.kill(actor)
            raise CallInterrupted(Outcome.LOST) from None

    async def _find(self) -> Any:
        async with self._finding:
            self._actor = self._actor or await asyncio.to_thread(self._get_or_start)
            return self._actor

    def _get_or_start(self) -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        options = ray.remote(SessionOwner).options(
            name=self._name,
            get_if_exists=True,
            num_cpus=0,
            max_concurrency=MAX_OPEN_CALLS,
            scheduling_strategy=here,
        )
        return options.remote(*self._arguments)
