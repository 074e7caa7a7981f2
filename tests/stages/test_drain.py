"""Draining an Engine for maintenance, through the real stages."""

from app.protocol.admission import Location
from app.scaling import PRESSURE
from tests.stages.doubles import Cluster, until
from tests.stages.test_sessions import CACHE, Agent, reported, skip  # noqa: F401


async def engine_named(cluster, name):
    await reported(cluster)
    (engine,) = [e for e in (await cluster.stages.ask_owner("status")).engines if e.name == name]
    return engine


async def test_it_serves_until_another_has_room_and_then_empties_with_no_wait():
    cluster = await Cluster.start(cache_tokens=CACHE)
    old, agents = cluster.engines[0], [Agent(cluster, task) for task in "ab"]
    assert await agents[0].passes()
    assert await cluster.stages.ask_owner("drain", old.name, True) == [old.name]
    assert not (await engine_named(cluster, old.name)).is_empty
    assert old.service.record_autoscaling_stats()[PRESSURE] > 1
    assert await agents[0].passes() and await agents[1].passes()

    old.core.paused = True
    running = agents[0].send()
    await until(lambda: old.core.sequences)
    new = cluster.add_engine()
    await reported(cluster)
    engine = await engine_named(cluster, old.name)
    assert (engine.sessions, engine.is_empty) == (0, False)
    old.core.paused = False
    assert (await running.choice())["finish_reason"] == "tool_calls"

    cluster.owner.kill()
    served = len(old.core.started)
    assert [await agent.passes() for agent in agents] == [True, True]
    for number in range(8):
        await cluster.send(
            cluster.answer(), messages=[{"role": "user", "content": str(number)}]
        ).task
    assert (len(old.core.started), len(new.core.started)) == (served, 10)
    assert (await engine_named(cluster, old.name)).is_empty

    await cluster.stages.ask_owner("drain", old.name, False)
    await reported(cluster)
    assert await Agent(cluster, "c").passes() and len(old.core.started) == served + 1


async def test_a_session_stays_while_no_other_engine_has_room():
    cluster = await Cluster.start(engines=2, cache_tokens=CACHE)
    await reported(cluster)
    agents, name = [Agent(cluster, task) for task in "abcd"], cluster.engines[0].name
    for agent in agents:
        await agent.turn()
    await cluster.stages.ask_owner("drain", name, True)
    assert (await engine_named(cluster, name)).sessions == 2
    assert [await agent.passes() for agent in agents] == [True] * 4


async def test_a_node_takes_the_gangs_of_its_engines_with_it():
    cluster = await Cluster.start(engines=3)
    places = [Location(["a"], "gang"), Location(["b"], "gang"), Location(["c"])]
    for engine, location in zip(cluster.engines.replicas.values(), places, strict=True):
        engine.service._location = location
    await reported(cluster)
    assert sorted(await cluster.stages.ask_owner("drain", "a", True)) == ["replica-0", "replica-1"]
    assert await cluster.stages.ask_owner("drain", "d", True) == []
