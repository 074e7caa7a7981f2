"""What Serve says of a config's applications. The caller is connected to the Ray cluster."""

import asyncio
import contextlib
import re
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview, ServeDeploySchema

from app.config.document import ConfigFile
from app.config.settings import load_settings
from app.config.stages import Stage
from app.protocol.errors import ConfigError
from app.protocol.messages import EngineInfo
from app.transport.picker import Route

_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)
_CONFIG_ERROR = f"{ConfigError.__module__}.{ConfigError.__name__}: "


def is_running(config: ConfigFile) -> bool:
    """Raises a ConfigError with the cause if an application cannot start."""
    names = config.application_names
    statuses = [status for name, status in serve.status().applications.items() if name in names]
    for status in statuses:
        raise_if_failed(status)
    return sum(status.status is ApplicationStatus.RUNNING for status in statuses) == len(names)


def raise_if_failed(status: ApplicationStatusOverview) -> None:
    """Serve would start a replica twice more after a ConfigError, which cannot help."""
    report = "\n".join([status.message, *(each.message for each in status.deployments.values())])
    if _CONFIG_ERROR in report:
        cause = report.rpartition(_CONFIG_ERROR)[2]
        raise ConfigError(cause.partition("\n\n")[0].strip())
    if status.status is ApplicationStatus.DEPLOY_FAILED:
        lines = _EXCEPTION_LINE.findall(report) or report.strip().splitlines()
        raise ConfigError(f"the server could not start: {''.join(lines[-1:])}")


async def ready_lines(config: ConfigFile) -> list[str]:
    http = ServeDeploySchema.model_validate(config.document).http_options
    host = f"[{http.host}]" if ":" in http.host else http.host
    origin = f"{'https' if http.ssl_certfile else 'http'}://{host}:{http.port}"
    lines = []
    for name, application in zip(config.application_names, config.applications, strict=True):
        settings = load_settings(application["args"])
        prefix = (application.get("route_prefix") or "/").rstrip("/")
        model = settings.model
        if not settings.needs_gpus:
            model += f" on the {settings.worker} worker (NOT Kimi)"
        line = f"Ready at {origin}{prefix}/v1: {model}, served as {settings.model_name!r}"
        if engine := await _describe_engine(name):
            line += (
                f", with a context of {engine.context_length:,} tokens and a KV cache of "
                f"{engine.cache_tokens:,} tokens per Engine"
            )
        lines.append(f"{line}. The console is at {origin}{prefix}/console")
    return lines


async def _describe_engine(application: str) -> EngineInfo | None:
    if has_replicas(application, Stage.ENGINE):  # asking would otherwise scale it up from zero
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            engine = serve.get_deployment_handle(Stage.ENGINE.value, application)
            async with asyncio.timeout(30):
                return await engine.describe.remote(route=Route())
    return None


def has_replicas(application: str, stage: Stage) -> bool:
    status = serve.status().applications.get(application)
    deployment = status and status.deployments.get(stage.value)
    return bool(deployment and dict[Any, int](deployment.replica_states).get("RUNNING"))
