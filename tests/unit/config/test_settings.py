"""The settings, what follows from them, and the shipped configs."""

import huggingface_hub
import pytest

from app.cluster.placement import engine_placement
from app.config.document import load_config
from app.config.limits import Limits
from app.config.prefill import PrefillSettings
from app.config.settings import Settings, load_settings
from app.config.shipped import config_names, config_text
from app.config.stages import engine_stages
from app.engine.vllm.arguments import plain_arguments
from app.kimi.vocabulary import load_vocabulary
from app.launch.environment import BOOTSTRAP
from app.protocol.errors import ConfigError
from app.sizing.hardware import Layout, gpu_memory_gib
from tests.support import ROOT, tokenizer_for

K26 = "moonshotai/Kimi-K2.6"


@pytest.fixture(autouse=True)
def no_default_tokenizer(monkeypatch):
    tokenizer_for("k2.6")  # finds it while the variable is still set
    monkeypatch.delenv("KIMI_TOKENIZER", raising=False)


def settings_with(engine, **args):
    return load_settings({"model": K26, "engine": engine} | args)


@pytest.mark.parametrize("name", config_names())
def test_shipped_configs_set_the_same_variables_and_answer_to_the_same_names(name):
    config = load_config(name)
    assert config.document["controller_options"] == {"runtime_env": {"env_vars": BOOTSTRAP}}
    settings = config.settings
    assert settings.model_name == "kimi"
    assert settings.serves(settings.model) and settings.serves("claude-sonnet-4-5")


@pytest.mark.parametrize("name", config_names())
def test_only_a_config_for_several_nodes_listens_beyond_loopback(name):
    config = load_config(name)
    stages = engine_stages(config.settings).values()
    spans_nodes = sum(own.topology.gang_gpus for own in stages) > 8
    assert config.document["http_options"]["host"] == ("0.0.0.0" if spans_nodes else "127.0.0.1")


@pytest.mark.parametrize(("shards", "published"), [(1, 715_072), (8, 5_721_088)])
def test_the_cache_estimate_is_near_vllms_published_runs(shards, published):
    engine = {"tensor_parallel_size": 8, "decode_context_parallel_size": shards}
    layout = Layout.of("k2-thinking", "", engine | {"gpu_memory_utilization": 0.9})
    assert layout.gpu_cache_tokens(gpu_memory_gib("H200")) == pytest.approx(published, rel=0.02)


def test_the_offload_tier_keeps_a_copy_per_rank_unless_the_cache_is_sharded():
    layout = Layout.of("k2.6", K26, {"tensor_parallel_size": 8, "kv_offloading_size": 1000})
    one_copy = (1000 << 30) // 70_272
    assert layout.host_cache_tokens == one_copy // 8
    assert layout.with_arguments(decode_context_parallel_size=8).host_cache_tokens == one_copy
    assert layout.with_arguments(distributed_executor_backend="mp").host_cache_tokens == one_copy


def test_prefill_context_parallelism_reserves_its_gpus():
    settings = settings_with({"tensor_parallel_size": 4, "prefill_context_parallel_size": 2})
    assert engine_placement(settings)["placement_group_bundles"] == [{"GPU": 1}] * 8


def test_modelled_hardware_reserves_no_gpu():
    engine = load_config("kimi").settings.engine
    settings = settings_with(engine, worker="replay", replay_hardware="H200")
    assert engine_placement(settings) == {"ray_actor_options": {"num_cpus": 0}}


def test_more_cache_shards_than_gpus_are_refused_with_the_fix():
    engine = load_config("kimi").settings.engine
    with pytest.raises(ConfigError, match=r"args\.engine\.decode_context.* set it to 4"):
        settings_with(engine | {"tensor_parallel_size": 4})
    with pytest.raises(ConfigError, match=r"args\.prefill\.engine\.decode_context.* set it to 2"):
        settings_with(engine, prefill={"engine": {"tensor_parallel_size": 2}})


def test_the_users_policies_replace_our_defaults():
    transfer = {"kv_load_failure_policy": "fail"}
    engine = {"scheduling_policy": "fcfs", "kv_offloading_size": 1, "kv_transfer_config": transfer}
    assert plain_arguments(settings_with(engine)).items() >= engine.items()


@pytest.mark.parametrize(
    ("engine", "args", "asked"),
    [
        ({"revision": "a"}, {}, (K26, "a")),
        ({"revision": "b", "tokenizer_revision": "c"}, {}, (K26, "c")),
        ({"revision": "d"}, {"tokenizer": "our/words"}, ("our/words", None)),
        (
            {"tokenizer_revision": "refs/pr/1"},
            {"tokenizer": "our/words"},
            ("our/words", "refs/pr/1"),
        ),
    ],
)
def test_the_vocabulary_is_fetched_at_its_revision(engine, args, asked, monkeypatch):
    requests = set()

    def download(name, filename, revision):
        requests.add((name, revision))
        return f"{tokenizer_for('k2.6')}/{filename}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    settings = settings_with(engine, **args)
    load_vocabulary.__wrapped__(settings.vocabulary_source, settings.model_family)
    assert requests == {asked}


def test_the_hub_repositories_are_the_model_the_tokenizer_and_the_draft(tmp_path):
    draft = {"method": "eagle3", "model": "our/draft", "revision": "c"}
    engine = {"revision": "a", "tokenizer_revision": "b", "speculative_config": draft}
    settings = settings_with(engine, tokenizer="our/words")
    expected = {(K26, "a", True), ("our/words", "b", False), ("our/draft", "c", True)}
    assert set(settings.hub_repositories) == expected
    assert "tokenizer_revision" not in plain_arguments(settings)
    assert settings_with({}, tokenizer=str(tmp_path)).hub_repositories == [(K26, None, True)]
    assert settings_with({}, worker="replay").hub_repositories == [(K26, None, False)]


@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("moonshotai/Kimi-K2-Instruct-0905", "k2"),
        ("nvidia/Kimi-K2.5-NVFP4", "k2.5"),
        ("/m/kimi-k2.7-code", "k2.7"),
    ],
)
def test_the_family_is_detected(model, family):
    assert load_settings({"model": model}).family == family


def test_an_unknown_family_is_asked_for():
    with pytest.raises(ConfigError, match=r"set args\.family"):
        load_settings({"model": "/models/latest"})


def test_a_key_that_appears_twice_is_refused_but_one_may_replace_a_merged_one(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(config_text("kimi").replace("    deploy", "      engine: {}\n    deploy"))
    with pytest.raises(ConfigError, match=r"the key 'engine' twice, on lines \d+ and \d+"):
        load_config(str(path))
    path.write_text("a: &first {x: 1, itself: *first}\nb: {<<: *first, x: 2}")
    assert load_config(str(path)).document["b"]["x"] == 2


def test_the_manual_lists_every_key_and_config():
    manual = (ROOT / "docs/configuration.md").read_text()
    names = [*Settings.model_fields, *Limits.model_fields, *config_names()]
    names += [f"prefill.{key}" for key in PrefillSettings.model_fields]
    assert [name for name in names if f"`{name}`" not in manual] == []
