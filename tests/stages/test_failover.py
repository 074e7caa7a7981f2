"""Streams through the real stages and transport, while replicas die and freeze."""

import asyncio
import gc
import json

import pytest

from app.protocol.errors import ApiError
from app.protocol.progress import Phase
from app.protocol.stream import Outcome
from app.transport import client, inbox, retry
from tests.stages.doubles import Cluster, until
from tests.support import WRITE, calls_of

ARGUMENTS = json.dumps({"path": "a", "content": "line\n" * 60})
ONCE_EACH = [Phase.PREFILLING, Phase.DECODING, Phase.COMPLETE]
FAULTS = {
    "engine killed": ("Engine", lambda cluster: cluster.engines.busy().kill()),
    "core died": ("Engine", lambda cluster: cluster.engines.busy().core.die()),
    "connection broke": ("Engine", lambda cluster: cluster.engines.busy().break_connections()),
    "parser killed": ("Parser", lambda cluster: cluster.parsers.busy().kill()),
}


async def in_a_call(cluster, **fields):
    call = cluster.send(cluster.kimi.turn_ids("write_file", ARGUMENTS), tools=[WRITE], **fields)
    await until(lambda: b"line" in call.data)
    return call


async def assert_whole(call, choices=1):
    for index in range(choices):
        assert calls_of(await call.choice(index)) == [("write_file", ARGUMENTS)]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("fault", FAULTS)
async def test_a_call_resumes_unchanged_and_has_one_first_token(fault, n):
    stage, inject = FAULTS[fault]
    cluster = await Cluster.start(engines=2, parsers=2)
    call = await in_a_call(cluster, n=n)
    inject(cluster)
    await assert_whole(call, n)
    assert (call.progress.failovers, call.phases) == ([stage], ONCE_EACH)
    assert call.progress.usage.completion == n * len(cluster.kimi.turn_ids("write_file", ARGUMENTS))


@pytest.mark.parametrize("fault", ["engine killed", "core died"])
async def test_a_lone_engine_is_waited_for_and_its_death_counts_once(fault):
    cluster = await Cluster.start(max_resumes=1)
    call = await in_a_call(cluster)
    FAULTS[fault][1](cluster)
    await until(lambda: call.progress.failovers)
    cluster.add_engine()
    await assert_whole(call)
    assert call.progress.failovers == ["Engine"]


async def test_a_second_death_is_an_error_when_one_resume_is_allowed():
    cluster = await Cluster.start(engines=3, max_resumes=1)
    call = await in_a_call(cluster)
    cluster.engines.busy().kill()
    seen = call.progress.usage.completion
    await until(lambda: call.progress.usage.completion > seen + 5)
    cluster.engines.busy().kill()
    with pytest.raises(ApiError, match="2 Engine replicas failed"):
        await call.task


async def test_an_engine_lost_before_admission_is_waited_for_like_any_other():
    cluster = await Cluster.start()
    cluster.engines[0].kill()
    call = cluster.send(cluster.answer())
    await until(lambda: call.phases)
    assert call.phases == [Phase.WAITING]
    cluster.add_engine()
    assert (await call.choice())["finish_reason"] == "stop"


async def test_with_no_engine_the_error_names_the_engine(monkeypatch):
    monkeypatch.setattr(retry, "NEW_REQUEST_WAIT_S", 0.1)
    cluster = await Cluster.start(engines=0)
    with pytest.raises(ApiError, match="No Engine replica"):
        await cluster.send(cluster.answer()).task
    assert await cluster.stages.probe() is None


async def test_an_image_cache_miss_is_retried_and_is_no_death(caplog):
    cluster = await Cluster.start(max_resumes=0)
    call = await in_a_call(cluster)
    cluster.engines[0].core.interrupt(Outcome.IMAGE_EVICTED)
    await assert_whole(call)
    assert call.progress.failovers == [] and "Lost the" not in caplog.text


async def test_parsers_that_die_before_any_token_stop_the_request():
    cluster = await Cluster.start(parsers=4)
    cluster.engines[0].core.paused = True
    call = cluster.send(cluster.answer())
    for losses in range(2):
        await until(lambda n=losses: call.phases and len(call.progress.failovers) == n)
        await until(lambda: any(p.calls and not p.dead for p in cluster.parsers.replicas.values()))
        next(p for p in cluster.parsers.replicas.values() if p.calls and not p.dead).kill()
    with pytest.raises(ApiError, match="2 Parser replicas failed"):
        await call.task


