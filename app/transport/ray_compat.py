"""Every use of a private name of Ray's. Check this file first when upgrading Ray."""

import asyncio
import uuid
from typing import Any

import ray
from grpc.aio import AioRpcError
from ray.exceptions import RayActorError
from ray.serve.context import _set_request_context
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from app.protocol.stream import Outcome
from app.transport.deployment import CallInterrupted
from app.transport.picker import Route


class ServeDeployment:
    """`Deployment`, over a Serve handle."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle
        self._methods: dict[str, DeploymentHandle] = {}

    async def call(self, method: str, request_id: str, route: Route, *args: object) -> Any:
        if method not in self._methods:
            # Serve's default, cloudpickle, calls into Python for every object of a message.
            self._methods[method] = self._handle.options(
                method_name=method, request_serialization="pickle", response_serialization="pickle"
            )
        set_request_id(request_id)
        response = self._methods[method].remote(*args, route=route)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except (RayActorError, AioRpcError):
            raise CallInterrupted(Outcome.LOST) from None
        except DeploymentUnavailableError:
            raise CallInterrupted(Outcome.NO_REPLICA) from None


def set_request_id(request_id: str) -> None:
    """Makes this task and its next handle call log under the request's id. Serve's routers tell
    pending calls apart by the internal id, so the calls made for one request must not share it."""
    _set_request_context(request_id=request_id, _internal_request_id=uuid.uuid4().hex)


def node_address() -> str:
    return ray.util.get_node_ip_address()


def max_cluster_gpus() -> float:
    """How many GPUs the cluster may grow to, if it has an autoscaler."""
    return (ray._private.state.state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)
