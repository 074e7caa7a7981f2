"""The prefill/decode split, over engine cores that pass leases as NIXL does."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from app.engine import metrics
from app.engine.service import EngineService
from app.engine.split import remote as remote_prefill
from app.engine.split.prefill import PrefillService
from app.engine.split.remote import RemotePrefill
from tests.stages.doubles import Cluster, FakeCore, FakeDeployment, until

LONG = [{"role": "user", "content": " word" * 3_000}]
ANSWER = " on" * 20


class PrefillCore(FakeCore):
    def __init__(self, leases):
        super().__init__(131_072, max_running=1)
        self._leases, self.prompts = leases, []

    async def add(self, generation, sequences, order):
        (sequence,) = sequences
        assert sequence.kv_transfer_params == {"do_remote_decode": True}
        assert generation.grammar is None
        assert generation.sampling.max_tokens == len(sequence.choice.generated) + 1
        self.prompts.append(generation.prompt_tokens + len(sequence.choice.generated))
        self._scripts[sequence], self._orders[sequence] = [0], order
        return generation.prompt_tokens

    def _finish(self, sequence):
        self._leases[sequence.id] = self.prompts[-1]
        sequence.kv_transfer_params = {"remote_request_id": sequence.id}
        super()._finish(sequence)


class DecodeCore(FakeCore):
    def __init__(self, leases):
        super().__init__(131_072, max_running=256)
        self._leases, self.additions, self.can_add = leases, [], asyncio.Event()
        self.can_add.set()

    async def add(self, generation, sequences, order):
        await self.can_add.wait()
        self.additions.append((len(sequences), len(self.started)))
        for sequence in sequences:
            if params := sequence.kv_transfer_params:
                sequence.transferred_tokens = self._leases.pop(params["remote_request_id"], 0)
        return await super().add(generation, sequences, order)

    async def release(self, kv_transfer_params):
        del self._leases[kv_transfer_params["remote_request_id"]]


@pytest.fixture
def results(monkeypatch):
    counts = Counter()
    counter = SimpleNamespace(inc=lambda _, tags: counts.update([tags["result"]]))
    monkeypatch.setattr(metrics, "remote_prefills", lambda: counter)
    monkeypatch.setattr(remote_prefill, "REPLICA_WAIT_S", 0.1)
    return counts


async def split(engines=1, prefills=1, **prefill):
    cluster = await Cluster.start(engines=0, prefill={"min_tokens": 1_000} | prefill)
    settings, cluster.prefills, cluster.leases = cluster.kimi.settings, FakeDeployment(), {}
    for _ in range(prefills):
        core = PrefillCore(cluster.leases)
        cluster.prefills.add(PrefillService(settings, core)).core = core
    for _ in range(engines):
        core = DecodeCore(cluster.leases)
        remote = RemotePrefill(settings, core, cluster.prefills)
        await remote.listen("127.0.0.1")
        name = cluster.engines.new_name()
        replica = cluster.engines.add(EngineService(settings, core, name, remote), name)
        replica.core, core.on_step = core, replica.service.step_done
    return cluster


async def content(call, choice=0):
    return (await call.choice(choice))["message"]["content"]


def followed_by(words):
    reply = {"role": "assistant", "content": "Yes."}
    return [*LONG, reply, {"role": "user", "content": " more" * words}]


async def test_only_a_long_uncached_prompt_goes_to_the_prefill(results):
    cluster = await split()
    prompts = cluster.prefills[0].core.prompts
    for messages, remote in [
        ([{"role": "user", "content": "Hello"}], 0),
        (LONG, 1),
        (followed_by(200), 1),
        (followed_by(5_000), 2),
        (followed_by(6_500), 2),  # over min_tokens, but the Prefill might redo five times as many
    ]:
        assert await content(cluster.send(cluster.answer(), messages=messages)) == ANSWER
        assert (len(prompts), results) == (remote, Counter(transferred=remote))
    await until(lambda: not cluster.prefills[0].calls)
    assert not cluster.leases


async def test_the_other_choices_start_once_the_first_has_the_cache(results):
    cluster = await split()
    call = cluster.send(cluster.answer(), messages=LONG, n=3)
    assert [await content(call, choice) for choice in range(3)] == [ANSWER] * 3
    assert cluster.engines[0].core.additions == [(1, 0), (2, 1)]
    assert results == {"transferred": 1}


@pytest.mark.parametrize("peers", [0, 1])
@pytest.mark.parametrize("fault", ["replica", "core", "link"])
async def test_a_prefill_that_is_lost_costs_only_time(results, fault, peers):
    cluster = await split(prefills=1 + peers)
    cores = [replica.core for replica in cluster.prefills.replicas.values()]
    for core in cores:
        core.paused = True
    call = cluster.send(cluster.answer(), messages=LONG)
    await until(lambda: call.data)  # the response starts, so the client gets keep-alives
    victim = cluster.prefills.busy()
    faults = {"replica": victim.kill, "core": victim.core.die, "link": victim.break_connections}
    faults[fault]()
    for core in cores:
        core.paused = core is victim.core
    assert await content(call) == ANSWER
    assert results == {"transferred" if peers else "lost": 1}


@pytest.mark.parametrize("state", ["absent", "frozen", "dead core"])
async def test_without_a_working_prefill_the_engine_does_it(results, state):
    cluster = await split(prefills=int(state != "absent"))
    if state == "frozen":
        cluster.prefills[0].freeze()
    elif state == "dead core":
        cluster.prefills[0].core.die()
    assert await content(cluster.send(cluster.answer(), messages=LONG)) == ANSWER
    assert results == {"unavailable": 1}


async def test_a_full_prefill_is_passed_over(results):
    cluster = await split(max_open_requests=1)
    core = cluster.prefills[0].core
    core.paused = True
    first = cluster.send(cluster.answer(), messages=LONG, cache_salt="first")
    await until(lambda: core.prompts)
    assert await content(cluster.send(cluster.answer(), messages=LONG)) == ANSWER
    core.paused = False
    assert await content(first) == ANSWER
    assert results == {"full": 1, "transferred": 1}


async def test_an_expired_lease_counts_as_a_fallback(results):
    cluster = await split()
    can_add = cluster.engines[0].core.can_add
    can_add.clear()
    call = cluster.send(cluster.answer(), messages=LONG)
    await until(lambda: cluster.leases)
    await asyncio.sleep(0.05)
    assert cluster.prefills[0].calls, "a replica that drains must wait for the transfer"
    cluster.leases.clear()
    can_add.set()
    assert await content(call) == ANSWER
    assert results == {"transfer_failed": 1}


@pytest.mark.parametrize("is_prefilled", [False, True])
async def test_an_abort_frees_both_sides(results, is_prefilled):
    cluster = await split()
    prefill, engine = cluster.prefills[0], cluster.engines[0]
    prefill.core.paused = not is_prefilled
    engine.core.can_add.clear()
    call = cluster.send(cluster.answer(), messages=LONG)
    await until(lambda: cluster.leases if is_prefilled else prefill.core.sequences)
    await asyncio.sleep(0.05)
    call.task.cancel()
    await until(lambda: not (prefill.calls or engine.calls))
    assert not (cluster.leases or prefill.core.sequences or engine.core.sequences or results)


async def test_a_resumed_stream_gets_a_new_lease_that_covers_its_tokens(results):
    cluster = await split(engines=2)
    call = cluster.send(cluster.answer(300), messages=LONG)
    await until(lambda: call.progress.usage.completion > 20)
    cluster.engines.busy().core.die()
    assert await content(call) == " on" * 300
    first, second = cluster.prefills[0].core.prompts
    assert second > first + 20 and results == {"transferred": 2}
