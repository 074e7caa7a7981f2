"""Asking a running server, and reading its metrics."""

import asyncio
import json

import httpx
import openai
from jsonschema import validate
from prometheus_client.parser import text_string_to_metric_families

from loadtest.harness.servers import wait_for
from loadtest.harness.wire import RawReply, http_request, send
from loadtest.inputs import workload
from tests.support import HELLO

KEYS = ("first-secret-key", "second-secret-key")
CHAT = "/v1/chat/completions"
TOOLS = workload.tools(8)
_HTTP = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def sdk(server, key=KEYS[0]):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def post(server, body, path=CHAT, key=KEYS[0], headers=None):
    content = json.dumps(body) if isinstance(body, dict) else body
    headers = ({"authorization": f"Bearer {key}"} if key else {}) | (headers or {})
    return _HTTP.post(server.url + path, content=content, headers=headers)


def get(server, path, key=KEYS[0]):
    return _HTTP.get(server.url + path, headers={"authorization": f"Bearer {key}"} if key else {})


def scripted(ids, **fields):
    return {"messages": HELLO, "replay": {"token_ids": ids}} | fields


def assert_fits(name, arguments, tools=TOOLS):
    (schema,) = [t["function"]["parameters"] for t in tools if t["function"]["name"] == name]
    validate(json.loads(arguments), schema)


def samples(server, name, **labels):
    """The values of a metric's samples that have these labels."""
    lines = [line for line in server.metrics().splitlines() if line.startswith(f"ray_{name}")]
    return [
        sample.value
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == f"ray_{name}" and labels.items() <= sample.labels.items()
    ]


def total(server, name, **labels):
    return sum(samples(server, name, **labels))


def wait_until_idle(server):
    def idle():
        names = ("kimi_open_requests", "vllm_num_requests_running", "vllm_num_requests_waiting")
        return not any(total(server, name) for name in names)

    wait_for(idle, 90, "every stage and vLLM to hold no request")


def disturbed(server, bodies, marker, disturb):
    """Sends the requests, calls `disturb` once each stream has shown `marker`, and reads on."""

    async def run():
        replies = [RawReply() for _ in bodies]
        tasks = [
            asyncio.create_task(send(server.port, http_request(body, key=KEYS[0]), reply))
            for body, reply in zip(bodies, replies, strict=True)
        ]
        streams = [r for r, body in zip(replies, bodies, strict=True) if body.get("stream")]
        async with asyncio.timeout(120):
            while not all(marker in b"".join(data for _, data in r.arrivals) for r in streams):
                await asyncio.sleep(0.05)
        assert not any(task.done() for task in tasks), "a reply ended before it was disturbed"
        await asyncio.to_thread(disturb)
        return await asyncio.gather(*tasks)

    return asyncio.run(run())
