"""Shows routing and autoscaling on the replay worker.

python -m loadtest.scaling affinity   hit rate of three Engines, with and without cache affinity
python -m loadtest.scaling ramp       replica counts under a Locust load that rises and falls
"""

import argparse
import asyncio
import subprocess
import sys
import time
from pathlib import Path
from random import Random

from app.protocol.conversation import Json
from loadtest.harness.servers import BIN, Product, shipped_config
from loadtest.harness.wire import http_request, send
from loadtest.inputs import workload

USERS, TURNS, SYSTEM_TOKENS = 48, 8, 2_000
STAGES = ("Ingress", "Renderer", "Parser", "Engine")
# (users, seconds). The shipped delays suit a ten-minute model load; a ramp cannot wait for those.
RAMP = ((2, 20), (64, 210), (2, 150))
_FAST = {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 5, "downscale_delay_s": 20}
_FAST |= {"look_back_period_s": 15}


async def hit_rate(product: Product) -> float:
    """The share of prompt tokens that vLLM had cached, for agents that share a system prompt."""
    system = workload.prose(Random(0), SYSTEM_TOKENS)
    cached = prompt = 0

    async def user(seed: int) -> None:
        nonlocal cached, prompt
        conversation = workload.AgentConversation(Random(seed), 4_000, system)
        await asyncio.sleep(seed / 20)
        for _ in range(TURNS):
            body = {"messages": conversation.messages, "tools": workload.tools(16)}
            turn = (await send(product.port, http_request(body))).turn
            cached, prompt = cached + turn.cached_tokens, prompt + turn.usage["prompt_tokens"]
            conversation.add(turn)

    await asyncio.gather(*map(user, range(USERS)))
    return cached / prompt


def affinity() -> int:
    rates = []
    print("| Engines | Router | Hit rate | Relative to one Engine | Requests on each |")
    print("|" + "---|" * 5)
    for engines, ours in ((1, True), (3, True), (3, False)):
        config = shipped_config(
            "replay", {"Engine": {"num_replicas": engines}}, cache_affinity=ours
        )
        with Product() as product:
            rates.append(asyncio.run(hit_rate(product.start(config))))
            names = (f"Engine_{replica['replica_id']}" for replica in product.replicas("Engine"))
            spread = [product.replica_logs(name).count("Generated") for name in names]
        router = "cache affinity" if ours else "least loaded"
        print(f"| {engines} | {router} | {rates[-1]:.1%} | {rates[-1] / rates[0]:.2f} | {spread} |")
    return int(rates[1] < 0.95 * rates[0])


def ramp() -> int:
    scaling: dict[str, Json] = {
        "Ingress": {"target_ongoing_requests": 24},
        "Renderer": {"target_ongoing_requests": 0.05},
        "Parser": {"target_ongoing_requests": 24},
        "Engine": {"policy": {"policy_function": "app.scaling:engine_replicas"}},
    }
    deployments = {name: {"autoscaling_config": _FAST | own} for name, own in scaling.items()}
    history: list[dict[str, int]] = []
    failed, started = 0, time.monotonic()
    with Product() as product:
        product.start(shipped_config("replay", deployments, engine={"max_num_seqs": 48}))
        for users, seconds in RAMP:
            command = [
                BIN / "locust",
                "-f",
                Path(__file__).with_name("locustfile.py"),
                "--headless",
            ]
            command += ["--only-summary", f"-u{users}", "-r4", f"-t{seconds}", f"-H{product.url}"]
            with subprocess.Popen(list(map(str, [*command, "--stop-timeout=60"]))) as locust:
                while locust.poll() is None:
                    counts = {stage: len(product.replicas(stage)) for stage in STAGES}
                    if [counts] != history[-1:]:
                        history.append(counts)
                        print(f"{time.monotonic() - started:4.0f} s, {users} users: {counts}")
                    time.sleep(2)
            failed |= locust.returncode
    grew = all(max(counts[stage] for counts in history) > 1 for stage in STAGES)
    shrank = history[-1] == history[0]
    print(
        f"Every stage grew: {grew}. All shrank again: {shrank}. A request failed: {bool(failed)}."
    )
    return int(bool(failed) or not (grew and shrank))


def main() -> int:
    runs = {"affinity": affinity, "ramp": ramp}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", choices=runs)
    return runs[parser.parse_args().run]()


if __name__ == "__main__":
    sys.exit(main())
