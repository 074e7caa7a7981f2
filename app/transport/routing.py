"""Sending a conversation back to the replica that has cached it, unless that one is overloaded."""

import uuid
from collections import OrderedDict
from hashlib import blake2b
from typing import Any

from msgspec import Struct
from ray.serve.context import _set_request_context
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from app.protocol.messages import Affinity

REMEMBERED_KEYS = 100_000
# A replica is overloaded when it has this much more than the mean. A conversation gives up its
# cache less readily than a new one takes its second choice.
LOAD_FACTOR, SLACK_IF_CACHED, SLACK_IF_NEW = 1.25, 6, 2


class Route(Struct):
    """The `route` argument of a handle call. The router reads it, and notes where it went."""

    affinity: Affinity
    tried: list[str] = []


def enter(request_id: str) -> None:
    """Makes the next handle call log under the request's id. Serve's routers tell pending calls
    apart by the internal id, so calls made for one request must not share it."""
    _set_request_context(request_id=request_id, _internal_request_id=uuid.uuid4().hex)


def method_of(handle: Any, name: str) -> Any:
    """Serve's default, cloudpickle, calls into Python for every object of a message."""
    return handle.options(
        method_name=name, request_serialization="pickle", response_serialization="pickle"
    )


def call(method: Any, request_id: str, route: Route, *args: Any) -> Any:
    enter(request_id)
    return method.remote(*args, route=route)


class AffinityRouter(RequestRouter):
    """Every caller has its own. Rendezvous hashing makes them agree without shared state, and each
    remembers where load made it depart from that."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._homes: OrderedDict[int, str] = OrderedDict()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        route = pending_request.kwargs.get("route")
        if route is None or len(candidate_replicas) == 1:
            return [candidate_replicas]
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {
            name: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for name, replica in by_name.items()
        }
        ranked = rank(loads, route, self._home(route.affinity))
        return [[by_name[name]] for name in ranked]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if (route := pending_request.kwargs.get("route")) is None:
            return
        route.tried.append(replica_id.unique_id)
        for key in filter(None, (route.affinity.conversation, route.affinity.this_turn)):
            self._homes[key] = replica_id.unique_id
            self._homes.move_to_end(key)
        while len(self._homes) > REMEMBERED_KEYS:
            self._homes.popitem(last=False)

    def _home(self, affinity: Affinity) -> str | None:
        return self._homes.get(affinity.previous_turn) or self._homes.get(affinity.conversation)


def rank(loads: dict[str, int], route: Route, home: str | None) -> list[str]:
    """Replicas, best first."""
    fair_share = LOAD_FACTOR * sum(loads.values()) / len(loads)
    returning = bool(route.affinity.previous_turn)

    def order(name: str) -> tuple[int, int, bool, bytes]:
        cached = name == home or (home is None and returning)
        excess = max(
            0, loads[name] - int(fair_share) - (SLACK_IF_CACHED if cached else SLACK_IF_NEW)
        )
        draw = blake2b(f"{route.affinity.conversation}:{name}".encode(), digest_size=8).digest()
        return route.tried.count(name), excess, name != home, draw

    return sorted(loads, key=order)
