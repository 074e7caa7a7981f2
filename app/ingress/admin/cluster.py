"""What `/admin` needs of the other replicas, and of Serve."""

import asyncio
import time
from typing import Any, Protocol

from ray import serve

from app.ingress.access.peers import own_deployment

PEER_TIMEOUT_S = 3.0
STATUS_LIFE_S = 4.0

Replicas = dict[str, dict[str, int]]  # by stage, and by Serve's name for their state


class Cluster(Protocol):
    async def ask_ingresses(self, method: str, *args: object) -> list[Any]:
        """Calls a method of `Activity` in each Ingress replica that answers."""

    async def replicas(self) -> Replicas: ...


class ServeCluster:
    def __init__(self) -> None:
        self._application = serve.get_replica_context().app_name
        self._replicas: Replicas = {}
        self._read_at = -STATUS_LIFE_S

    async def ask_ingresses(self, method: str, *args: object) -> list[Any]:
        calls = own_deployment().broadcast("activity", method, args)
        answers = await calls.results_async(timeout_s=PEER_TIMEOUT_S, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def replicas(self) -> Replicas:
        if time.monotonic() > self._read_at + STATUS_LIFE_S:
            self._read_at = time.monotonic()
            status = (await asyncio.to_thread(serve.status)).applications.get(self._application)
            self._replicas = {
                stage: {str.lower(state): n for state, n in deployment.replica_states.items()}
                for stage, deployment in (status.deployments.items() if status else ())
            }
        return self._replicas
