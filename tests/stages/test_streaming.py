"""When an Engine sends its tokens, and what a finished request leaves behind."""

import asyncio
import gc

import pytest

from app.protocol.messages import Generation
from app.transport import inbox
from tests.stages.doubles import Cluster, until


async def stream_with_a_paused_core():
    cluster = await Cluster.start(stream_interval_ms=50)
    engine = cluster.engines[0]
    call = cluster.send(cluster.answer(words=20_000))
    await until(lambda: call.progress.usage.completion > 1)
    engine.core.paused, engine.core.on_step = True, lambda: None
    (sequence,) = engine.core.sequences
    await asyncio.sleep(0.2)
    return engine, sequence


async def test_a_late_step_is_sent_at_once_and_the_next_is_merged():
    engine, sequence = await stream_with_a_paused_core()
    token = 1_000  # any ordinary token
    sequence.tokens.append(token)
    engine.service.step_done()
    assert sequence.tokens == []

    sequence.tokens.append(token)
    engine.service.step_done()
    assert sequence.tokens == [token]
    await until(lambda: not sequence.tokens)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def prompts_in_memory():
    return sum(type(each) is Generation for each in gc.get_objects())


async def test_a_finished_requests_prompt_is_freed_without_the_garbage_collector(
    no_collector, monkeypatch
):
    monkeypatch.setattr(inbox, "_CHECK_PERIOD_S", 0.005)  # so that it visits the open streams
    cluster, before = await Cluster.start(), prompts_in_memory()
    call = cluster.send(cluster.answer(words=200))
    await until(lambda: call.progress.usage.completion)
    assert prompts_in_memory() > before
    await call.task
    for _ in range(3):
        await cluster.send(cluster.answer()).task
    # The calls' done callbacks hold a prompt for a few more iterations of the event loop, and the
    # double's loop keeps its last sequence. A reference cycle would never let go.
    await until(lambda: prompts_in_memory() <= before + 1)
