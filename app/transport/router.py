"""The Serve request router that applies `pick`."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from app.transport.picker import GANG, Route, pick

# Serve asks a replica for its queue length when it has no recent one, and doubles its 0.1 s of
# patience at each try. Four tries keep a brief pause from costing a conversation its cache.
PROBES_PER_CHOICE = 4


class AffinityRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Offers Serve a single replica, so that the route knows where the call is before it
        returns. Serve asks again if that replica does not answer."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {
            name: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for name, replica in replicas.items()
        }
        gangs = {name: replica.replica_metadata.get(GANG, ()) for name, replica in replicas.items()}
        choice = pick(loads, pending_request.kwargs.get("route") or Route(), gangs)
        return [[replicas[choice]]] * PROBES_PER_CHOICE if choice else []
