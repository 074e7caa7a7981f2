"""The `kimi-serve` command, and the settings behind it."""

import json
import subprocess
import sys

import pytest
import yaml

from app.cli import capacity
from app.config.settings import load_settings
from app.config.shipped import config_names, config_text
from app.protocol.errors import ConfigError
from loadtest.servers import BIN, shipped_config
from tests.support import HELLO, ROOT, WEATHER, calls_of, fold_chunks, pipeline, tokenizer_for


def run(*arguments, lines=()):
    text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
    return subprocess.run(
        [BIN / "kimi-serve", *arguments], input=text, capture_output=True, text=True
    )


def run_lines(command, lines, *options):
    done = run(
        command, "--family", "k2.5", "--tokenizer", tokenizer_for("k2.5"), *options, lines=lines
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_render_goes_on_after_a_bad_line():
    bad, good = run_lines("render", ["{", {"messages": HELLO}])
    assert "not valid JSON" in bad["error"]["message"]
    assert good["text"].endswith("Hello<|im_end|><|im_assistant|>assistant<|im_middle|><think>")
    assert good["token_ids"] == pipeline("k2.5").prompt({"messages": HELLO}).token_ids


def test_parse_whole_streamed_and_cut():
    request, ids = (
        {"messages": HELLO, "tools": [WEATHER]},
        pipeline("k2.5").turn_ids("get_weather", "{}"),
    )
    lines = [{"request": request, "token_ids": each} for each in (ids, [10**7], ids[:-1])]
    whole, bad, cut = run_lines("parse", lines)
    assert calls_of(whole["choices"][0]) == [("get_weather", "{}")]
    assert (bad["error"]["param"], cut["choices"][0]["finish_reason"]) == ("token_ids", "length")
    assert (
        fold_chunks(run_lines("parse", lines, "--stream", "--step", "3")[0]) == whole["choices"][0]
    )


def test_a_tokenizer_that_does_not_suit_is_named():
    done = run("render", "--family", "k3", "--tokenizer", tokenizer_for("k2.5"))
    assert done.returncode == 2 and "does not suit the family k3" in done.stderr


def test_config_prints_the_shipped_file():
    assert run("config", "kimi").stdout == (ROOT / "configs/kimi.yaml").read_text()
    assert "there are kimi," in run("config", "nope").stderr


def test_only_the_engine_loads_vllm_or_torch():
    code = "import sys, app.main, app.cli.main; assert not {'vllm', 'torch'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_config_has_the_same_transport_and_listens_on_loopback():
    configs = [yaml.safe_load(config_text(name)) for name in config_names()]
    transport = configs[0]["controller_options"]["runtime_env"]["env_vars"]
    own = {"local": {"RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1"}}
    for name, config in zip(config_names(), configs, strict=True):
        expected = transport | own.get(name, {})
        assert config["controller_options"]["runtime_env"]["env_vars"] == expected
        host = "0.0.0.0" if name == "kimi-k2-instruct" else "127.0.0.1"
        assert config["http_options"]["host"] == host


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        ("kimi", "H200"),
        ("kimi-k2-instruct", "H200"),
        ("kimi-k3", "B300"),
        ("local", "H200"),
        ("replay", "H200"),
    ],
)
def test_every_config_gives_vllms_real_arguments_even_saved_on_windows(
    name, gpu, tmp_path, monkeypatch
):
    monkeypatch.setenv("KIMI_TOKENIZER", tokenizer_for("k2.6"))
    path = tmp_path / "config.yaml"
    path.write_bytes(config_text(name).replace("\n", "\r\n").encode("utf-8-sig"))
    done = run("check", path, "--gpu", gpu)
    assert done.returncode == 0 and "The config is valid." in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("args", "gpu", "fix"),
    [
        ({"stream_interval": 0}, "H200", "did you mean 'stream_interval_ms'"),
        ({"engine": {"max_model_length": 5}}, "H200", "did you mean 'max_model_len'"),
        ({"engine": {"enforce_eager": "yes"}}, "H200", "args.engine.enforce_eager"),
        ({"engine": {"tool_call_parser": "kimi_k2"}}, "H200", "the Parser deployment"),
        ({"engine": {"tensor_parallel_size": 6}}, "H200", "attention heads"),
        ({}, "H100", "pipeline_parallel_size to at least 2"),
        ({}, "H20", "Lower max_model_len"),
    ],
)
def test_check_gives_the_fix(args, gpu, fix, tmp_path):
    from app.cli.commands.check import check

    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(shipped_config("kimi", **args)))
    with pytest.raises(ConfigError, match=fix):
        check(str(path), gpu, 8)


def test_the_estimate_is_near_the_published_run_with_context_parallelism():
    engine = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8}
    settings = load_settings({"model": "moonshotai/Kimi-K2-Thinking", "engine": engine})
    model = capacity.MODELS[settings.family]
    gib = capacity.cache_gib(model, 8, capacity.gpu_memory_gib("H200"), 0.9)
    assert capacity.cache_tokens(model, settings, gib) == pytest.approx(5_721_088, rel=0.02)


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


def test_a_family_that_cannot_be_told_is_asked_for():
    with pytest.raises(ConfigError, match=r"set args\.family"):
        load_settings({"model": "/models/latest"})
