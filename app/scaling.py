"""How many Engine replicas are needed. Serve's controller imports this, so it stays light."""

import math

from ray.serve.config import AutoscalingContext

PRESSURE = "pressure"
TARGET = 0.8  # of the cache and of the batch: a new replica is ten minutes away
MIN_STREAMS = 4


def pressure(
    running: int, waiting: int, max_running: int, cache_usage: float, session_demand: float
) -> float:
    """One replica's load, in replicas. `session_demand` is the share of its cache that the
    live and the waiting sessions need, whether or not they have a request running."""
    by_batch = (running + waiting) / max_running / TARGET
    # Requests wait when the cache or the batch is full, and each needs what a running one does.
    by_cache = cache_usage * (1 + waiting / max(running, 1)) / TARGET
    return max(by_batch, by_cache, session_demand / TARGET)


def speed_pressure(tokens_per_s: float, target: float, streams: float) -> float:
    """One replica's load by its speed, in replicas. Near the target, the time per token is about
    proportional to the number of agents. A few streams are not sped up by another replica."""
    return min(target / tokens_per_s, streams / MIN_STREAMS) if tokens_per_s else 0.0


def engine_replicas(context: AutoscalingContext) -> tuple[int, dict[str, object]]:
    """An autoscaling policy. Serve applies the config's bounds and delays to its answer."""
    pressures = (context.aggregated_metrics or {}).get(PRESSURE)
    if not pressures:
        return max(context.target_num_replicas, int(context.total_num_requests > 0)), {}
    return math.ceil(sum(pressures.values())), {}
