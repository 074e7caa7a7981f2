"""Where an Engine replica goes, and whether the cluster can hold one."""

import logging
import os
from typing import Any

import ray

from app.config.settings import Settings
from app.protocol.errors import ConfigError
from app.transport.ray_compat import max_cluster_gpus

logger = logging.getLogger("ray.serve")


def engine_placement(settings: Settings) -> dict[str, Any]:
    """The Engine's deployment options. It asks for no CPU, so that GPU nodes need offer none,
    which keeps the other stages off them."""
    if not settings.reserved_gpus:
        return {"ray_actor_options": {"num_cpus": 0}}
    if settings.engine.get("distributed_executor_backend", "ray") != "ray":
        return {"ray_actor_options": {"num_cpus": 0, "num_gpus": settings.reserved_gpus}}
    return {
        "ray_actor_options": {"num_cpus": 0, "num_gpus": 0},
        "placement_group_bundles": [
            {"GPU": 1} for _ in range(settings.reserved_gpus)
        ],  # as vLLM demands
        "placement_group_strategy": "STRICT_PACK"
        if settings.topology.pipeline_parallel_size == 1
        else "PACK",
    }


def require_gpus(settings: Settings) -> None:
    """Without this, Serve would wait for the GPUs for ever."""
    present = int(ray.cluster_resources().get("GPU", 0))
    if present >= settings.reserved_gpus:
        return
    shortage = (
        f"{settings.model} needs {settings.reserved_gpus} GPUs, and this Ray cluster has {present}"
    )
    # KubeRay starts its workers after the head, with or without an autoscaler.
    possible = max_cluster_gpus()
    if possible < settings.reserved_gpus and "KUBERAY_GEN_RAY_START_CMD" not in os.environ:
        raise ConfigError(
            f"{shortage}. To try the server without GPUs: serve run configs/local.yaml"
        )
    logger.warning("%s. Waiting for GPU nodes to join.", shortage)
