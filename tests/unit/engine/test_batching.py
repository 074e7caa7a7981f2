"""Our changes to vLLM's order of work. Each fault is also shown with its fix taken out."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from random import Random

import pytest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus

from app.engine.vllm import client
from app.engine.vllm.batching import BatchingScheduler
from tests.unit.engine.scheduling import Core, Setup, WrongKV

SETUPS = {
    "plain": Setup(),
    "sync": Setup(asynchronous=False),
    "drafts": Setup(drafts=True),
    "sync drafts": Setup(asynchronous=False, drafts=True),
    "drafts, small budget": Setup(drafts=True, budget=10),
    "hybrid": Setup(hybrid=True),
    "sync hybrid": Setup(asynchronous=False, hybrid=True),
    "hybrid drafts": Setup(hybrid=True, drafts=True, blocks=64),
    "offload": Setup(offload=True),
    "sync offload": Setup(asynchronous=False, offload=True),
    "offload drafts": Setup(offload=True, drafts=True),
    "images": Setup(encoder_cache=40),
}
SEEDS = range(9)


def converse(setup, seed):
    """Conversations that overfill the cache, with priorities, aborts and sit-outs."""
    core, rng = Core(setup, seed), Random(seed)
    scheduler, turns = core.scheduler, []
    for _ in range(400):
        if len(scheduler.requests) < 10 and rng.random() < 0.5:
            history = list(rng.choice(turns[-12:]).all_token_ids) if turns else []
            prompt = history[: rng.choice([0, 0, 40, 140])]
            prompt += rng.choices(range(1_000), k=rng.randint(1, setup.context - 2 - len(prompt)))
            places = range(0, len(prompt) - 40, 40) if setup.encoder_cache else ()
            images = [(at, rng.randint(10, 40)) for at in places if rng.random() < 0.5]
            length = min(rng.randint(1, 40), setup.context - len(prompt))
            turns.append(core.add(prompt, length, rng.randrange(3) - len(turns) // 3, images))
        if scheduler.running and rng.random() < 0.1:
            scheduler.sit_out(rng.choice(scheduler.running), rng.randint(1, 3))
        if turns and rng.random() < 0.03:
            scheduler.finish_requests(
                rng.choice(turns[-8:]).request_id, RequestStatus.FINISHED_ABORTED
            )
        core.step()
    assert core.finishes_within(1_000)
    return core.worker.seen


@pytest.mark.parametrize("name", SETUPS)
def test_every_request_reads_only_its_own_tokens_and_ends(name):
    seen = sum((converse(SETUPS[name], seed) for seed in SEEDS), Counter())
    assert seen["preemptions"] and seen["hits"]
    assert seen["loads"] or not SETUPS[name].offload


@pytest.mark.parametrize("name", ["plain", "sync", "drafts", "hybrid", "sync offload"])
def test_vllms_own_preemption_leaves_unwritten_blocks_in_the_cache(monkeypatch, name):
    monkeypatch.setattr(BatchingScheduler, "_preempting_from_the_end", nullcontext)
    with pytest.raises(WrongKV, match="block"):
        for seed in SEEDS:
            converse(SETUPS[name], seed)


@pytest.mark.parametrize("name", ["drafts", "drafts, small budget", "offload drafts"])
def test_mixed_numbers_of_drafts_would_attend_to_rejected_ones(monkeypatch, name):
    monkeypatch.setattr(BatchingScheduler, "_keep_drafts_uniform", lambda _: None)
    with pytest.raises(WrongKV, match="rejected drafts"):
        for seed in SEEDS:
            converse(SETUPS[name], seed)


ROOMY = Setup(blocks=400, context=800, encoder_cache=40)


def two_long_prompts_with_images():
    """The second stops inside its image, before the first has come to its own."""
    core = Core(ROOMY)
    core.add(range(600), images=[(400, 30)])
    core.step()
    core.add(range(1, 400), images=[(10, 30)])
    return core


def test_long_prompts_with_images_end():
    assert two_long_prompts_with_images().finishes_within(30)


def test_follow_ups_do_not_wait_for_long_prefills():
    def steps_to_first_token(**options):
        core = Core(ROOMY, **options)
        for first in range(3):
            core.add(range(first, 700))
            core.step()
        follow_up = core.add(range(10))
        return next(
            n for n in range(99) if follow_up.request_id in core.step().num_scheduled_tokens
        )

    assert steps_to_first_token() == 0
    assert steps_to_first_token(scheduler_class=AsyncScheduler) > 20
    assert steps_to_first_token(long_prefill_token_threshold=24) > 20


@pytest.fixture
def stall_after(monkeypatch):
    """What the watchdog shows after 100 steps of a second each."""

    def run(core):
        now = 0
        monkeypatch.setattr(client.time, "monotonic", lambda: now)
        watchdog = client.Watchdog()
        core.step()
        while (now := now + 1) < 100:
            core.step()
            watchdog.stepped(core.stats.step_counter)
        return watchdog.stall_s

    return run


def test_the_watchdog_sees_a_deadlock(monkeypatch, stall_after):
    monkeypatch.setattr(BatchingScheduler, "_holds_an_image", lambda *_: False)
    assert stall_after(two_long_prompts_with_images()) > 80


def test_the_watchdog_sees_a_request_that_can_never_start(stall_after):
    core = Core(replace(ROOMY, blocks=10))
    core.add(range(200))
    assert stall_after(core) > 80


def test_the_watchdog_lets_a_request_wait_for_its_grammar(stall_after):
    core = Core(ROOMY)
    request = core.add(range(10), structured_outputs=StructuredOutputsParams(grammar="slow"))
    assert stall_after(core) == 1 and not request.num_computed_tokens


def test_the_watchdog_lets_requests_wait_for_a_kv_load_and_its_blocks(monkeypatch, stall_after):
    core = Core(Setup(offload=True, blocks=30))
    for first in (0, 1):  # the second evicts the first
        core.add(range(first, 190))
        assert core.finishes_within(20)
    monkeypatch.setattr(core.worker, "_transfer", lambda _: None)
    requests = [core.add(range(first, 190)) for first in (0, 2)]
    assert stall_after(core) == 1
    assert [request.status.name for request in requests] == ["WAITING_FOR_REMOTE_KVS", "WAITING"]
