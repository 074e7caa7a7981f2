"""The model of an Engine, against the real scheduler and against sums done by hand."""

from dataclasses import replace
from itertools import count
from random import Random

import pytest

from app.sizing.cache_model import CHUNK_TOKENS
from app.sizing.engine_model import DISK_BYTES_PER_S, EngineSpec, ModelledEngine, ModelledRequest
from app.sizing.hardware import Layout
from app.sizing.step_time import StepTime


def spec(budget=8_192, **changes):
    engine = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8}
    layout = Layout.of("k2.6", "", engine | {"max_num_batched_tokens": budget})
    return replace(EngineSpec(StepTime(layout, "H200"), gpu_tokens=1 << 20), **changes)


@pytest.mark.parametrize("seed", range(5))
def test_each_step_has_the_tokens_that_the_real_scheduler_gives_it(seed):
    from tests.unit.engine.scheduling import Core, Setup

    rng, ids = Random(seed), count()
    real = Core(Setup(asynchronous=False, blocks=2_000, context=400, sequences=48))
    model = ModelledEngine(spec(budget=real.setup.budget))
    pairs = []
    for step in range(300):
        if step < 200 and rng.random() < 0.15:
            prompt, output = rng.choice([5, 20, 40, 130, 300]), rng.randint(1, 20)
            request = real.add([next(ids) for _ in range(prompt)], output, ignore_eos=True)
            pairs.append((request, ModelledRequest([], prompt, 0, output, order=step, ready_at=0)))
            model.add(pairs[-1][1])
        work = model.schedule(now=0)
        model.finish_steps(1)
        assert work.prefill_tokens + work.sequences == real.step().total_num_scheduled_tokens
        prefilled = [min(r.num_computed_tokens, r.num_prompt_tokens) for r, _ in pairs]
        assert [modelled.computed for _, modelled in pairs] == prefilled


def run(engine, first_chunk, chunks, repeated_chunks=0):
    """Returns the cached chunks, and the seconds that their restore took."""
    tokens, repeated = chunks * CHUNK_TOKENS + 1, repeated_chunks * CHUNK_TOKENS
    ids = list(range(first_chunk, first_chunk + chunks))
    engine.add(request := ModelledRequest(ids, tokens, repeated, 1, order=0, ready_at=0))
    now = 0
    while engine.open_requests:
        engine.schedule(now)
        engine.finish_steps(1)
        now += 1
    return request.cached_tokens // CHUNK_TOKENS, request.ready_at


def test_a_prompt_comes_back_from_the_nearest_tier_that_still_has_it():
    def after_another_prompt(**tiers):
        sizes = {f"{tier}_tokens": chunks * CHUNK_TOKENS for tier, chunks in tiers.items()}
        engine = ModelledEngine(spec(**sizes))
        run(engine, 1, 80)
        run(engine, 1_000, 80)
        return run(engine, 1, 80, repeated_chunks=80)

    host_s = CHUNK_TOKENS * spec().step_time.restore_s_per_token
    disk_s = CHUNK_TOKENS * 70_272 / DISK_BYTES_PER_S
    assert after_another_prompt(gpu=200) == (80, 0)
    assert after_another_prompt(gpu=101) == (20, 0)  # a request's last, partial chunk takes one
    assert after_another_prompt(gpu=101, host=200) == pytest.approx((80, 60 * host_s))
    from_disk = after_another_prompt(gpu=101, host=131, disk=200)
    assert from_disk == pytest.approx((80, 60 * host_s + 30 * disk_s))
