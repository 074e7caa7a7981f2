"""Where an Engine replica is placed, and whether the cluster can hold one."""

import logging
import os
from typing import Any

import ray
from ray.serve.config import GangSchedulingConfig

from app.cluster.ray_compat import max_cluster_gpus
from app.config.settings import Settings
from app.config.stages import engine_stages
from app.protocol.errors import ConfigError

logger = logging.getLogger("ray.serve")


def engine_placement(settings: Settings) -> dict[str, Any]:
    """The deployment options of the Engine or the Prefill. They ask for no CPU, so that GPU nodes
    need to offer none, which keeps the other stages off them."""
    options = _replica_placement(settings)
    if (ranks := settings.topology.data_parallel_size) > 1:
        options.pop("placement_group_strategy", None)  # the gang has one group, which is packed
        options["gang_scheduling_config"] = GangSchedulingConfig(gang_size=ranks)
        options["num_replicas"] = ranks
        if not settings.reserved_gpus:  # Ray refuses an empty bundle
            options["ray_actor_options"]["memory"] = 1 << 20
    return options


def _replica_placement(settings: Settings) -> dict[str, Any]:
    gpus = settings.reserved_gpus
    if not gpus:
        return {"ray_actor_options": {"num_cpus": 0}}
    if settings.engine.get("distributed_executor_backend", "ray") != "ray":
        return {"ray_actor_options": {"num_cpus": 0, "num_gpus": gpus}}
    fits_one_node = settings.topology.pipeline_parallel_size == 1
    return {
        "ray_actor_options": {"num_cpus": 0, "num_gpus": 0},
        # vLLM's Ray executor refuses a bundle of more than one GPU.
        "placement_group_bundles": [{"GPU": 1} for _ in range(gpus)],
        "placement_group_strategy": "STRICT_PACK" if fits_one_node else "PACK",
    }


def require_gpus(settings: Settings) -> None:
    """Fails if the GPUs can never come, since Serve would wait for them for ever."""
    stages = engine_stages(settings).values()
    needed = sum(own.reserved_gpus * own.topology.data_parallel_size for own in stages)
    if not needed or (present := int(ray.cluster_resources().get("GPU", 0))) >= needed:
        return
    shortage = f"{settings.model} needs {needed} GPUs, and this Ray cluster has {present}"
    # KubeRay starts its workers after the head, with or without an autoscaler.
    if max_cluster_gpus() < needed and "KUBERAY_GEN_RAY_START_CMD" not in os.environ:
        raise ConfigError(
            f"{shortage}. To try the server without GPUs: serve run configs/local.yaml"
        )
    logger.warning("%s. Waiting for GPU nodes to join.", shortage)
