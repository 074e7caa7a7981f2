"""Measures the server under overload, over 20,000 requests, and beside a million-token prompt.

python -m loadtest.endurance
"""

import argparse
import asyncio
import itertools
import statistics
import time
from random import Random

import psutil

from app.protocol.conversation import Json
from loadtest.harness.servers import Product, shipped_config
from loadtest.harness.wire import RawReply, http_request, send
from loadtest.inputs import workload

RUNNING, WAITING, CACHE_MB = 64, 16, 32
REQUESTS = 20_000


def _stream(tokens: int, **fields: object) -> bytes:
    messages = workload.AgentConversation(Random(0), 2_000).messages
    body: Json = {"messages": messages, "replay": {"token_ids": [1_000] * tokens}, "stream": True}
    return http_request(body | {"max_tokens": tokens} | fields)


async def _throughput(product: Product, users: int) -> tuple[float, list[RawReply]]:
    """Tokens per second over 30 s, after 10 s to settle. A refused user obeys `Retry-After`."""
    request, replies = _stream(200, tools=workload.tools(16)), []
    start = time.monotonic() + 10

    async def user(index: int) -> None:
        await asyncio.sleep(4 * index / users)
        while time.monotonic() < start + 30:
            replies.append(reply := await send(product.port, request))
            await asyncio.sleep(1 if reply.status == 429 else 0)

    await asyncio.gather(*map(user, range(users)))
    if failed := [r for r in replies if r.status != 429 and r.turn.finish != "length"]:
        raise AssertionError(f"a request failed: {failed[0].body[-300:]!r}")
    spans = (r.times_from(b"reasoning_content") for r in replies if r.status == 200)
    shares = (max(0, min(t[-1], start + 30) - max(t[0], start)) / (t[-1] - t[0]) for t in spans)
    return 200 * sum(shares) / 30, [reply for reply in replies if reply.status == 429]


async def overload(product: Product) -> None:
    peak, _ = await _throughput(product, RUNNING + WAITING)
    flooded, refused = await _throughput(product, 5 * (RUNNING + WAITING))
    wait = statistics.median(reply.arrivals[0][0] - reply.sent for reply in refused)
    print(f"At capacity: {peak:.0f} tokens/s. At five times: {flooded:.0f} ({flooded / peak:.0%}).")
    print(f"{len(refused)} refusals, in a median of {wait * 1000:.0f} ms.")


async def memory(product: Product) -> None:
    """Every request is a new conversation, so the caches fill up and evict."""
    seeds = itertools.count()

    async def user(requests: int) -> None:
        for seed in itertools.islice(seeds, requests):
            messages = workload.AgentConversation(Random(seed), 2_000).messages
            body = {"messages": messages, "tools": workload.tools(16), "max_tokens": 4}
            reply = await send(product.port, http_request(body | {"stream": bool(seed % 2)}))
            if not reply.turn.finish:
                raise AssertionError(f"a request failed: {reply.body[-300:]!r}")

    for done in range(REQUESTS // 5, REQUESTS + 1, REQUESTS // 5):
        await asyncio.gather(*(user(REQUESTS // 5 // 32) for _ in range(32)))
        sizes = {
            stage: psutil.Process(product.replicas(stage)[0]["pid"]).memory_info().rss >> 20
            for stage in ("Ingress", "Renderer", "Parser", "Engine")
        }
        print(f"After {done} requests, with a cache of {CACHE_MB} MB, resident MB: {sizes}")


async def long_prompt(product: Product) -> None:
    for tokens in (250_000, 500_000, 1_000_000):
        messages = workload.AgentConversation(Random(tokens), tokens).messages
        request = http_request({"messages": messages, "max_tokens": 1})
        bystander = asyncio.create_task(send(product.port, _stream(500)))
        await asyncio.sleep(1)
        reply = await send(product.port, request)
        times = (await bystander).times_from(b"reasoning_content")
        print(
            f"{reply.turn.usage['prompt_tokens']} uncached tokens took "
            f"{reply.arrivals[-1][0] - reply.sent:.1f} s. Another stream's longest gap: "
            f"{max(b - a for a, b in itertools.pairwise(times)) * 1000:.0f} ms."
        )


def main() -> None:
    runs = {"overload": overload, "memory": memory, "long-prompt": long_prompt}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=runs, help="may be repeated")
    names = parser.parse_args().only or runs
    config = shipped_config(
        "replay",
        {stage: {"num_replicas": 1} for stage in ("Ingress", "Renderer", "Parser")},
        engine={"max_num_seqs": RUNNING, "max_model_len": 1 << 20},
        max_waiting_requests=WAITING,
        prompt_cache_mb=CACHE_MB,
    )
    with Product() as product:
        product.start(config)
        for name in names:
            asyncio.run(runs[name](product))


if __name__ == "__main__":
    main()
