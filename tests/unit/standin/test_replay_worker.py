"""The parts of the replay worker that need no vLLM."""

import json
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from app.config.model import OUR_KEY
from app.config.settings import load_settings
from app.config.shipped import config_text
from app.protocol.errors import ConfigError
from app.sizing.step_time import DraftCounts, StepTime, Work
from app.standin import LAG_VARIABLE, WORKER_VARIABLE
from app.standin.cpu_worker.request import RunningRequest
from app.standin.replay.checked_cache import CheckedCache, CorruptCacheError
from app.standin.replay.clock import CATCH_UP_S, GpuClock
from app.standin.replay.directive import directive
from app.standin.replay.drafts import Drafter
from app.standin.replay.script import Player, Script
from tests.support import calls_of, pipeline, tokenizer_for, tool


def request(tokens, blocks=(), **parameters):
    defaults = {"extra_args": None, "ignore_eos": False, "min_tokens": 0, "max_tokens": 1000}
    parameters = SimpleNamespace(**defaults | parameters)
    return RunningRequest(
        "id", parameters, array("i", tokens), len(tokens), list(blocks), computed=0
    )


@pytest.fixture
def cache():
    """Blocks of 4 tokens. Tokens 0 to 13 are in blocks 5, 2, 7 and 1."""
    cache, first = CheckedCache(np.zeros(8, np.int64), 4), request(range(14), [5, 2, 7, 1])
    for start, end in [(0, 3), (3, 9), (9, 10), (10, 14)]:
        cache.write(first, start, end)
    return cache


def test_a_true_cache_hit_passes(cache):
    cache.check(request([*range(12), 99], [5, 2, 7, 3]), 12)


@pytest.mark.parametrize(
    ("tokens", "blocks"),
    [
        (range(13), [5, 7, 2, 3]),  # misplaced
        (range(13), [5, 2, 6, 3]),  # never written
        ([9, *range(1, 13)], [5, 2, 7, 3]),  # another prompt's
    ],
)
def test_a_false_cache_hit_fails(cache, tokens, blocks):
    with pytest.raises(CorruptCacheError):
        cache.check(request(tokens, blocks), 12)


def test_a_hit_on_a_block_that_was_given_to_another_request_fails(cache):
    cache.write(request([50, 51], [2]), 0, 1)
    with pytest.raises(CorruptCacheError, match="block 2, at token 4"):
        cache.check(request(range(13), [5, 2, 7, 3]), 12)


def play(family, playing):
    kimi = pipeline(family)
    player = Player(kimi.family, kimi.vocabulary)
    script, ids = player.script(playing), []
    while kimi.stop not in ids[-1:]:
        ids.append(player.next_token(script, None))
    return ids


@pytest.mark.parametrize("family", ["k2", "k2-thinking", "k2.6", "k3"])
@pytest.mark.parametrize("call", ["", "bash"])
def test_a_directive_sets_the_length_and_the_ending(family, call):
    kimi = pipeline(family)
    messages = [{"role": "user", "content": directive(7) + " Go on. " + directive(90, call)}]
    asked = {"messages": messages, "tools": [tool("bash")]}
    prompt = kimi.prompt(asked).token_ids
    ids = play(family, request(prompt))
    choice = kimi.choice(asked, ids)
    assert len(ids) == 90
    assert calls_of(choice) == ([("bash", "{}")] if call else [])
    resent = array("i", kimi.vocabulary.encode(choice["message"]["content"])).tobytes()
    assert len(resent) > 100 and resent in array("i", ids).tobytes()
    resumed = request([*prompt, *ids[:70]], extra_args={"written": ids[:70]})
    assert play(family, resumed) == ids[70:]


@pytest.mark.parametrize("parameters", [{"ignore_eos": True, "max_tokens": 9}, {"min_tokens": 9}])
def test_a_short_script_is_padded_on_request(parameters):
    script = array("i", [500, 501, pipeline("k2.6").stop]).tobytes()
    ids = play("k2.6", request([1], extra_args={"script": script}, **parameters))
    assert (ids[:2], len(ids)) == ([500, 501], 9 + 1)


@pytest.mark.parametrize("fused_steps", [1, 4])
def test_fusing_steps_keeps_the_tokens_per_modelled_step(fused_steps):
    drafter, tokens = Drafter(0.5, fused_steps, [1000]), list(range(100, 200))
    written = 0
    for _ in range(4000):
        drafts = drafter.propose(Script(tokens, first_control=1000), drafts=3).tokens
        written += 1 + next((i for i, t in enumerate(drafts) if t != tokens[i]), len(drafts))
    assert written / 4000 / fused_steps == pytest.approx(1 + 0.5 + 0.25 + 0.125, rel=0.03)


