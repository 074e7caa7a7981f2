"""Measures one key's time to first token while another key floods the server.

    python -m loadtest.fairness

The flood keeps five times as many requests open as the Engine runs at once, and retries a 429
after 0.1 s. Every request starts a new conversation, which is the kind that waits longest. The
exit status is 1 if another key was refused, or waited longer than twice its idle time to first
token plus one turn.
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
from loadtest.servers import Product, shipped_config
from loadtest.turns import Json
from loadtest.wire import Reply, http_request, send
from loadtest.workload import prose

KEYS_FILE = """
- {name: flooder, key: flooder}
- {name: other, key: other}
- {name: urgent, key: urgent, priority: 1}
"""
FIRST_WORD = b"First"
RETRY_S = 0.1


class Load:
    def __init__(self, port: int, script: list[int], prompt_tokens: int) -> None:
        self.flood_replies: Counter[str] = Counter()
        self._port, self._script, self._prompt_tokens = port, script, prompt_tokens
        self._rng = Random(0)

    async def turn(self, key: str) -> Reply:
        messages = [{"role": "user", "content": prose(self._rng, self._prompt_tokens)}]
        body = {"messages": messages, "stream": True, "replay": {"token_ids": self._script}}
        return await send(self._port, http_request(body, key=key))

    async def flood(self) -> None:
        while True:
            served = _was_served(await self.turn("flooder"))
            self.flood_replies["served" if served else "refused"] += 1
            await asyncio.sleep(0 if served else RETRY_S)

    async def probe(self, key: str, seconds: float) -> list[Reply]:
        """One turn after another, with pauses that keep it out of step with the flood."""
        replies, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline:
            replies.append(await self.turn(key))
            await asyncio.sleep(self._rng.random())
        return replies


def _was_served(reply: Reply) -> bool:
    return reply.status == 200 and b"data: [DONE]" in reply.body


def _first_token_times(replies: list[Reply]) -> list[float]:
    return [r.times_from(FIRST_WORD)[0] - r.sent for r in replies if _was_served(r)]


def _summary(replies: list[Reply], idle_s: float, bound_s: float) -> Json:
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


async def measure(load: Load, flood_size: int, seconds: float) -> Json:
    await load.turn("other")  # warms every stage
    idle = await load.probe("other", seconds / 2)
    idle_s = statistics.median(_first_token_times(idle))
    turn_s = statistics.median(reply.arrivals[-1][0] - reply.sent for reply in idle)
    flood = [asyncio.create_task(load.flood()) for _ in range(flood_size)]
    try:
        await asyncio.sleep(2 * turn_s)  # until the queue is full
        # The flooder's own probe shows what everyone would get if keys were not told apart.
        keys = ("other", "urgent", "flooder")
        probes = await asyncio.gather(*(load.probe(key, seconds) for key in keys))
    finally:
        for task in flood:
            task.cancel()
    bound_s = 2 * idle_s + turn_s
    return {
        "idle": {"first_token_s": round(idle_s, 3), "turn_s": round(turn_s, 3)},
        "bound_s": round(bound_s, 3),
        "flood": {"open": flood_size, **load.flood_replies},
    } | {key: _summary(replies, idle_s, bound_s) for key, replies in zip(keys, probes, strict=True)}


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
        keys_file.write_text(KEYS_FILE)
        with Product({"KIMI_API_KEYS_FILE": str(keys_file)}) as product:
            load = Load(product.start(config).port, script, options.prompt_tokens)
            result = asyncio.run(measure(load, 5 * settings.max_running_requests, options.seconds))
    print(json.dumps(result, indent=1))
    others = result["other"], result["urgent"]
    return int(any(other["refused"] or other["worst_to_bound"] > 1 for other in others))


if __name__ == "__main__":
    sys.exit(main())
