"""Measures one key's time to first token while another key floods the server.

    python -m loadtest.fairness

The flood's requests arrive at random, five times as fast as the Engine can finish them. Every
request starts a new conversation, which is the kind that waits longest. The bound is twice the idle
time to first token, plus the time that a turn takes to decode under the flood. The exit status is 1
if another key was refused, or waited longer than that.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

from app.config.settings import load_settings
from app.kimi.vocabulary import load_vocabulary
from app.protocol.conversation import Json
from loadtest.harness.servers import Product, shipped_config
from loadtest.harness.wire import RawReply, http_request, send
from loadtest.inputs.workload import prose

OVERLOAD = 5
# The flooder's own probe shows what everyone would get if keys were not told apart.
PROBES = {"other": ["a", "b", "c"], "higher_priority": ["urgent"], "same_key": ["flooder"]}
KEYS = [
    {"name": key, "key": key, "priority": int(key == "urgent")}
    for keys in PROBES.values()
    for key in keys
]
FIRST_WORD = b"First"


class Flood:
    def __init__(self, port: int, script: list[int], prompt_tokens: int) -> None:
        self.flood_replies: Counter[str] = Counter()
        self._port, self._script, self._prompt_tokens = port, script, prompt_tokens
        self._rng = Random(0)

    async def turn(self, key: str) -> RawReply:
        messages = [{"role": "user", "content": prose(self._rng, self._prompt_tokens)}]
        body = {"messages": messages, "stream": True, "replay": {"token_ids": self._script}}
        return await send(self._port, http_request(body, key=key))

    async def flood(self, requests_per_s: float) -> None:
        async def one() -> None:
            self.flood_replies["sent"] += 1
            served = _was_served(await self.turn("flooder"))
            self.flood_replies["served" if served else "refused"] += 1

        due = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while True:
                due += self._rng.expovariate(requests_per_s)
                await asyncio.sleep(due - time.monotonic())
                requests.create_task(one())

    async def probe(self, keys: list[str], seconds: float, max_pause_s: float) -> list[RawReply]:
        """Each key takes one turn after another. Pauses keep it out of step with the flood."""
        replies, deadline = [], time.monotonic() + seconds

        async def take_turns(key: str) -> None:
            while time.monotonic() < deadline:
                await asyncio.sleep(self._rng.uniform(0, max_pause_s))
                replies.append(await self.turn(key))

        await asyncio.gather(*map(take_turns, keys))
        return replies


def _was_served(reply: RawReply) -> bool:
    return reply.status == 200 and b"data: [DONE]" in reply.body


def _first_token_times(replies: list[RawReply]) -> list[float]:
    return [r.times_from(FIRST_WORD)[0] - r.sent for r in replies if _was_served(r)]


def _turn_s(replies: list[RawReply]) -> float:
    moments = [reply.times_from(FIRST_WORD) for reply in replies if _was_served(reply)]
    return statistics.median(times[-1] - times[0] for times in moments)


def _summary(replies: list[RawReply], idle_s: float, bound_s: float) -> Json:
    times = _first_token_times(replies)
    counts = {"served": len(times), "refused": len(replies) - len(times)}
    if not times:
        return counts
    return counts | {
        "median_s": round(statistics.median(times), 3),
        "worst_s": round(max(times), 3),
        "median_to_idle": round(statistics.median(times) / idle_s, 2),
        "worst_to_bound": round(max(times) / bound_s, 2),
    }


async def measure(load: Flood, max_running: int, seconds: float) -> Json:
    await load.turn("a")  # warms every stage
    idle = await load.probe(PROBES["other"], seconds / 4, max_pause_s=1)
    idle_s, turn_s = statistics.median(_first_token_times(idle)), _turn_s(idle)
    rate = OVERLOAD * max_running / turn_s
    flood = asyncio.create_task(load.flood(rate))
    try:
        await asyncio.sleep(2 * turn_s)  # until the queue is full
        probes = await asyncio.gather(*(load.probe(k, seconds, turn_s) for k in PROBES.values()))
    finally:
        flood.cancel()
    flooded_turn_s = _turn_s([reply for replies in probes for reply in replies])
    bound_s = 2 * idle_s + flooded_turn_s
    return {
        "idle": {"first_token_s": round(idle_s, 3), "turn_s": round(turn_s, 2)},
        "flood": {"per_s": round(rate), "turn_s": round(flooded_turn_s, 2), **load.flood_replies},
        "bound_s": round(bound_s, 2),
    } | {name: _summary(got, idle_s, bound_s) for name, got in zip(PROBES, probes, strict=True)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to probe the flood")
    parser.add_argument("--max-num-seqs", type=int, help="default: that of configs/replay.yaml")
    parser.add_argument("--prompt-tokens", type=int, default=200)
    parser.add_argument("--reply-tokens", type=int, default=200)
    options = parser.parse_args()
    engine = {"max_num_seqs": options.max_num_seqs} if options.max_num_seqs else {}
    config = shipped_config("replay", engine=engine)
    settings = load_settings(config["applications"][0]["args"])
    vocabulary = load_vocabulary(settings.vocabulary_source, settings.model_family)
    text = f"{FIRST_WORD.decode()} {prose(Random(0), options.reply_tokens)}"
    script = vocabulary.encode(text)[: options.reply_tokens]
    with tempfile.TemporaryDirectory() as folder:
        keys_file = Path(folder, "keys.yaml")
        keys_file.write_text(json.dumps(KEYS))
        with Product({"KIMI_API_KEYS_FILE": str(keys_file)}) as product:
            load = Flood(product.start(config).port, script, options.prompt_tokens)
            result = asyncio.run(measure(load, settings.max_running_requests, options.seconds))
    print(json.dumps(result, indent=1))
    others = result["other"], result["higher_priority"]
    return int(any(other["refused"] or other["worst_to_bound"] > 1 for other in others))


if __name__ == "__main__":
    sys.exit(main())
