"""The pure policies: routing, retries and scaling."""

from collections import Counter
from types import SimpleNamespace

import pytest

from app.config.settings import load_settings
from app.protocol.errors import ApiError
from app.protocol.messages import Affinity
from app.protocol.stream import Outcome
from app.scaling import PRESSURE, engine_replicas, pressure
from app.transport.picker import Route, pick
from app.transport.retry import RetryPolicy
from app.util.cache import Cache
from tests.support import pipeline

IDLE = {"a": 0, "b": 0, "c": 0}


def test_conversations_that_share_a_system_prompt_spread_and_each_stays_put():
    def first_choice(task, *later):
        messages = [
            {"role": "system", "content": "Shared. " * 500},
            {"role": "user", "content": task},
            *later,
        ]
        return pick(IDLE, Route(pipeline("k2").job({"messages": messages}).affinity.routing_key))

    homes = {task: first_choice(task) for task in map(str, range(90))}
    assert min(Counter(homes.values())[name] for name in IDLE) > 18
    assert all(
        first_choice(task, {"role": "assistant", "content": "Hi"}) == homes[task] for task in homes
    )


def test_a_cache_key_decides_alone():
    def affinity(text):
        return (
            pipeline("k2")
            .job({"messages": [{"role": "user", "content": text}], "prompt_cache_key": "k"})
            .affinity.routing_key
        )

    assert affinity("one") == affinity("two")


@pytest.mark.parametrize(
    ("load", "route", "stays"),
    [(14, {}, True), (40, {}, False), (0, {"tried": {"a"}}, False), (0, {"dead": {"a"}}, False)],
)
def test_load_and_failure_override_affinity(load, route, stays):
    key = next(key for key in range(1, 99) if pick(IDLE, Route(key)) == "a")
    choice = pick({"a": load, "b": 10, "c": 10}, Route(key, **route))
    assert (choice == "a") == stays


def policy(conversation=1, **args):
    settings = load_settings({"model": "kimi-k3"} | args)
    return RetryPolicy("Engine", settings, Affinity(conversation))


@pytest.mark.parametrize("loads", [[320, 320, 200], [320, 320, 320, 100], [0, 0, 0, 319]])
def test_every_conversation_finds_the_one_engine_with_room(loads):
    """In the last case the router's counts are stale, and the full Engines look idle."""
    named = dict(zip("abcd", loads, strict=False))
    for conversation in range(1, 200):
        retries, attempts = policy(conversation), 1
        while pick(named, retries.route) != list(named)[-1]:
            retries.after(Outcome.FULL)
            attempts += 1
        assert attempts <= (2 if loads[0] else 4)


@pytest.mark.parametrize(
    ("attempts", "code"),
    [
        ([(Outcome.FULL, 0)] * 3, "overloaded"),
        ([(Outcome.UNAVAILABLE, 0), (Outcome.FULL, 0), (Outcome.FULL, 0)], "overloaded"),
        ([(Outcome.LOST, 0), (Outcome.CORE_DIED, 0)], "failover_exhausted"),
        ([(Outcome.LOST, 5)] * 3, "failover_exhausted"),
        ([(Outcome.LOST, tokens) for tokens in (1, 2, 3, 4)], "failover_exhausted"),
        ([(Outcome.IMAGE_EVICTED, 0)] * 4, "unavailable"),
        ([(Outcome.UNRESPONSIVE, 0), (Outcome.NO_REPLICA, 0)], "unavailable"),
    ],
)
def test_the_last_of_these_attempts_on_three_engines_ends_the_request(attempts, code):
    retries = policy()
    for attempt in attempts[:-1]:
        pick(IDLE, retries.route)
        retries.after(*attempt)
    pick(IDLE, retries.route)
    with pytest.raises(ApiError) as error:
        retries.after(*attempts[-1])
    assert error.value.code == code


def test_deaths_of_replicas_that_never_ran_it_do_not_end_a_request():
    retries = policy()
    for _ in range(2):
        pick(IDLE, retries.route)
        retries.after(Outcome.LOST, had_begun=False)
    assert retries.losses == 2


def test_a_request_that_lost_a_replica_waits_for_as_long_as_a_model_loads():
    now = [0.0]
    settings = load_settings({"model": "kimi-k3"})
    retries = RetryPolicy("Engine", settings, Affinity(), lambda: now[0])
    pick(IDLE, retries.route)
    assert retries.timeout_s == 60
    retries.after(Outcome.LOST, had_begun=False)
    now[0] = 200
    assert retries.timeout_s == settings.resume_wait_s - 200


def test_an_engine_asks_for_help_when_its_cache_or_its_batch_fills():
    assert pressure(100, 0, 256, 0.5, 0.5) < 1
    assert pressure(10, 0, 256, 0.9, 0) > 1
    assert pressure(10, 30, 256, 0.9, 0) > 4
    assert pressure(256, 64, 256, 0.1, 0) > 1
    assert pressure(0, 0, 256, 0, 1.7) > 2


@pytest.mark.parametrize(
    ("pressures", "current", "requests", "wanted"),
    [([0.9, 1.3], 2, 9, 3), ([0.1, 0.2], 2, 9, 1), ([], 2, 0, 2), ([], 0, 1, 1), ([], 0, 0, 0)],
)
def test_the_scaling_policy_sums_the_replicas_pressure(pressures, current, requests, wanted):
    context = SimpleNamespace(
        aggregated_metrics={PRESSURE: dict(enumerate(pressures))},
        target_num_replicas=current,
        total_num_requests=requests,
    )
    assert engine_replicas(context)[0] == wanted


def test_the_cache_keeps_what_is_used_and_stays_in_budget():
    cache = Cache(100_000)
    cache.put("hot", 1, 1_000)
    for key in range(1_000):
        cache.put(key, 1, 1_000)
        assert cache.get("hot")
    assert sum(cache.get(key) or 0 for key in range(1_000)) < 100
