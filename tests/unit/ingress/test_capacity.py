"""Who is refused at the Ingress: after the Engines have refused somebody, and over a quota."""

import contextlib

import pytest

from app.ingress.access import capacity, quotas
from app.ingress.access.capacity import Capacity
from app.protocol.errors import ApiError, overloaded
from app.protocol.progress import Phase
from tests.unit.ingress.harness import Ingress

KEYS = """
- {name: flooder, key: flooder}
- {name: other, key: other}
- {name: urgent, key: urgent, priority: 1, cache_group: team}
- {name: metered, key: metered, tokens_per_minute: 600}
- {name: narrow, key: narrow, max_open_requests: 1}
"""


@pytest.fixture
def ingress(keys_file, monkeypatch):
    keys_file.write_text(KEYS)
    monkeypatch.setattr(quotas, "OPEN_GRACE_S", 0)
    ingress = Ingress()
    ingress.application.quotas._clock = ingress.application._pipeline.capacity._clock = lambda: 0
    return ingress


async def fill_engines(ingress):
    """Returns the requests that the Engines took before they refused one."""
    running = [await ingress.request(key="flooder") for _ in range(3)]
    await (await ingress.request(key="flooder")).turn.fail(overloaded())
    return running


async def test_a_flood_is_refused_before_it_is_rendered_until_a_request_ends(ingress):
    running = await fill_engines(ingress)
    rendered = len(ingress.stages.bodies)
    for path in ("/v1/responses", "/tokenize", "/v1/messages/count_tokens"):
        refused = await ingress.request(path=path, key="flooder")
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert len(ingress.stages.bodies) == rendered
    await running[0].turn.finish()
    assert (await ingress.request(key="flooder")).turn


@pytest.mark.parametrize(
    ("key", "body"),
    [
        ("other", {}),
        ("urgent", {}),
        ("flooder", {"messages": [{"role": "assistant"}]}),
        ("flooder", {"input": [{"type": "function_call_output", "call_id": "1"}]}),
    ],
)
async def test_another_key_or_a_follow_up_turn_still_reaches_the_engines(ingress, key, body):
    await fill_engines(ingress)
    assert (await ingress.request(body, key=key)).turn


async def test_a_key_whose_share_has_fallen_reaches_the_engines_again(ingress):
    running = await fill_engines(ingress)
    await running[0].turn.finish()
    for _ in range(5):
        await ingress.request(key="other")
    assert (await ingress.request(key="flooder")).turn


async def test_a_refusal_after_a_wait_or_at_a_lowered_priority_throttles_nothing(ingress):
    waited = await ingress.request({}, key="flooder")
    waited.turn.enter(Phase.WAITING)
    await waited.turn.fail(overloaded())
    await (await ingress.request({"priority": -1}, key="flooder")).turn.fail(overloaded())
    assert waited.status == 429 and (await ingress.request(key="flooder")).turn


def admit_all(replica, stack):
    """Opens requests until one is refused. Returns how many are open."""
    with contextlib.suppress(ApiError):
        while True:
            stack.enter_context(replica.ticket("key", b""))
    return replica.open


def test_room_that_appears_unseen_is_found_by_more_and_more_probes():
    now = 0.0
    replica = Capacity(lambda: now)
    with replica.ticket("key", b""):
        replica.engines_refused("key")
    with contextlib.ExitStack() as stack:
        admitted = []
        for now in (0, 0.25, 1, 2, 3):  # noqa: B007
            admitted.append(admit_all(replica, stack))
    assert admitted == [0, 1, 15, 255, capacity.MAX_OPEN_REQUESTS]


def test_a_refusal_that_arrives_as_requests_end_does_not_starve_the_engines():
    replica = Capacity(lambda: 0.0)
    for still_running in (80, 10):
        with contextlib.ExitStack() as stack:
            for _ in range(still_running + 1):
                stack.enter_context(replica.ticket("key", b""))
            replica.engines_refused("key")
    with contextlib.ExitStack() as stack:
        assert admit_all(replica, stack) == 79


async def test_the_stages_are_told_the_keys_name_priority_and_cache_group(ingress):
    caller = (await ingress.request(key="urgent")).turn.job.context.caller
    salt = ingress.application.keys.by_name["urgent"].cache_salt
    assert (caller.name, caller.priority, caller.cache_salt) == ("urgent", 1, salt)


async def test_a_running_stream_is_charged_and_its_keys_429_throttles_nobody_else(ingress, samples):
    running = await ingress.request(key="metered")
    running.turn.enter(Phase.DECODING, prompt=5_000, cached=4_500, completion=200)
    await ingress.tick()
    refused = await ingress.request(key="metered")
    error = refused.json()["error"]
    assert (refused.status, error["code"]) == (429, "rate_limit_exceeded")
    assert "600 (tokens_per_minute)" in error["message"]
    assert refused.headers["retry-after"] == "11"
    assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert refused.headers["x-ratelimit-reset-tokens"] == "70s"
    assert (await ingress.request(key="other")).turn and not running.task.done()
    await ingress.tick()
    assert samples["kimi_key_requests", "metered", "over_quota"] == 1


@pytest.mark.parametrize(
    ("phase", "usage", "error", "charged"),
    [
        (Phase.DECODING, {"prompt": 900, "cached": 800, "completion": 30}, None, 130),
        (Phase.PREFILLING, {"prompt": 500}, None, 500),
        (Phase.PREFILLING, {"prompt": 500}, overloaded(), 0),
        (Phase.WAITING, {}, None, 0),
    ],
)
async def test_an_unfinished_request_pays_for_the_work_it_caused(
    ingress, phase, usage, error, charged
):
    client = await ingress.request(key="metered")
    client.turn.enter(phase, **usage)
    await ingress.tick()
    await (client.turn.fail(error) if error else client.disconnect())
    after = await ingress.request(path="/tokenize", key="metered")
    assert after.headers["x-ratelimit-remaining-tokens"] == str(600 - charged)


async def test_an_open_request_holds_its_place_in_the_quota_until_it_ends_in_any_way(ingress):
    for end in (
        lambda c: c.turn.finish(),
        lambda c: c.disconnect(),
        lambda c: c.turn.fail(KeyError()),
    ):
        client = await ingress.request(key="narrow")
        refused = await ingress.request(path="/tokenize", key="narrow")
        assert refused.json()["error"]["param"] == "max_open_requests"
        assert refused.headers["anthropic-ratelimit-requests-limit"] == "1"
        await end(client)
    assert (await ingress.request(key="narrow")).turn
