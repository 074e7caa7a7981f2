"""The application: `import_path: app.main:build`."""

import os
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

from app.cluster.placement import engine_placement, require_gpus
from app.config.settings import Settings, load_settings
from app.config.stages import VLLM_STAGES, Stage, live_values, stage_version
from app.engine.deployment import Engine, Prefill
from app.ingress.deployment import MAX_OPEN_REQUESTS, Ingress
from app.launch.versions import pin_version
from app.parser.deployment import Parser
from app.protocol.errors import ConfigError
from app.renderer.deployment import Renderer

DRAIN_S = 3_600  # a turn can take that long; a replica with no open request stops at once
# A config may replace the `ray_actor_options` of a stage that runs no vLLM, and so lose these.
REPLICA_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    # The rest save CPU.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    # glibc reuses the memory of large bodies, where it would map and unmap each.
    "MALLOC_MMAP_THRESHOLD_": "8388608",
    "MALLOC_TRIM_THRESHOLD_": "33554432",
}


class BuildError(ConfigError, RayServeException):
    """Serve reports a RayServeException at once. After any other it builds three more times."""


def build(args: dict[str, Any]) -> serve.Application:
    try:
        settings = load_settings(args)
        require_gpus(settings)
    except ConfigError as error:
        raise BuildError(str(error)) from None
    prefill = None
    if settings.prefill:
        prefill_settings = settings.for_prefill()
        prefill = _deployment(Prefill, prefill_settings).bind(prefill_settings)
    engine = _deployment(Engine, settings).bind(settings, prefill)
    parser = _deployment(Parser, settings).bind(settings, engine)
    renderer = _deployment(Renderer, settings).bind(settings)
    return _deployment(Ingress, settings).bind(settings, renderer, parser)


def _deployment(kind: type, settings: Settings) -> serve.Deployment:
    stage = Stage(kind.__name__)
    options: dict[str, Any]
    if stage in VLLM_STAGES:
        options = engine_placement(settings)
        options["user_config"] = live_values(settings)
    else:
        options = {
            # A worker without GPUs is meant for one small machine, where every stage must fit.
            "ray_actor_options": {"num_cpus": 1 if settings.needs_gpus else 0.1},
            "max_surge_percent": 100,  # a new replica starts before the old one drains
        }
    variables = {name: os.environ.get(name, value) for name, value in REPLICA_VARIABLES.items()}
    options["ray_actor_options"]["runtime_env"] = {"env_vars": variables}
    if stage is not Stage.INGRESS:
        router: dict[str, Any] = {"request_router_class": "app.transport.router:AffinityRouter"}
        options["request_router_config"] = RequestRouterConfig(**router)
    deployment = serve.deployment(
        kind,
        # Serve queues requests past this limit. The stages refuse them first.
        max_ongoing_requests=2 * MAX_OPEN_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_S,
        graceful_shutdown_wait_loop_s=0.5,
        health_check_period_s=5,
        health_check_timeout_s=30,
        logging_config={"enable_access_log": False},
        **options,
    )
    pin_version(deployment, stage_version(stage, settings))
    return deployment
