"""The Engine's own gauges. Ray exports each with the prefix `ray_`."""

from functools import cache

from ray.util.metrics import Gauge

from app.engine.ledger import Census


def report(queue_depth: int, census: Census) -> None:
    queue, conversations, usage = _gauges()
    queue.set(queue_depth)
    conversations.set(census.live, {"state": "live"})
    conversations.set(census.waiting, {"state": "waiting"})
    usage.set(census.usage)


@cache
def _gauges() -> tuple[Gauge, Gauge, Gauge]:
    return (
        Gauge("kimi_queue_depth", "Requests that wait in vLLM's queue."),
        Gauge("kimi_conversations", "Conversations with a place, or waiting for one.", ("state",)),
        Gauge("kimi_conversation_cache_usage", "The KV cache's share held by live conversations."),
    )
