"""Every use of a private name of Ray's. Check this file first when upgrading Ray."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from grpc.aio import AioRpcError
from ray._private.authentication import http_token_authentication
from ray.actor import ActorHandle
from ray.exceptions import RayActorError
from ray.experimental import internal_kv
from ray.serve import Deployment
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.controller import ServeController
from ray.serve.context import _set_request_context
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Send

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


def keeping_our_request_id(send: Send) -> Send:
    """Serve's middleware would add the caller's `x-request-id` to a response, beside ours."""

    def send_sealed(message: Message) -> Awaitable[None]:
        return send(_Sealed(message) if message["type"] == "http.response.start" else message)

    return send_sealed


class _Sealed(dict[str, Any]):
    """An ASGI message that ignores edits."""

    def __setitem__(self, key: str, value: object) -> None:
        pass

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (list(self.items()),)  # Ray's Python proxy pickles it


def set_request_id(request_id: str) -> None:
    """Makes this task and its next handle call log under the request's id. Serve's routers tell
    pending calls apart by the internal id, so the calls made for one request must not share it."""
    _set_request_context(request_id=request_id, _internal_request_id=uuid.uuid4().hex)


def node_address() -> str:
    return ray.util.get_node_ip_address()


def put_cluster_value(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, overwrite=True)


def get_cluster_value(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key)


def delete_cluster_value(key: str) -> None:
    internal_kv._internal_kv_del(key)


def max_cluster_gpus() -> float:
    """How many GPUs the cluster may grow to, if it has an autoscaler."""
    return (ray._private.state.state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)


def auth_headers() -> dict[str, str]:
    """For Ray's own HTTP ports."""
    return http_token_authentication.get_auth_headers_if_auth_enabled({})


def local_driver_pids() -> list[int]:
    """The process that started this Ray job, if it is on this node."""
    this_job = ray.get_runtime_context().get_job_id(), node_address()
    jobs = ray._private.state.jobs()
    return [job["DriverPid"] for job in jobs if (job["JobID"], job["DriverIPAddress"]) == this_job]


def replica_actors(application: str, deployment: str) -> list[ActorHandle]:
    actors = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["name"].startswith(f"SERVE_REPLICA::{application}#{deployment}#"):
            with contextlib.suppress(ValueError):  # it has gone already
                actors.append(ray.get_actor(actor["name"], actor["namespace"]))
    return actors


def blocking_handle(handle: DeploymentHandle) -> DeploymentHandle:
    """For a caller with no event loop, which Serve's throughput mode does not expect."""
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=True)
    return handle.options(_by_reference=True)


def delete_without_waiting(application: str) -> None:
    ray.serve.delete(application, _blocking=False)


def delay_controller_shutdown(until: Callable[[], bool]) -> None:
    """Runs in Serve's controller, which calls `shutdown` in each round of its loop from Ctrl-C
    until it exits."""
    shutdown = ServeController.shutdown
    # The running actor's class is a subclass, into which Ray has copied every method.
    for actor_class in ServeController.__subclasses__():
        actor_class.shutdown = lambda controller: shutdown(controller) if until() else None


class _KeepsItsVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: object) -> None:
        if name != "version":
            super().__setattr__(name, value)


def set_version(deployment: Deployment, version: str) -> None:
    """Serve would overwrite it with one version for the whole application."""
    fields = dict(deployment._deployment_config) | {"version": version}
    deployment._deployment_config = _KeepsItsVersion.model_construct(**fields)
