"""Kills replicas at seeded times under load, and compares each reply with the undisturbed one.

python -m loadtest.chaos --streams 1000 --kills 20
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import sys
from collections import Counter
from random import Random
from typing import Any

import psutil

from app.config.settings import load_settings
from app.kimi.vocabulary import Vocabulary, load_vocabulary
from loadtest import workload
from loadtest.scripts import write_file_script
from loadtest.servers import Product, shipped_config
from loadtest.wire import Reply, http_request, send

STAGES = ("Engine", "Parser", "Renderer")
CORE = "engine core"
VICTIMS = ("Engine", CORE, "Parser", "Parser", "Renderer")
USERS, DISTINCT_REQUESTS = 32, 64


def doubled_config(**args: Any) -> dict[str, Any]:
    """The replay config with two replicas of each stage that can fail over."""
    return shipped_config("replay", {stage: {"num_replicas": 2} for stage in STAGES}, **args)


def victims(product: Product, kind: str) -> list[psutil.Process]:
    """The live replicas of a stage, or their vLLM engine cores."""
    found = []
    cores = product.processes("VLLM::EngineCore")
    for replica in product.replicas("Engine" if kind == CORE else kind):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(replica["pid"])
            own = [child for child in process.children() if child in cores]
            if process.cmdline() and (own or kind not in ("Engine", CORE)):
                found.append(own[0] if kind == CORE else process)
    return found


def request_body(vocabulary: Vocabulary, seed: int) -> dict[str, Any]:
    """Most of the reply is one call. Every second script breaks the schema at its end, where only
    a grammar that kept its place can mend it. Every eighth reply is whole."""
    ids = write_file_script(vocabulary, 40, 260, seed).ids
    if seed % 2:
        ids[-4:-3] = vocabulary.encode('", "undeclared": 1}')
    return {
        "messages": workload.Conversation(Random(seed)).messages,
        "tools": workload.tools(8),
        "replay": {"token_ids": ids},
        "stream": seed % 8 != 7,
    }


def essence(reply: Reply) -> tuple[Any, ...] | None:
    """What must not change, or None for a reply that was lost."""
    turn = reply.turn
    if reply.status != 200 or turn.error or not turn.finish:
        return None
    usage = turn.usage["prompt_tokens"], turn.usage["completion_tokens"]
    return turn.reasoning, turn.content, turn.calls, turn.finish, usage


async def chaos(
    product: Product, vocabulary: Vocabulary, streams: int, kills: int, seed: int
) -> dict[str, Any]:
    bodies = [request_body(vocabulary, number) for number in range(DISTINCT_REQUESTS)]
    requests = list(map(http_request, bodies))
    expected = list(map(essence, await asyncio.gather(*(send(product.port, r) for r in requests))))
    if None in expected:
        raise AssertionError("a request failed before anything was killed")
    counts = Counter(streams=0, whole_replies=0, lost=0, changed=0)
    killed: Counter[str] = Counter()
    order = itertools.cycle(range(len(requests)))

    async def user() -> None:
        while counts["streams"] < streams or killed.total() < kills:
            number = next(order)
            got = essence(await send(product.port, requests[number]))
            counts["streams" if bodies[number]["stream"] else "whole_replies"] += 1
            counts["lost"] += got is None
            counts["changed"] += got not in (None, expected[number])

    async def killer(rng: Random) -> None:
        while killed.total() < kills:
            for kind in rng.sample(VICTIMS, len(VICTIMS))[: kills - killed.total()]:
                await asyncio.sleep(rng.uniform(4, 12))
                # Were each new Engine killed as it came, streams would rightly use up their
                # `max_resumes`. So an Engine is killed only while it has a peer.
                needed = 2 if kind in ("Engine", CORE) else 1
                while len(alive := await asyncio.to_thread(victims, product, kind)) < needed:
                    await asyncio.sleep(1)
                rng.choice(alive).kill()
                killed[kind] += 1
                print(f"Killed one {kind} of {len(alive)}", file=sys.stderr)

    await asyncio.gather(killer(Random(seed)), *(user() for _ in range(USERS)))
    resumed = product.replica_logs().count("resuming on another")
    return {**counts, "kills": killed.total(), "killed": dict(killed), "resumed": resumed}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1_000, help="at needed")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    config = doubled_config()
    settings = load_settings(config["applications"][0]["args"])
    vocabulary = load_vocabulary(settings.vocabulary_source, settings.model_family)
    with Product() as product:
        product.start(config)
        counts = asyncio.run(
            chaos(product, vocabulary, options.streams, options.kills, options.seed)
        )
    print(json.dumps(counts, indent=1))
    return int(bool(counts["lost"] or counts["changed"]))


if __name__ == "__main__":
    sys.exit(main())
