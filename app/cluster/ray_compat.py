"""Every use of a private name of Ray's. Check this file first when upgrading Ray."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from grpc.aio import AioRpcError
from ray._private.authentication import http_token_authentication
from ray.exceptions import RayActorError
from ray.serve import Deployment
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.controller import ServeController
from ray.serve.context import _get_global_client, _set_request_context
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


def http_host() -> str:
    """The address on which Serve listens."""
    client = _get_global_client()
    return (client and client.http_config.host) or ""


def max_cluster_gpus() -> float:
    """How many GPUs the cluster may grow to, if it has an autoscaler."""
    return (ray._private.state.state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)


def auth_headers() -> dict[str, str]:
    """For Ray's own HTTP ports."""
    return http_token_authentication.get_auth_headers_if_auth_enabled({})


def submit_config(path: str) -> None:
    """Starts Serve if need be, and hands it a config file. Only Serve's command can do both."""
    from ray.serve.scripts import run

    run.main([path, "--non-blocking"], standalone_mode=False)


def parse_serve_run(arguments: list[str]) -> tuple[str, bool]:
    """The file or import path that these arguments name, and whether the command then blocks."""
    from ray.serve.scripts import run

    options = run.make_context("run", arguments, resilient_parsing=True).params
    return options["config_or_import_path"], options["blocking"] is not False


def delay_controller_shutdown(until: Callable[[], bool]) -> None:
    """Runs in Serve's controller, which calls `shutdown` in each round of its loop from Ctrl-C
    until it exits."""
    shutdown = ServeController.shutdown
    # The running actor's class is a subclass, into which Ray has copied every method.
    for actor_class in ServeController.__subclasses__():
        actor_class.shutdown = lambda self: shutdown(self) if until() else None  # type: ignore[method-assign]


class _KeepsItsVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: object) -> None:
        if name != "version":
            super().__setattr__(name, value)


def set_version(deployment: Deployment, version: str) -> None:
    """Serve would overwrite it with one version for the whole application."""
    fields: dict[str, Any] = dict(deployment._deployment_config) | {"version": version}
    deployment._deployment_config = _KeepsItsVersion.model_construct(**fields)
