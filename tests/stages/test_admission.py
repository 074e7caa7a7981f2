"""Who is refused, who waits and who goes first, through the real stages."""

import asyncio

import pytest

from app.protocol.context import Caller
from app.protocol.errors import ApiError
from app.protocol.progress import Phase, Wait
from app.scaling import PRESSURE
from app.transport import retry
from tests.stages.doubles import Cluster, until
from tests.support import WEATHER, call

CACHE = 10_000  # room for two of the conversations below


def task(name, words=0):
    return [{"role": "user", "content": f"Task {name}." + " word" * words}]


async def fill(cluster, name, count, **options):
    calls = [
        cluster.send(cluster.answer(), id=f"{name}{i}", messages=task(f"{name}{i}"), **options)
        for i in range(count)
    ]
    await until(lambda: all(c.phases or c.task.done() for c in calls))
    return calls


def refused(calls):
    return sum(c.task.done() and c.task.exception() is not None for c in calls)


async def paused(**args):
    cluster = await Cluster.start(engine={"max_num_seqs": 2}, max_waiting_requests=8, **args)
    for engine in cluster.engines.replicas.values():
        engine.core.paused = True
    return cluster


async def test_no_request_is_refused_while_any_engine_has_room():
    cluster = await paused(engines=4)
    cluster.engines[0].core.die()
    assert refused(await fill(cluster, "a", 30)) == 0
    (extra,) = await fill(cluster, "b", 1)
    assert extra.task.exception().status == 429


async def test_a_flood_does_not_delay_another_key_and_priority_goes_first():
    cluster = await paused()
    flood = await fill(cluster, "flood", 50, caller=Caller("script"))
    assert refused(flood) == 40
    others = await fill(cluster, "quiet", 1, caller=Caller("person"))
    others += await fill(cluster, "urgent", 1, caller=Caller("on-call", priority=1))
    assert refused(await fill(cluster, "batch", 1, caller=Caller("batch", priority=-1))) == 1
    core = cluster.engines[0].core
    core.paused = False
    await asyncio.gather(*(c.task for c in flood + others), return_exceptions=True)
    assert core.started[:4] == ["urgent0", "flood0", "quiet0", "flood1"]
    assert core.started[4:] == [f"flood{i}" for i in range(2, 10)]


class Agent:
    def __init__(self, cluster, name):
        self.cluster, self.messages = cluster, task(name, 3_700)

    def send(self, calls_tool=True):
        kimi = self.cluster.kimi
        ids = kimi.turn_ids("get_weather", '{"city": "Oslo"}')
        ids = ids if calls_tool else self.cluster.answer()
        return self.cluster.send(ids, messages=self.messages, tools=[WEATHER])

    async def turn(self, calls_tool=True):
        sent = self.send(calls_tool)
        await sent.task
        call_id = f"functions.get_weather:{len(self.messages)}"
        result = {"role": "tool", "tool_call_id": call_id, "content": "ok"}
        self.messages = [
            *self.messages,
            {"role": "assistant", "tool_calls": [call(call_id)]},
            result,
        ]
        return sent


async def full_cache(**args):
    cluster = await Cluster.start(cache_tokens=CACHE, **args)
    agents = [Agent(cluster, name) for name in "ab"]
    for agent in agents * 2:
        assert Phase.WAITING not in (await agent.turn()).phases
    return cluster, agents


async def test_a_cold_conversation_waits_while_live_ones_and_small_requests_go_on():
    cluster, (first, second) = await full_cache(replay_speed=40)
    engine = cluster.engines[0].service
    idle_pressure = engine.record_autoscaling_stats()[PRESSURE]
    cold = Agent(cluster, "c").send()
    await until(lambda: cold.phases)
    assert engine.record_autoscaling_stats()[PRESSURE] > 1 > idle_pressure > 0.8
    small = cluster.send(cluster.answer())
    await small.task
    for sent in (small, await first.turn(), await second.turn(calls_tool=False)):
        assert Phase.WAITING not in sent.phases
    assert cold.phases == [Phase.WAITING]
    await cold.task  # the second has answered, so its place is not kept for long
    assert cold.progress.waits[Wait.ADMISSION] > 0


async def test_a_long_wait_ends_in_a_429():
    cluster, _ = await full_cache(admission_wait_s=0.2)
    cold = Agent(cluster, "c").send()
    with pytest.raises(ApiError, match="keeps its turn") as refusal:
        await cold.task
    assert (refusal.value.status, cold.phases) == (429, [Phase.WAITING])


async def test_a_waiting_conversation_moves_to_a_new_engine(monkeypatch):
    monkeypatch.setattr(retry, "LOOK_ELSEWHERE_S", 0.05)
    cluster, _ = await full_cache()
    cold = Agent(cluster, "c").send()
    await until(lambda: cold.phases)
    added = cluster.add_engine()
    await cold.task
    assert len(added.core.started) == 1


async def test_conversations_fill_every_engine_before_one_waits_and_then_stay_put():
    cluster = await Cluster.start(cache_tokens=CACHE, engines=3)
    agents = [Agent(cluster, name) for name in range(6)]
    for _ in range(2):
        for agent in agents:
            assert Phase.WAITING not in (await agent.turn()).phases
    assert [len(engine.core.started) for engine in cluster.engines.replicas.values()] == [4] * 3


async def test_the_switch_turns_it_off_without_a_restart():
    cluster, _ = await full_cache()
    await cluster.engines[0].service.reconfigure({"admit_by_conversation": False})
    assert Phase.WAITING not in (await Agent(cluster, "c").turn()).phases
