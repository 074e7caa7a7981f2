"""Gangs of data-parallel ranks, on Serve's gang scheduling and vLLM's coordinator."""

import asyncio
import re
from random import Random

import psutil
import pytest
import yaml

from loadtest.chaos import CORE, chaos, doubled_config, victims
from loadtest.harness.servers import edited_config, title_of, wait_for
from loadtest.inputs import workload
from tests.e2e.client import disturbed, post, scripted, total
from tests.e2e.test_failover import assert_survive, resumes
from tests.support import pipeline, tokenizer_for


def test_a_conversation_stays_on_the_rank_that_has_its_cache(gang):
    conversations = [workload.AgentConversation(Random(seed), 2_000) for seed in range(16)]

    def take_turn(conversation):
        usage = post(gang, {"messages": conversation.messages, "max_tokens": 3}).json()["usage"]
        conversation.add_made_up_turn()
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    firsts, seconds = list(map(take_turn, conversations)), list(map(take_turn, conversations))
    assert all(
        cached > prompt - 128 for (prompt, _), (_, cached) in zip(firsts, seconds, strict=True)
    )

    def prompt_tokens():
        return [total(gang, "vllm_prompt_tokens_total", engine=rank) for rank in "01"]

    sent = sum(prompt for prompt, _ in firsts + seconds)
    wait_for(lambda: sum(prompt_tokens()) == sent, 60, "each rank's statistics")
    assert min(prompt_tokens()) > 0


@pytest.mark.soak
def test_a_rank_takes_its_gang_with_it_and_the_calls_wait_for_the_next(gang):
    before = {replica["replica_id"] for replica in gang.replicas("Engine")}
    cores = victims(gang, CORE)

    def kill_a_rank():
        victims(gang, "Engine")[0].kill()

    assert_survive(gang, kill_a_rank)
    gang.wait_until_settled()
    assert before.isdisjoint(replica["replica_id"] for replica in gang.replicas("Engine"))
    assert not any(map(title_of, cores))


def doubled(min_replicas=4):
    config = doubled_config("replay-gang", tokenizer=tokenizer_for("k2.6"), stall_timeout_s=15)
    scaling = {"min_replicas": min_replicas, "max_replicas": 4, "downscale_delay_s": 1}
    scaling["policy"] = {"policy_function": "app.scaling:engine_replicas"}
    return edited_config(yaml.safe_dump(config), {"Engine": {"autoscaling_config": scaling}})


@pytest.fixture
def gangs(launcher):
    server = launcher.shared("gangs", doubled())
    server.wait_until_settled()
    return server


def vllm_processes(server):
    return [process for process in server.processes("VLLM::") if title_of(process)]


@pytest.mark.soak
@pytest.mark.parametrize(("kind", "fault"), [("Engine", "kill"), (CORE, "kill"), (CORE, "suspend")])
def test_a_whole_gangs_calls_resume_on_the_other(gangs, kind, fault):
    before, replicas = resumes(gangs, "Engine"), {r["replica_id"] for r in gangs.replicas("Engine")}
    processes = len(vllm_processes(gangs))
    assert_survive(gangs, getattr(victims(gangs, kind)[0], fault))
    assert resumes(gangs, "Engine") > before

    def survivors():
        return replicas & {replica["replica_id"] for replica in gangs.replicas("Engine", None)}

    wait_for(lambda: len(survivors()) == 2 and gangs.settled(), 400, "one new gang")
    assert len(vllm_processes(gangs)) == processes, "the old gang left no core or coordinator"


@pytest.mark.soak
def test_the_chaos_run_loses_nothing(gangs):
    vocabulary = pipeline("k2.6").vocabulary
    counts = asyncio.run(chaos(gangs, vocabulary, 50, kills=3, seed=1, config="replay-gang"))
    print(counts)
    assert (counts["lost"], counts["changed"]) == (0, 0)


@pytest.mark.soak
def test_a_gang_drains_as_a_whole(gangs, launcher):
    """Its idle rank must keep stepping for as long as the other has a stream."""
    launcher.forget()
    words, before = " on" * 2_500, resumes(gangs, "Engine")
    body = scripted(pipeline("k2.6").ids(words), stream=True, reasoning_effort="none")
    old = [psutil.Process(replica["pid"]) for replica in gangs.replicas("Engine")]

    def scale_down():
        gangs.deploy(doubled(min_replicas=2))  # one rank's load rounds up to one gang
        wait_for(lambda: len(gangs.replicas("Engine", "STOPPING")) == 2, 40, "a gang to drain")

    gang_of = dict(re.findall(r"kimi_Engine (\w+) .*rank \d+ of gang (\w+)", gangs.replica_logs()))
    one_per_gang = {}
    for key in map(str, range(32)):  # a cache key leads to the same rank each time
        stream = body | {"prompt_cache_key": key, "repetition_detection": {}}
        probe = post(gangs, stream | {"stream": False, "max_tokens": 1})
        line = rf"kimi_Engine (\w+) .*Request {probe.headers['x-request-id']}"
        found = wait_for(
            lambda line=line: re.search(line, gangs.replica_logs()), 10, "its log line"
        )
        one_per_gang[gang_of[found[1]]] = stream
    assert len(one_per_gang) == 2

    replies = disturbed(gangs, list(one_per_gang.values()), b" on", scale_down)
    assert [(reply.turn.content, reply.turn.finish) for reply in replies] == [(words, "stop")] * 2
    assert resumes(gangs, "Engine") == before
    wait_for(lambda: sum(bool(title_of(process)) for process in old) == 2, 60, "that gang to end")
    wait_for(lambda: len(vllm_processes(gangs)) == 3, 30, "two cores and their coordinator")