async def test_a_silent_connection_counts_as_lost(monkeypatch):
    monkeypatch.setattr(inbox, "SILENCE_S", 0.3)
    monkeypatch.setattr(inbox, "_CHECK_PERIOD_S", 0.05)
    monkeypatch.setattr("app.transport.outbox.HEARTBEAT_S", 0.05)
    cluster = await Cluster.start(engines=2)
    call = await in_a_call(cluster)
    for connecting in cluster.engines.busy().service._outbox._connections.values():
        connecting.result().flush = lambda: None  # as when its node vanishes
    await assert_whole(call)
    assert call.progress.failovers == ["Engine"]


@pytest.mark.parametrize("stage", ["renderers", "parsers", "engines"])
async def test_new_requests_and_probes_get_past_a_frozen_replica(stage, monkeypatch):
    monkeypatch.setattr(client, "PING_AFTER_S", 0.05)
    monkeypatch.setattr(client, "PING_TIMEOUT_S", 0.3)
    cluster = await Cluster.start(engines=2, parsers=2, renderers=2)
    frozen = getattr(cluster, stage)[0]
    frozen.freeze()
    assert await cluster.stages.probe()
    messages = [[{"role": "user", "content": str(task)}] for task in range(12)]
    for call in [cluster.send(cluster.answer(), messages=m) for m in messages]:
        assert (await call.choice())["finish_reason"] == "stop"
        assert call.progress.failovers == []
    assert frozen.bytes_received, "some calls had gone to it"


async def test_a_slow_replica_that_answers_pings_keeps_its_request(monkeypatch):
    monkeypatch.setattr(client, "PING_AFTER_S", 0.02)
    cluster = await Cluster.start(renderers=2)
    renders = []
    for replica in cluster.renderers.replicas.values():

        async def slowly(submission, route, render=replica.service.render):
            renders.append(submission)
            await asyncio.sleep(0.3)
            return await render(submission, route)

        replica.service.render = slowly
    await cluster.send(cluster.answer()).task
    assert len(renders) == 1


async def test_a_disconnect_frees_every_stage_quietly_and_its_tokens_are_known(caplog):
    cluster = await Cluster.start()
    call = await in_a_call(cluster, n=2)
    call.task.cancel()
    await until(lambda: not cluster.engines[0].calls and not cluster.engines[0].core.sequences)
    assert call.progress.usage.prompt > 0 and call.progress.usage.completion > 20
    assert not cluster.stages._inbox.streams and not cluster.parsers[0].service._inbox.streams
    del call
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_call_that_cannot_be_made_leaves_no_stream_behind():
    cluster = await Cluster.start()

    async def refuse(*_):
        raise TypeError("cannot be pickled")

    cluster.parsers.call = refuse
    with pytest.raises(TypeError):
        await cluster.send(cluster.answer()).task
    assert not cluster.stages._inbox.streams


async def test_a_stop_string_aborts_its_sequence():
    cluster = await Cluster.start()
    ids = cluster.kimi.ids("Hm.", "</think>", "one two three", " on" * 50_000)
    choice = await cluster.send(ids, stop=[" three"], repetition_detection={}).choice()
    assert choice["message"]["content"] == "one two"
    await until(lambda: not cluster.engines[0].core.sequences and not cluster.engines[0].calls)


async def test_the_prompt_is_sent_once_for_all_the_choices():
    cluster = await Cluster.start()
    messages = [{"role": "user", "content": " word" * 50_000}]
    await cluster.send(cluster.answer(), messages=messages, n=16).task
    assert 200_000 < cluster.engines[0].bytes_received < 220_000


async def test_the_token_port_drops_a_peer_without_the_secret():
    cluster = await Cluster.start()
    call = await in_a_call(cluster)
    (stream,) = cluster.stages._inbox.streams.values()
    reader, writer = await asyncio.open_connection(stream.address.host, stream.address.port)
    writer.write(b"x" * 64)
    assert await reader.read() == b""
    await assert_whole(call)
