"""Routing, scaling, admission and the bound on failover."""

from collections import Counter

import pytest

from app.config.settings import load_settings
from app.ingress.admission import Admission
from app.ingress.auth import Keys
from app.protocol.errors import ApiError, ConfigError, overloaded
from app.protocol.messages import Affinity
from app.scaling import pressure
from app.transport.failover import Failover
from app.transport.routing import Route, rank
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
        return rank(IDLE, Route(pipeline("k2").job({"messages": messages}).affinity), None)[0]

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
            .affinity
        )

    assert affinity("one") == affinity("two")


def test_load_and_failure_override_affinity():
    returning = Affinity(1, 2, 3)
    assert rank({"a": 14, "b": 10, "c": 10}, Route(returning), "a")[0] == "a"
    assert rank({"a": 40, "b": 10, "c": 10}, Route(returning), "a")[-1] == "a"
    assert rank(IDLE, Route(returning, ["a"]), "a")[-1] == "a"


def test_an_engine_asks_for_help_when_its_cache_or_its_batch_fills():
    assert pressure(100, 0, 256, 0.5) < 1
    assert pressure(10, 0, 256, 0.9) > 1
    assert pressure(10, 30, 256, 0.9) > 4
    assert pressure(256, 64, 256, 0.1) > 1


@pytest.mark.parametrize("progress", [[0, 0], [5, 5, 5], [1, 2, 3, 4]])
def test_a_request_that_kills_engines_is_stopped(progress):
    failover = Failover("Engine", load_settings({"model": "kimi-k3"}))
    for tokens in progress[:-1]:
        failover.lost(tokens)
    with pytest.raises(ApiError, match="replicas failed"):
        failover.lost(progress[-1])


def test_keys_salt_the_caches_unless_they_are_shared(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "one, two")
    callers = [{b"authorization": b"Bearer one"}, {b"x-api-key": b"two"}]
    assert len({Keys(False).salt_for(headers) for headers in callers}) == 2
    assert len({Keys(True).salt_for(headers) for headers in callers}) == 1
    monkeypatch.setenv("KIMI_API_KEYS", " , ")
    with pytest.raises(ConfigError, match="holds no key"):
        Keys(False)


def test_the_cache_keeps_what_is_used_and_stays_in_budget():
    cache = Cache(100_000)
    cache.put("hot", 1, 1_000)
    for key in range(1_000):
        cache.put(key, 1, 1_000)
        assert cache.get("hot")
    assert sum(cache.get(key) or 0 for key in range(1_000)) < 100


def test_a_refusal_that_arrives_as_requests_end_does_not_starve_the_engines():
    admission = Admission(1_000)
    for admission.running in (80, 10):
        with pytest.raises(ApiError), admission:
            raise overloaded()
    admission.open = 70
    with admission:
        assert admission.open == 71
    admission.open = 200
    with pytest.raises(ApiError), admission:
        pass
