"""The Engine's own metrics. Ray exports each with the prefix `ray_`."""

from functools import cache

from ray.util.metrics import Counter, Gauge, Histogram

from app.protocol.admission import Orders


def report(queue_depth: int, orders: Orders) -> None:
    queue, conversations, usage = _gauges()
    queue.set(queue_depth)
    conversations.set(len(orders.places or ()), {"state": "live"})
    conversations.set(orders.waiting, {"state": "waiting"})
    conversations.set(orders.paused, {"state": "paused"})
    usage.set(orders.usage)


@cache
def remote_prefills() -> Counter:
    return Counter("kimi_remote_prefills", "Prompts sent to the Prefill deployment.", ("result",))


@cache
def transferred_tokens() -> Counter:
    return Counter("kimi_transferred_tokens", "Tokens of KV cache fetched from a Prefill replica.")


@cache
def stream_speeds() -> Histogram:
    bounds: list[float] = [5, 10, 15, 20, 25, 30, 40, 50, 75, 100, 200]
    return Histogram("kimi_stream_tokens_per_second", "How fast each turn decoded.", bounds)


@cache
def _gauges() -> tuple[Gauge, Gauge, Gauge]:
    return (
        Gauge("kimi_queue_depth", "Requests that wait in vLLM's queue."),
        Gauge("kimi_conversations", "Sessions with a place, or waiting for one.", ("state",)),
        Gauge("kimi_conversation_cache_usage", "The KV cache's share held by live sessions."),
    )
