"""A list of prompts, from the Ingress's application to the Engines."""

import asyncio

import pytest

from app.ingress.access.anonymous import AnonymousAccess
from app.ingress.http.application import Application
from tests.stages.doubles import Cluster
from tests.support import sse_events
from tests.unit.ingress.harness import Ingress, LocalCluster

pytestmark = pytest.mark.anyio


async def complete(prompts, **fields):
    cluster, ingress = await Cluster.start(), Ingress()
    ingress.application = Application(
        settings := cluster.kimi.settings,
        cluster.stages,
        None,
        LocalCluster([]),
        AnonymousAccess(settings),
    )
    script = {"token_ids": [*cluster.kimi.ids(" on"), cluster.kimi.stop]}
    body = {"prompt": prompts, "n": 2, "echo": True, "replay": script} | fields
    client = await ingress.request(body, "/v1/completions")
    await asyncio.wait_for(client.task, 60)
    return client


@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_has_its_own_choices_and_all_share_one_usage(stream):
    prompts = ["a", "b c", "d"]
    client = await complete(prompts, stream=stream, stream_options={"include_usage": True})
    parts, texts = sse_events(client.body) if stream else [client.json()], [""] * 6
    for choice in (choice for part in parts for choice in part["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == [f"{prompt} on" for prompt in prompts for _ in range(2)]
    (usage,) = [part["usage"] for part in parts if "usage" in part]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (4, 12)
    assert len({part["id"] for part in parts}) == 1 and client.body.count(b"[DONE]") == stream


async def test_a_bad_prompt_is_named_before_any_event():
    client = await complete([[1], [10**6]], stream=True)
    assert client.status == 400 and "prompt 1 of the list" in client.json()["error"]["message"]
