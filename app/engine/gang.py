"""Joining a gang: the replicas that are the data-parallel ranks of one vLLM engine."""

import asyncio
import logging
import os
from typing import Any

import msgspec
import ray
from ray.serve.gang import GangContext

from app.cluster import ray_compat
from app.engine.ports import reserve_port

logger = logging.getLogger("ray.serve")

POLL_S = 0.5


class _Leader(msgspec.Struct):
    """Where rank 0 is. It runs vLLM's coordinator, and the store through which the ranks meet."""

    address: str
    port: int
    node_id: str


async def join(gang: GangContext, timeout_s: float) -> dict[str, Any]:
    """Returns the engine arguments that make this replica its rank."""
    logger.info("This replica is rank %d of gang %s.", gang.rank, gang.gang_id)
    if gang.rank == 0:
        node_id = ray.get_runtime_context().get_node_id()
        here = _Leader(ray_compat.node_address(), reserve_port(), node_id)
        ray_compat.put_cluster_value(_key(gang), msgspec.json.encode(here))
    async with asyncio.timeout(timeout_s):
        while not (value := ray_compat.get_cluster_value(_key(gang))):
            await asyncio.sleep(POLL_S)
    leader = msgspec.json.decode(value, type=_Leader)
    table = ray.util.placement_group_table(ray.util.get_placement_group(gang.pg_name))
    own = rank_bundles(table["bundles_to_node_id"], leader.node_id, gang.rank, gang.world_size)
    os.environ["VLLM_RAY_BUNDLE_INDICES"] = ",".join(map(str, own))  # for its Ray executor
    return {
        "data_parallel_rank": gang.rank,
        "data_parallel_address": leader.address,
        "data_parallel_rpc_port": leader.port,
    }


def joined(gang: GangContext) -> None:
    """Call this once the model is loaded. By then every rank has found rank 0."""
    if gang.rank == 0:
        ray_compat.delete_cluster_value(_key(gang))


def rank_bundles(nodes: dict[int, str], leader_node: str, rank: int, ranks: int) -> list[int]:
    """One rank's share of the gang's bundles, given the node of each. Ray numbers bundles without
    regard to nodes, so they are sorted to keep a rank's GPUs together. Rank 0's node goes first,
    because the other ranks look for its first worker at its address."""
    ordered = sorted(nodes, key=lambda index: (nodes[index] != leader_node, nodes[index], index))
    size = len(ordered) // ranks
    return ordered[rank * size : (rank + 1) * size]


def _key(gang: GangContext) -> str:
    return f"kimi-serve/gang-leader/{gang.gang_id}"
