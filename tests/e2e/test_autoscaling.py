"""The Engine's autoscaler on real Ray Serve, with a cache and a batch that are nearly empty."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtest.harness.servers import START_TIMEOUT_S, shipped_config, wait_for
from tests.e2e.client import post, scripted
from tests.support import pipeline, tokenizer_for, tool

pytestmark = pytest.mark.soak
SCALING = {
    "min_replicas": 1,
    "max_replicas": 2,
    "policy": {"policy_function": "app.scaling:engine_replicas"},
    "look_back_period_s": 15,
    "upscale_delay_s": 5,
    "downscale_delay_s": 20,
}


def take_turn(server, session, words):
    kimi = pipeline("k2.6")
    ids = [*kimi.ids(" ".join(map(str, range(words))), "</think>"), *kimi.call_ids("wait", "{}")]
    request = scripted([*ids, kimi.stop], tools=[tool("wait")])
    reply = post(server, request, headers={"session-id": f"agent-{session}"})
    assert reply.status_code == 200, reply.text


def test_slow_streams_add_an_engine_and_its_removal_strands_no_session(launcher):
    config = shipped_config(
        "replay",
        {"Engine": {"autoscaling_config": SCALING}},
        tokenizer=tokenizer_for("k2.6"),
        replay_step_ms=50,  # 20 tokens a second, where the target is 30
    )
    server, done = launcher.fresh().start(config), threading.Event()

    def work(session):
        while not done.is_set():
            take_turn(server, session, words=100)

    with ThreadPoolExecutor(12) as pool:
        agents = [pool.submit(work, session) for session in range(12)]
        try:
            wait_for(lambda: len(server.replicas("Engine")) == 2, START_TIMEOUT_S, "two Engines", 2)
            logs = [f"Engine_{replica['replica_id']}" for replica in server.replicas("Engine")]

            def both_have_sessions():
                take_turn(server, next(newcomers), words=1)
                return all("Generated" in server.replica_logs(name) for name in logs)

            newcomers = iter(range(12, 40))
            wait_for(both_have_sessions, 60, "a session on the new Engine", 2)
        finally:
            done.set()
        for agent in agents:
            agent.result()
    wait_for(lambda: len(server.replicas("Engine", None)) == 1, 400, "one Engine", 2)
    for session in range(next(newcomers)):
        take_turn(server, session, words=1)
