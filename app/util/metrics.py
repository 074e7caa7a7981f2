"""Prometheus metrics. Ray exports each with the prefix `ray_`. No label holds a caller's text."""

from functools import cache

from ray.util.metrics import Counter, Gauge, Histogram

_SECONDS = [0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300]


@cache
def requests() -> Counter:
    return Counter("kimi_requests", "Requests, by how they ended.", ("api", "outcome"))


@cache
def tokens() -> Counter:
    return Counter("kimi_tokens", "Prompt, cached, completion and reasoning tokens.", ("kind",))


@cache
def tool_calls() -> Counter:
    return Counter("kimi_tool_calls", "Tool calls, by outcome.", ("outcome", "reason"))


@cache
def failovers() -> Counter:
    return Counter("kimi_failovers", "Requests moved off a lost replica.", ("stage",))


@cache
def first_token() -> Histogram:
    text = "Time to the first token: in total, and in render, queue and prefill."
    return Histogram("kimi_first_token_seconds", text, _SECONDS, ("stage",))


@cache
def open_requests() -> Gauge:
    return Gauge("kimi_open_requests", "Requests that a stage holds now.", ("stage",))
