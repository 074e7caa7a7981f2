"""Joining a gang: the replicas that are the data-parallel ranks of one vLLM engine."""

import asyncio
import logging
import os
from typing import Any, NamedTuple

import ray
from ray.serve.gang import GangContext

from app.cluster.nodes import node_address, on_this_node
from app.engine.ports import reserve_port

logger = logging.getLogger("ray.serve")

POLL_S = 0.5


class _Leader(NamedTuple):
    """Where rank 0 is. It runs vLLM's coordinator, and the store through which the ranks meet."""

    address: str
    port: int
    node_id: str


class _Notice:
    """A named actor, through which the other ranks find rank 0."""

    def __init__(self, leader: _Leader) -> None:
        self._leader = leader

    def read(self) -> _Leader:
        return self._leader


_notices: list[object] = []  # an actor lives for as long as its handle


async def join(gang: GangContext, timeout_s: float) -> dict[str, Any]:
    """Returns the engine arguments that make this replica its rank."""
    logger.info("This replica is rank %d of gang %s.", gang.rank, gang.gang_id)
    if gang.rank == 0:
        node_id = ray.get_runtime_context().get_node_id()
        here = _Leader(node_address(), reserve_port(), node_id)
        notice = ray.remote(_Notice).options(name=_name(gang), **on_this_node())
        _notices.append(notice.remote(here))
    async with asyncio.timeout(timeout_s):
        while _name(gang) not in ray.util.list_named_actors():
            await asyncio.sleep(POLL_S)
        leader = await ray.get_actor(_name(gang)).read.remote()
    table = ray.util.placement_group_table(ray.util.get_placement_group(gang.pg_name))
    own = rank_bundles(table["bundles_to_node_id"], leader.node_id, gang.rank, gang.world_size)
    os.environ["VLLM_RAY_BUNDLE_INDICES"] = ",".join(map(str, own))  # for its Ray executor
    return {
        "data_parallel_rank": gang.rank,
        "data_parallel_address": leader.address,
        "data_parallel_rpc_port": leader.port,
    }


def joined() -> None:
    """Call this once the model is loaded. By then every rank has found rank 0."""
    _notices.clear()


def rank_bundles(nodes: dict[int, str], leader_node: str, rank: int, ranks: int) -> list[int]:
    """One rank's share of the gang's bundles, given the node of each. Ray numbers bundles without
    regard to nodes, so they are sorted to keep a rank's GPUs together. Rank 0's node goes first,
    because the other ranks look for its first worker at its address."""
    ordered = sorted(nodes, key=lambda index: (nodes[index] != leader_node, nodes[index], index))
    size = len(ordered) // ranks
    return ordered[rank * size : (rank + 1) * size]


def _name(gang: GangContext) -> str:
    return f"kimi-serve/gang-leader/{gang.gang_id}"
