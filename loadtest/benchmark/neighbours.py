"""How much a heavy request slows the steady streams beside it."""

import asyncio
import itertools
import time
from random import Random

from app.kimi.vocabulary import Vocabulary
from app.protocol.conversation import Json
from loadtest.benchmark.heavy_requests import HeavyLoad, heavy_loads
from loadtest.harness.wire import RawReply, http_request, send
from loadtest.inputs import workload
from loadtest.inputs.scripts import call_script

STEADY_STREAMS = 32
MEASURE_S = 3
_WORD, _STEADY_TOKENS = " steady", 25_000  # one token, for longer than the whole run


async def neighbours(port: int, vocabulary: Vocabulary) -> dict[str, Json]:
    """For each heavy load, the steady streams' token rate as a share of their rate alone, and
    their longest gap. They are inside a tool call throughout, so the grammar applies to them."""
    arguments = {"path": "notes.txt", "content": _WORD * _STEADY_TOKENS}
    fields = {
        "tools": workload.tools(16),
        "stream": True,
        "repetition_detection": {},
        "replay": {"token_ids": call_script(vocabulary, "", "write_file", arguments).ids},
    }
    steady = [RawReply() for _ in range(STEADY_STREAMS)]
    tasks = []
    for seed, reply in enumerate(steady):
        body = fields | {"messages": workload.AgentConversation(Random(f"steady {seed}")).messages}
        tasks.append(asyncio.create_task(send(port, http_request(body), reply)))
    try:
        await asyncio.sleep(MEASURE_S)
        start = time.monotonic()
        await asyncio.sleep(MEASURE_S)
        rate_alone = _tokens_per_s(steady, start, time.monotonic())
        results = {}
        for name, load in heavy_loads(vocabulary).items():
            rng = Random(name)
            rounds = [list(map(http_request, load.bodies(rng))) for _ in range(load.max_rounds)]
            await asyncio.sleep(0.5)  # read what arrived while those were built
            start = time.monotonic()
            sent = await _apply(port, load, rounds)
            end = time.monotonic()
            if any(task.done() for task in tasks):
                raise AssertionError(f"a steady stream ended beside {name}")
            results[name] = {
                "rate_share": _tokens_per_s(steady, start, end) / rate_alone,
                "longest_gap_ms": _longest_gap_s(steady, start, end) * 1000,
                "seconds": (end - start) / sent,
            }
        return results
    finally:
        for task in tasks:
            task.cancel()


async def _apply(port: int, load: HeavyLoad, rounds: list[list[bytes]]) -> int:
    """Sends rounds back to back for `MEASURE_S`, or until they run out. Returns how many."""
    deadline, sent = time.monotonic() + MEASURE_S, 0
    for requests in itertools.takewhile(lambda _: time.monotonic() < deadline, rounds):
        sent += 1
        tasks = [asyncio.create_task(send(port, request)) for request in requests]
        if load.abandon_after_s:
            await asyncio.sleep(load.abandon_after_s)
            for task in tasks:
                task.cancel()
            await asyncio.sleep(MEASURE_S)  # work that outlives its request would show here
            continue
        for reply in await asyncio.gather(*tasks):
            unfinished = reply.status == 200 and b'"finish_reason":"' not in reply.body
            if reply.status not in load.statuses or unfinished:
                raise AssertionError(f"a heavy request failed: {reply.body[-500:]!r}")
    return sent


def _tokens_per_s(replies: list[RawReply], start: float, end: float) -> float:
    arrived = (data for reply in replies for at, data in reply.arrivals if start <= at < end)
    return sum(data.count(_WORD.encode()) for data in arrived) / (end - start)


def _longest_gap_s(replies: list[RawReply], start: float, end: float) -> float:
    def gaps(reply: RawReply) -> list[float]:
        moments = [start, *(at for at, _ in reply.arrivals if start <= at < end), end]
        return [later - earlier for earlier, later in itertools.pairwise(moments)]

    return max(max(gaps(reply)) for reply in replies)
