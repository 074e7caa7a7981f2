"""Failover between gangs. Serve takes seconds to remove the other ranks of a broken one."""

import pytest

from tests.stages.doubles import Cluster, until


async def gangs(count, ranks):
    cluster = await Cluster.start(engines=0)
    for _ in range(count):
        add_gang(cluster, ranks)
    return cluster


def add_gang(cluster, ranks):
    names = [cluster.add_engine().name for _ in range(ranks)]
    cluster.engines.gangs |= dict.fromkeys(names, names)


def mates(cluster, replica):
    names = cluster.engines.gangs[replica.name]
    return [cluster.engines.replicas[name] for name in names if name != replica.name]


@pytest.mark.parametrize("fault", ["replica", "core"])
async def test_a_stream_resumes_outside_the_broken_gang(fault):
    cluster = await gangs(2, ranks=4)
    call = cluster.send(cluster.answer(300))
    await until(lambda: call.progress.usage.completion > 20)
    victim = cluster.engines.busy()
    for mate in mates(cluster, victim):
        mate.core.paused = True  # they wait for the dead rank
    victim.kill() if fault == "replica" else victim.core.die()
    assert (await call.choice())["message"]["content"] == " on" * 300
    assert call.progress.failovers == ["Engine"]
    assert not any(mate.core.sequences for mate in mates(cluster, victim))


async def test_the_ranks_of_a_lone_gang_count_as_one_loss():
    cluster = await gangs(1, ranks=8)
    call = cluster.send(cluster.answer(300))
    await until(lambda: call.progress.usage.completion > 20)
    for replica in cluster.engines.replicas.values():
        replica.kill()
    await until(lambda: call.progress.failovers)
    add_gang(cluster, ranks=8)
    assert (await call.choice())["message"]["content"] == " on" * 300
    assert call.progress.failovers == ["Engine"]
