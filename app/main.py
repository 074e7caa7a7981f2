"""The application: `import_path: app.main:build`."""

import os
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from app.config.settings import load_settings
from app.engine.deployment import Engine
from app.engine.placement import engine_placement, require_gpus
from app.ingress.deployment import MAX_OPEN_REQUESTS, Ingress
from app.parser.deployment import Parser
from app.renderer.deployment import Renderer

DRAIN_S = 3_600  # a turn can be that long; a replica with nothing open stops at once
TUNING = {
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "MALLOC_MMAP_THRESHOLD_": "8388608",
    "MALLOC_TRIM_THRESHOLD_": "33554432",
}


def build(args: dict[str, Any]) -> serve.Application:
    settings = load_settings(args)
    require_gpus(settings)
    path = "app.transport.router:AffinityRouter"
    router = {"request_router_config": RequestRouterConfig(request_router_class=path)}

    def stage(kind: type, **options: Any) -> Any:
        options["ray_actor_options"] = options["ray_actor_options"] | {
            "runtime_env": {"env_vars": {k: os.environ.get(k, v) for k, v in TUNING.items()}}
        }
        # Serve's own limit is set out of the way: it would queue, where the stages refuse.
        return serve.deployment(
            kind,
            max_ongoing_requests=2 * MAX_OPEN_REQUESTS,
            graceful_shutdown_timeout_s=DRAIN_S,
            health_check_period_s=5,
            health_check_timeout_s=30,
            logging_config={"enable_access_log": False},
            **options,
        )

    cpu = {
        # A stand-in worker is for a small machine, where all the stages must fit.
        "ray_actor_options": {"num_cpus": 1 if settings.worker == "gpu" else 0.1},
        "max_surge_percent": 100,  # a new replica starts before the old one stops
    }
    engine = stage(Engine, **router, **engine_placement(settings)).bind(settings)
    parser = stage(Parser, **router, **cpu).bind(settings, engine)
    renderer = stage(Renderer, **router, **cpu).bind(settings)
    return stage(Ingress, **cpu).bind(settings, renderer, parser)
