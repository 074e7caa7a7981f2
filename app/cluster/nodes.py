"""The Ray nodes that this process runs on."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def node_address() -> str:
    return ray.util.get_node_ip_address()


def own_nodes() -> list[str]:
    """The host names and addresses of this node, and of the others in our placement group."""
    ids = {ray.get_runtime_context().get_node_id()}
    if group := ray.util.get_current_placement_group():
        ids.update(ray.util.placement_group_table(group)["bundles_to_node_id"].values())
    nodes = (node for node in ray.nodes() if node["NodeID"] in ids)
    return [
        node[field] for node in nodes for field in ("NodeManagerHostname", "NodeManagerAddress")
    ]


def cluster_addresses() -> list[str]:
    return [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]


def on_this_node() -> dict[str, Any]:
    """The options of a task or an actor that runs here, and reserves nothing."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": here}
