"""The prefill/decode split on real NIXL. The worker checks the contents of every fetched block."""

import asyncio
import contextlib
import json
import re
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from loadtest.chaos import CORE, DISTINCT_REQUESTS, PREFILL_CORE, chaos, doubled_config, victims
from loadtest.harness.servers import shipped_config, wait_for
from loadtest.harness.wire import http_request
from loadtest.inputs import workload
from tests.e2e.client import TOOLS, post, scripted, total
from tests.support import calls_of, pipeline, tokenizer_for

LEASE_S = 12
ARGUMENTS = '{"command": "ls"}'
EXPIRED = "Releasing expired KV blocks"


@pytest.fixture
def split(launcher):
    transfer = {"kv_connector_extra_config": {"kv_lease_duration": LEASE_S}}
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    config = shipped_config(
        "replay-split",
        tokenizer=tokenizer_for("k2.6"),
        stall_timeout_s=120,
        engine={"kv_transfer_config": transfer, "speculative_config": drafts},
    )
    return launcher.shared("split", config)


def request(*parts, **fields):
    """A conversation of user messages, each given as (seed, tokens), whose reply is a call."""
    messages = []
    for seed, tokens in parts:
        messages += [{"role": "user", "content": workload.prose(Random(seed), tokens)}]
        messages += [{"role": "assistant", "content": "Go on."}]
    ids = pipeline("k2.6").turn_ids("bash", ARGUMENTS, "Think. " * 5)
    return scripted(ids, messages=messages[:-1], tools=TOOLS, **fields)


def ask(server, body):
    """The reply's usage, and what the Engine says of its prefill: tokens fetched, or a fallback."""
    response = post(server, body)
    for choice in response.json()["choices"]:
        ((name, arguments),) = calls_of(choice)
        assert (name, json.loads(arguments)) == ("bash", json.loads(ARGUMENTS))
    said = rf"Request {response.headers['x-request-id']}: (?:Fetched (\d+)|prefilled .*\((\w+)\))"
    found = re.findall(said, server.replica_logs("Engine"))
    usage = response.json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return usage["prompt_tokens"], cached, [int(n) if n else reason for n, reason in found]


def cache_usage(server, stage):
    (replica,) = server.replicas(stage)
    return total(server, "vllm_kv_cache_usage_perc", ReplicaId=replica["replica_id"])


@contextlib.contextmanager
def frozen(server, kind):
    (process,) = victims(server, kind)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_a_cold_prompt_is_transferred_and_its_follow_up_stays(split):
    first, cached, fetched = ask(split, request((1, 6_000)))
    assert (cached, fetched) == (0, [first])
    _, cached, fetched = ask(split, request((1, 6_000), (2, 300)))
    assert cached > first - 128 and fetched == []

    # The Prefill has only the first turn cached, and the Engine fetches only what it lacks.
    prompt, cached, fetched = ask(split, request((1, 6_000), (2, 300), (3, 9_000)))
    assert first - 128 < cached <= first
    assert 9_000 < fetched[0] < prompt - first
    expected = first + fetched[0]
    wait_for(lambda: total(split, "kimi_transferred_tokens_total") == expected, 60, "the metric")
    assert total(split, "kimi_remote_prefills_total") == 2


def test_several_choices_share_one_transfer(split):
    prompt, _, fetched = ask(split, request((4, 6_000), n=3, cache_salt="choices"))
    assert fetched == [prompt]


@pytest.mark.parametrize("stopped", [PREFILL_CORE, CORE])
def test_an_abort_frees_the_blocks_on_both_sides(split, stopped):
    """With the Engine's core stopped, the prefill finishes, and its blocks wait under a lease."""
    logged, expiries = "Was asked to prefill", split.log().count(EXPIRED)
    before = split.replica_logs("Prefill").count(logged)
    with frozen(split, stopped):
        with socket.create_connection(("127.0.0.1", split.port)) as client:
            client.sendall(http_request(request((5, 50_000), stream=True, cache_salt=stopped)))
            assert client.recv(100).startswith(b"HTTP/1.1 200")
            time.sleep(2)
        wait_for(lambda: split.replica_logs("Prefill").count(logged) > before, 30, "the abort")
    time.sleep(LEASE_S)
    wait_for(lambda: not cache_usage(split, "Prefill") + cache_usage(split, "Engine"), 30, "0")
    assert split.log().count(EXPIRED) == expiries


def test_an_expired_lease_costs_only_time(split):
    start, _, _ = ask(split, request((6, 1_000), cache_salt="expired"))
    expiries = split.log().count(EXPIRED)
    with ThreadPoolExecutor() as pool:
        with frozen(split, CORE):
            reply = pool.submit(ask, split, request((6, 1_000), (7, 9_000), cache_salt="expired"))
            wait_for(lambda: split.log().count(EXPIRED) > expiries, 60, "the lease to expire")
        _, cached, fetched = reply.result()
    assert fetched == ["transfer_failed"]
    assert start - 128 < cached <= start, "only what the Engine had counts as cached"


def test_a_prefill_that_dies_with_the_blocks_costs_only_time(split, launcher):
    launcher.forget()
    with ThreadPoolExecutor() as pool:
        with frozen(split, CORE):
            reply = pool.submit(ask, split, request((8, 6_000), cache_salt="dead"))
            time.sleep(2)
            (core,) = victims(split, PREFILL_CORE)
            core.kill()
        assert reply.result()[1:] == (0, ["transfer_failed"])
    assert ask(split, request((9, 6_000), cache_salt="gone"))[1:] == (0, ["unavailable"])
    metric = "kimi_remote_prefills_total"
    wait_for(lambda: total(split, metric, result="unavailable") == 1, 60, "the metric")


@pytest.mark.soak
def test_the_chaos_run_loses_nothing(launcher):
    server = launcher.fresh().start(doubled_config("replay-split", tokenizer=tokenizer_for("k2.6")))
    vocabulary = pipeline("k2.6").vocabulary
    counts = asyncio.run(chaos(server, vocabulary, 50, kills=5, seed=1, config="replay-split"))
    print(counts)
    assert (counts["lost"], counts["changed"]) == (0, 0)
    assert counts["remote_prefills"] > DISTINCT_REQUESTS, "the first ones precede the load"

    # The number of fallbacks follows how long a replica takes to restart, but they must end.
    def is_transferred(seed):
        prompt, _, fetched = ask(server, request((seed, 2_000), cache_salt=uuid.uuid4().hex))
        return fetched == [prompt]

    server.wait_until_settled()
    wait_for(lambda: all(map(is_transferred, range(16))), 60, "16 transfers in a row")
