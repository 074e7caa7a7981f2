"""The Ray node that this process runs on."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def node_address() -> str:
    return ray.util.get_node_ip_address()


def on_this_node() -> dict[str, Any]:
    """The options of a task or an actor that runs here, and reserves nothing."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}
