"""Who is refused by a full batch, and who goes first in it, through the real stages."""

import asyncio

from app.protocol.context import Caller
from tests.stages.doubles import Cluster, until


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
