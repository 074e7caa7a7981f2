"""`kimi-serve check`. All its runs share one offline subprocess, since each imports vLLM."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from app.config.shipped import config_names, config_text
from loadtest.harness.servers import shipped_config
from tests.support import ROOT, tokenizer_for

RUN_EACH = """
import contextlib, io, json, sys
from app.cli.main import main
results = {}
for name, sys.argv[1:] in json.load(sys.stdin).items():
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        results[name] = main(), output.getvalue()
print(json.dumps(results))
"""
GPUS = {"kimi-k3": "B300", "kimi-k3.1": "B300", "kimi-nvfp4": "B200"}


def engine(**arguments):
    return shipped_config("kimi", engine=arguments)


def sharded_over(gpus):
    return {"tensor_parallel_size": gpus, "decode_context_parallel_size": gpus}


def deployment(name, **options):
    return shipped_config("kimi", {name: options})


def scaling(**options):
    return deployment("Engine", autoscaling_config=options)


def split(**prefill):
    return shipped_config("kimi-split", prefill=prefill)


def two_models(**second):
    config = shipped_config("kimi")
    other = shipped_config("kimi-offload", **second)["applications"][0]
    config["applications"].append(other | {"name": "other", "route_prefix": "/other"})
    return config


UNSHARDED = engine(decode_context_parallel_size=1)
# What the message must say, the config, and the GPU if it is not an H200.
REFUSALS = [
    ("did you mean 'stream_interval_ms'", shipped_config("kimi", stream_interval=0)),
    ("args.limits has no key 'image'", shipped_config("kimi", limits={"image": 1})),
    ("did you mean 'max_model_len'", engine(max_model_length=5)),
    ("args.engine.enforce_eager", engine(enforce_eager="yes")),
    ("args.engine.kv_offloading_size", engine(kv_offloading_size="1TB")),
    ("the Parser deployment", engine(tool_call_parser="kimi_k2")),
    ("attention heads", engine(**sharded_over(6))),
    ("must divide the 8 tensor-parallel GPUs", engine(decode_context_parallel_size=3)),
    ("pipeline_parallel_size to at least 2", engine(), "H100"),
    ("Lower max_model_len", UNSHARDED, "H20"),
    ("'H900' is no known GPU", engine(), "H900"),
    ("max_num_queued_reqs cannot be set", engine(max_num_queued_reqs=9)),
    ("max_num_queued_tokens cannot be set", engine(max_num_queued_tokens=9)),
    ("stream_interval cannot be set", engine(stream_interval=4)),
    ("no method 'eagel'", engine(speculative_config={"method": "eagel"})),
    ("did you mean 'num_speculative_tokens'", engine(speculative_config={"num_spec_tokens": 3})),
    ("Engine.autoscaling_config: max_replicas", scaling(max_replicas=0)),
    ("did you mean 'max_replicas'", scaling(max_replica=2)),
    ("did you mean 'policy_function'", scaling(policy={"function": "app.scaling:engine_replicas"})),
    ("no attribute 'replicas'", scaling(policy={"policy_function": "app.scaling:replicas"})),
    ("http_options has no key 'prot'", engine() | {"http_options": {"prot": 8000}}),
    ("Parser has no key 'replicas'", deployment("Parser", replicas=2)),
    ("did you mean 'num_cpus'", deployment("Parser", ray_actor_options={"num_cpu": 2})),
    ("remove the Engine's ray_actor_options", deployment("Engine", ray_actor_options={})),
    (
        "remove the Engine's placement_group_bundles",
        deployment("Engine", placement_group_bundles=[{"GPU": 8}]),
    ),
    ("min_replicas is 1, but each of a gang's 2", engine(data_parallel_size=2)),
    ("num_replicas is 8", shipped_config("kimi-gang", {"Engine": {"num_replicas": 8}})),
    ("Serve places the ranks", shipped_config("kimi-gang", engine={"data_parallel_rank": 0})),
    ("data_parallel_size to at least", shipped_config("kimi-gang"), "60"),
    ("args has no prefill block", deployment("Prefill", num_replicas=1)),
    ("did you mean 'min_tokens'", split(min_token=1)),
    ("args.prefill.engine has no key 'block'", split(engine={"block": 1})),
    ("args.prefill.engine.max_num_seqs must be", split(engine={"max_num_seqs": 0})),
    ("must be the same as in args.engine", split(engine={"kv_cache_dtype": "fp8"})),
    ("must be 1 or tensor_parallel_size", split(engine={"decode_context_parallel_size": 4})),
    ("raise args.prefill.engine.pipeline_parallel_size", split(engine=sharded_over(4))),
    ("NixlConnector alone", shipped_config("kimi-offload", prefill={})),
    ("need the gpu or replay worker", shipped_config("local", prefill={})),
    ("needs `worker: replay`", shipped_config("kimi", replay_speed=2)),
    ("args has no key 'modle'", two_models(modle="x")),
    ("no application whose import_path", {"applications": []}),
    ("is not a Serve config", ["kimi"]),
]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Maps each case's name to its exit status and output."""
    folder, commands = tmp_path_factory.mktemp("check"), {}

    def add(case, text, *options):
        path = folder / f"{len(commands)}.yaml"
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))  # as Windows saves it
        commands[case] = ["check", str(path), *options]

    for name in config_names():
        add(name, config_text(name), "--gpu", GPUS.get(name, "H200"))
    for message, config, *gpu in REFUSALS:
        add(message, yaml.safe_dump(config), "--gpu", *gpu or ["H200"])
    add("unsharded", yaml.safe_dump(UNSHARDED), "--gpu", "H200")
    add("two models", yaml.safe_dump(two_models()))
    add("spread", yaml.safe_dump(deployment("Ingress", max_replicas_per_node=1)))
    run = subprocess.run(
        [sys.executable, "-c", RUN_EACH],
        input=json.dumps(commands),
        env=os.environ | {"HF_HUB_OFFLINE": "1", "KIMI_TOKENIZER": tokenizer_for("k2.6")},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


def cache_tokens(result):
    return int(re.search(r"Cache: +about ([\d,]+)", result[1])[1].replace(",", ""))


@pytest.mark.parametrize("case", [*config_names(), "two models", "spread"])
def test_a_good_config_is_valid_offline(case, check):
    status, output = check[case]
    assert status == 0 and output.endswith("The config is valid.\n"), output


@pytest.mark.parametrize("message", [message for message, *_ in REFUSALS])
def test_a_mistake_is_refused_by_name(message, check):
    status, output = check[message]
    assert status == 2 and message in output.splitlines()[-1], output


def test_the_suggested_setting_gives_what_it_promises(check):
    assert "8 times that with args.engine.decode_context_parallel_size: 8" in check["unsharded"][1]
    assert cache_tokens(check["kimi"]) == pytest.approx(8 * cache_tokens(check["unsharded"]), abs=8)
    assert "decode_context_parallel_size" not in check["kimi"][1]


def test_only_measured_hardware_gets_a_speed(check):
    assert ["Speed:" in check[name][1] for name in ("kimi", "kimi-k2-instruct")] == [True, False]


def test_offload_and_the_draft_model_count_toward_the_node(check):
    assert "1,064 GiB of it shared" in check["kimi-offload"][1]
    assert "601 GB of weights" in check["kimi-offload"][1]


def test_a_gang_is_counted_whole(check):
    output = check["kimi-gang"][1]
    assert "16 per gang" in output and "Nodes:    2 per gang" in output


def test_a_split_reports_both_deployments_and_suggests_no_offload(check):
    engine, prefill = check["kimi-split"][1].split("The Prefill deployment")
    assert "GPUs:     8" in engine and "GPUs:     8" in prefill
    assert "kv_offloading_size" not in engine
