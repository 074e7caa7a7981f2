"""The prefill/decode split on real NIXL. The worker checks the contents of every fetched block."""

import asyncio
import contextlib
import json
import re
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from loadtest.chaos import CORE, DISTINCT_REQUESTS, PREFILL_CORE, chaos, doubled_config, victims
from loadtest.harness.servers import wait_for
from loadtest.harness.wire import http_request
from loadtest.inputs import workload
from tests.e2e.client import TOOLS, post, samples, scripted, total
from tests.e2e.prometheus import SPLIT, assert_charted
from tests.support import calls_of, pipeline, tokenizer_for

ARGUMENTS = '{"command": "ls"}'
EXPIRED = "Releasing expired KV blocks"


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


def reported(server, stage, name):
    (replica,) = server.replicas(stage)
    return samples(server, f"vllm_{name}", ReplicaId=replica["replica_id"])


def prefilled(server):
    return sum(reported(server, "Prefill", "prompt_tokens_total"))


def holds_no_blocks(server, stage):
    if not (usage := reported(server, stage, "kv_cache_usage_perc")):  # Ray drops an idle gauge
        ask(server, request((0, 3_000), cache_salt=uuid.uuid4().hex))
    return usage == [0]


def wait_until_prefilled(server, before, tokens):
    wait_for(lambda: prefilled(server) >= before + tokens, 60, "the prefill to finish")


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
    assert_charted(split, SPLIT)


def test_several_choices_share_one_transfer(split):
    prompt, _, fetched = ask(split, request((4, 6_000), n=3, cache_salt="choices"))
    assert fetched == [prompt]


@pytest.mark.parametrize("stopped", [PREFILL_CORE, CORE])
def test_an_abort_frees_the_blocks_on_both_sides(split, stopped):
    """With the Engine's core stopped, the prefill finishes, and its blocks wait under a lease."""
    logged, expiries = "Was asked to prefill", split.log().count(EXPIRED)
    asked, tokens = split.replica_logs("Prefill").count(logged), prefilled(split)
    with frozen(split, stopped):
        with socket.create_connection(("127.0.0.1", split.port)) as client:
            client.sendall(http_request(request((5, 50_000), stream=True, cache_salt=stopped)))
            if stopped == CORE:
                wait_until_prefilled(split, tokens, 50_000)
            else:
                wait_for(lambda: total(split, "kimi_open_requests", stage="Prefill"), 60, "it")
        wait_for(lambda: split.replica_logs("Prefill").count(logged) > asked, 30, "the abort")

    # Statistics that count a later request are newer than the abort.
    tokens = prefilled(split)
    later, _, _ = ask(split, request((0, 3_000), cache_salt=stopped))
    wait_until_prefilled(split, tokens, later)
    for stage in ("Prefill", "Engine"):
        wait_for(lambda stage=stage: holds_no_blocks(split, stage), 60, f"an empty {stage}")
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


def test_a_prefill_that_dies_with_the_blocks_costs_only_time(split):
    """It leaves the server without a Prefill for a while, so it follows the others."""
    tokens = prefilled(split)
    with ThreadPoolExecutor() as pool:
        with frozen(split, CORE):
            reply = pool.submit(ask, split, request((8, 20_000), cache_salt="dead"))
            wait_until_prefilled(split, tokens, 20_000)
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
