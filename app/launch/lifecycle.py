"""Following a config's first start, and ending its requests at shutdown. The caller is connected
to the Ray cluster."""

import contextlib
import re
import time

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview, ServeDeploySchema

from app.cluster import ray_compat
from app.config.document import ConfigFile
from app.config.settings import load_settings
from app.config.stages import Stage
from app.protocol.errors import ConfigError
from app.protocol.messages import EngineInfo
from app.transport.picker import Route

POLL_S = 0.5
END_REQUESTS_S = 5
_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)
_CONFIG_ERROR = f"{ConfigError.__module__}.{ConfigError.__name__}: "


def application_names(config: ConfigFile) -> list[str]:
    return [application.get("name", "default") for application in config.applications]


def wait_until_running(config: ConfigFile) -> None:
    """Raises a ConfigError with the cause if an application cannot start."""
    names = application_names(config)
    while True:
        statuses = [s for name, s in serve.status().applications.items() if name in names]
        for status in statuses:
            raise_if_failed(status)
        if sum(status.status is ApplicationStatus.RUNNING for status in statuses) == len(names):
            return
        time.sleep(POLL_S)


def raise_if_failed(status: ApplicationStatusOverview) -> None:
    """Serve would start a replica twice more after a ConfigError, which cannot help."""
    report = "\n".join([status.message, *(each.message for each in status.deployments.values())])
    if _CONFIG_ERROR in report:
        cause = report.rpartition(_CONFIG_ERROR)[2]
        raise ConfigError(cause.partition("\n\n")[0].strip())
    if status.status is ApplicationStatus.DEPLOY_FAILED:
        lines = _EXCEPTION_LINE.findall(report) or report.strip().splitlines()
        raise ConfigError(f"the server could not start: {''.join(lines[-1:])}")


def ready_lines(config: ConfigFile) -> list[str]:
    http = ServeDeploySchema.model_validate(config.document).http_options
    host = f"[{http.host}]" if ":" in http.host else http.host
    origin = f"{'https' if http.ssl_certfile else 'http'}://{host}:{http.port}"
    lines = []
    for name, application in zip(application_names(config), config.applications, strict=True):
        settings = load_settings(application["args"])
        prefix = (application.get("route_prefix") or "/").rstrip("/")
        model = settings.model
        if not settings.needs_gpus:
            model += f" on the {settings.worker} worker (NOT Kimi)"
        line = f"Ready at {origin}{prefix}/v1: {model}, served as {settings.model_name!r}"
        if engine := _describe_engine(name):
            line += (
                f", with a context of {engine.context_length:,} tokens and a KV cache of "
                f"{engine.cache_tokens:,} tokens per Engine"
            )
        lines.append(f"{line}.")
    return lines


def end_requests(config: ConfigFile) -> None:
    """Ends each open request with an error, then stops the Ingress replicas. Left to itself,
    Serve kills HAProxy first, and then keeps the unreachable replicas for 30 s."""
    for name in application_names(config):
        if not _has_replicas(name, Stage.INGRESS):
            continue
        with contextlib.suppress(RayError, RayServeException, TimeoutError):  # stop anyway
            calls = _handle(name, Stage.INGRESS).broadcast("end_requests")
            calls.results(timeout_s=END_REQUESTS_S, return_exceptions=True)
        for actor in ray_compat.replica_actors(name, Stage.INGRESS):
            ray.kill(actor)


def _describe_engine(application: str) -> EngineInfo | None:
    if _has_replicas(application, Stage.ENGINE):  # asking would otherwise scale it up from zero
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            call = _handle(application, Stage.ENGINE).describe.remote(route=Route())
            return call.result(timeout_s=30)
    return None


def _handle(application: str, stage: Stage) -> DeploymentHandle:
    return ray_compat.blocking_handle(serve.get_deployment_handle(stage.value, application))


def _has_replicas(application: str, stage: Stage) -> bool:
    status = serve.status().applications.get(application)
    deployment = status and status.deployments.get(stage.value)
    return bool(deployment and deployment.replica_states.get("RUNNING"))
