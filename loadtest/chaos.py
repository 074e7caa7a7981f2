"""Kills replicas at seeded times under load, and compares each reply with the undisturbed one.

python -m loadtest.chaos --streams 1000 --kills 20
python -m loadtest.chaos --config replay-gang     or replay-split
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import sys
import uuid
from collections import Counter
from random import Random
from typing import Any

import psutil

from app.config.document import load_config
from app.config.stages import VLLM_STAGES
from app.kimi.vocabulary import Vocabulary, load_vocabulary
from loadtest.harness.servers import Product, shipped_config
from loadtest.harness.wire import RawReply, http_request, send
from loadtest.inputs import workload
from loadtest.inputs.scripts import write_file_script

CORE, PREFILL_CORE = "engine core", "Prefill's engine core"
_STAGE_OF_CORE = {CORE: "Engine", PREFILL_CORE: "Prefill"}
VICTIMS = {  # by config
    "replay": ("Engine", CORE, "Parser", "Parser", "Renderer"),
    "replay-gang": ("Engine", CORE, "Parser"),
    "replay-split": ("Prefill", PREFILL_CORE, "Engine", CORE, "Parser"),
}
# Each request of the run goes to a Prefill replica, and spends several steps there.
_BUSY_PREFILL = {
    "min_tokens": 256,
    "max_open_requests": 64,
    "engine": {"max_num_batched_tokens": 256},
}
USERS, DISTINCT_REQUESTS = 32, 64


def doubled_config(name: str = "replay", **args: Any) -> dict[str, Any]:
    """A replay config with two replicas, or two gangs, of each stage that can fail over."""
    settings = load_config(name).settings
    counts = {"Engine": 2 * settings.topology.data_parallel_size, "Parser": 2, "Renderer": 2}
    if settings.prefill:
        counts["Prefill"], args = 2, {"prefill": _BUSY_PREFILL} | args
    return shipped_config(name, {stage: {"num_replicas": n} for stage, n in counts.items()}, **args)


def victims(product: Product, kind: str) -> list[psutil.Process]:
    """The live replicas of a stage, or their vLLM engine cores."""
    found, stage = [], _STAGE_OF_CORE.get(kind, kind)
    cores = product.processes("VLLM::EngineCore")
    for replica in product.replicas(stage):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(replica["pid"])
            own = [child for child in process.children() if child in cores]
            if process.cmdline() and (own or stage not in VLLM_STAGES):
                found.append(process if kind == stage else own[0])
    return found


def request_body(vocabulary: Vocabulary, seed: int) -> dict[str, Any]:
    """Most of the reply is one call. Every second script breaks the schema at its end, where only
    a grammar that kept its place can mend it. Every eighth reply is whole."""
    ids = write_file_script(vocabulary, 40, 260, seed).ids
    if seed % 2:
        ids[-4:-3] = vocabulary.encode('", "undeclared": 1}')
    return {
        "messages": workload.AgentConversation(Random(seed)).messages,
        "tools": workload.tools(8),
        "replay": {"token_ids": ids},
        "stream": seed % 8 != 7,
    }


def essence(reply: RawReply) -> tuple[Any, ...] | None:
    """What must not change, or None for a reply that was lost."""
    turn = reply.turn
    if reply.status != 200 or turn.error or not turn.finish:
        return None
    usage = turn.usage["prompt_tokens"], turn.usage["completion_tokens"]
    calls = [(call.name, call.arguments) for call in turn.calls]  # an id is its request's own
    return turn.reasoning, turn.content, calls, turn.finish, usage


async def chaos(
    product: Product,
    vocabulary: Vocabulary,
    streams: int,
    kills: int,
    seed: int,
    config: str = "replay",
) -> dict[str, Any]:
    settings, kinds = load_config(config).settings, VICTIMS[config]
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
            request = requests[number]
            if settings.prefill:  # a cached prompt would stay in the Engine
                request = http_request(bodies[number] | {"cache_salt": uuid.uuid4().hex})
            got = essence(await send(product.port, request))
            counts["streams" if bodies[number]["stream"] else "whole_replies"] += 1
            counts["lost"] += got is None
            counts["changed"] += got not in (None, expected[number])

    async def killer(rng: Random) -> None:
        while killed.total() < kills:
            for kind in rng.sample(kinds, len(kinds))[: kills - killed.total()]:
                await asyncio.sleep(rng.uniform(4, 12))
                # Were each new Engine killed as it came, streams would rightly use up their
                # `max_resumes`. So an Engine is killed only while it has a peer in another gang.
                needed = 2 * settings.topology.data_parallel_size if kind in ("Engine", CORE) else 1
                while len(alive := await asyncio.to_thread(victims, product, kind)) < needed:
                    await asyncio.sleep(1)
                rng.choice(alive).kill()
                killed[kind] += 1
                print(f"Killed one {kind} of {len(alive)}", file=sys.stderr)

    await asyncio.gather(killer(Random(seed)), *(user() for _ in range(USERS)))
    logs = product.replica_logs()
    counts["resumed"] = logs.count("resuming on another")
    if settings.prefill:
        counts["remote_prefills"] = logs.count("from a Prefill replica")
        counts["fallbacks"] = logs.count("prefilled in the Engine")
    return {**counts, "kills": killed.total(), "killed": dict(killed)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1_000, help="at least this many")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", choices=VICTIMS, default="replay")
    options = parser.parse_args()
    settings = load_config(options.config).settings
    vocabulary = load_vocabulary(settings.vocabulary_source, settings.model_family)
    with Product() as product:
        product.start(doubled_config(options.config))
        counts = asyncio.run(
            chaos(product, vocabulary, options.streams, options.kills, options.seed, options.config)
        )
    print(json.dumps(counts, indent=1))
    return int(bool(counts["lost"] or counts["changed"]))


if __name__ == "__main__":
    sys.exit(main())