def test_the_clock_makes_up_for_a_late_step_and_counts_what_it_cannot(monkeypatch, tmp_path):
    monkeypatch.setenv(LAG_VARIABLE, str(tmp_path / "lag"))
    clock = GpuClock(speed=10)
    assert clock.schedule(1, continues=False, now=100) == pytest.approx(100.1)
    assert clock.schedule(1, continues=True, now=100.11) == pytest.approx(100.2)
    assert clock.schedule(1, continues=False, now=200) == pytest.approx(200.1)
    assert clock.lag_s == 0
    assert clock.schedule(1, continues=True, now=202.1 + CATCH_UP_S) == pytest.approx(202.2)
    clock.report_lag(now=1e12)
    assert (tmp_path / "lag").read_text() == "2.000\n"


def settings_for(name, gpu, **changes):
    args = yaml.safe_load(config_text(name))["applications"][0]["args"]
    tokenizer = tokenizer_for("k3" if "k3" in name else "k2.6")
    engine = args["engine"] | changes.pop("engine", {})
    replay = {"worker": "replay", "replay_hardware": gpu, "tokenizer": tokenizer, "engine": engine}
    return load_settings(args | replay | changes)


@pytest.fixture
def translate(monkeypatch):
    monkeypatch.setenv(WORKER_VARIABLE, "")  # the translation sets it, and this restores it

    def translate(*args, **changes):
        settings = settings_for(*args, **changes)
        return json.loads(json.dumps(settings.engine_arguments(dict(settings.engine))))

    return translate


@pytest.mark.parametrize(("dcp", "published"), [(1, 715_072), (8, 5_721_088)])
def test_one_process_gets_the_published_cache_size(translate, dcp, published):
    layout = {"decode_context_parallel_size": dcp, "gpu_memory_utilization": 0.9}
    arguments = translate("kimi", "h200", engine=layout)
    cache_tokens = arguments["additional_config"][OUR_KEY]["cache_tokens"]
    assert cache_tokens == pytest.approx(published, rel=0.005)
    assert (arguments["tensor_parallel_size"], arguments["block_size"]) == (1, 64 * dcp)


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        ("kimi-offload", "H200"),
        ("kimi-k2-instruct", "H200"),
        ("kimi-nvfp4", "B200"),
        ("kimi-k3", "B300"),
    ],
)
def test_a_gpu_config_keeps_nothing_that_needs_a_gpu(translate, name, gpu):
    arguments = translate(name, gpu, replay_speed=10)
    assert arguments["distributed_executor_backend"] == "uni"
    assert arguments["speculative_config"].keys() == {"method", "num_speculative_tokens"}
    assert not arguments.keys() & {"attention_backend", "kv_cache_dtype", "kv_offloading_size"}


@pytest.mark.parametrize(
    ("gpu", "changes", "message"),
    [
        ("H2000", {}, "args.replay_hardware.*no known GPU.*H200"),
        ("A100", {}, "595 GB of weights leave no room for a KV cache on 8 A100"),
        ("H200", {"engine": {"speculative_config": {"model": "a/b"}}}, "num_speculative_tokens"),
    ],
)
def test_what_cannot_be_modelled_is_refused(translate, gpu, changes, message):
    with pytest.raises(ConfigError, match=message):
        translate("kimi", gpu, **changes)


def test_the_small_model_has_no_host_tier():
    settings = load_settings({"model": "m", "family": "k2.6", "worker": "cpu"})
    with pytest.raises(ConfigError, match="KV offload"):
        settings.engine_arguments({"kv_offloading_size": 1})


def test_each_kind_of_work_lengthens_a_step():
    model = StepTime.for_layout(settings_for("kimi", "H200"), "H200")
    base = model.seconds(Work(sequences=8, decode_context=8_000))
    assert base < model.seconds(Work(sequences=16, decode_context=8_000))
    assert base < model.seconds(Work(sequences=8, decode_context=800_000))
    assert base < model.seconds(Work(sequences=8, decode_context=8_000).add_prefill(100, 0))
    assert model.prefill_seconds(4_000) < model.prefill_seconds(100_000, cached=96_000)
    assert model.prefill_seconds(100_000, cached=96_000) < model.prefill_seconds(100_000) / 10


def test_drafts_follow_the_batch_size():
    table = [[1, 8, 7], [9, 16, 3], [17, 64, 0]]
    drafts = DraftCounts(maximum=7, by_batch_size=table)
    assert [drafts.for_batch(size) for size in (1, 8, 9, 17, 200)] == [7, 7, 3, 0, 0]
