"""The metrics that several stages report. Ray exports each with the prefix `ray_`."""

from functools import cache

from ray.util.metrics import Counter, Gauge


@cache
def failovers() -> Counter:
    return Counter("kimi_failovers", "Requests moved off a lost replica.", ("stage",))


@cache
def open_requests() -> Gauge:
    return Gauge("kimi_open_requests", "Requests that a stage holds now.", ("stage",))
