"""Every GPU config, through vLLM's own checks on its CUDA platform. The checkpoints have the real
architectures and attention sizes, but no weights."""

import json
import subprocess
import sys

import pytest

from app.config.document import load_config
from app.config.shipped import config_names
from app.sizing.hardware import Layout
from loadtest.harness.servers import loopback_environment, shipped_config
from tests.support import ROOT, program

GPUS = {
    "kimi": "H200",
    "kimi-offload": "H200",
    "kimi-k2-instruct": "H200",
    "kimi-gang": "H200",
    "kimi-split": "H200",
    "kimi-nvfp4": "B200",
    "kimi-k3": "B300",
    "kimi-k3.1": "B300",
}
_OFFLOAD = {"kv_offloading_size": 1000}
OFFLOADS = {
    "draft": ("kimi-offload", {}),
    "eight copies": ("kimi", _OFFLOAD | {"decode_context_parallel_size": 1}),
    "pipeline": ("kimi-k2-instruct", _OFFLOAD),
    "hybrid": ("kimi-k3", _OFFLOAD),
}
MLA = {
    "vocab_size": 163_840, "hidden_size": 7_168, "num_attention_heads": 64,
    "num_key_value_heads": 64, "q_lora_rank": 1_536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "dtype": "bfloat16",
}  # fmt: skip
K2 = MLA | {
    "model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 61,
    "n_routed_experts": 384, "max_position_embeddings": 262_144,
}  # fmt: skip
K3 = MLA | {
    "model_type": "kimi_linear", "num_hidden_layers": 93, "num_experts": 896,
    "num_experts_per_token": 16, "max_position_embeddings": 1 << 20,
    "num_attention_heads": 96, "num_key_value_heads": 96,
    "linear_attn_config": {
        "full_attn_layers": [*range(4, 93, 4), 93],
        "kda_layers": [layer for layer in range(1, 93) if layer % 4],
        "head_dim": 128, "num_heads": 96, "short_conv_kernel_size": 4,
    },
}  # fmt: skip
K31 = K3 | {"dsa_config": {"dsa_layers": K3["linear_attn_config"]["full_attn_layers"]}}
DRAFT = K2 | {
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "num_hidden_layers": 1,
}


def with_vision(model_type, architecture, text):
    return {"model_type": model_type, "architectures": [architecture], "text_config": text}


CHECKPOINTS = {
    "k2": K2,
    "k2.6": with_vision("kimi_k25", "KimiK25ForConditionalGeneration", K2),
    "k3": with_vision("kimi_k3", "KimiK3ForConditionalGeneration", K3),
    "k3.1": with_vision("kimi_k31", "KimiK31ForConditionalGeneration", K31),
}


def checkpoint(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    return str(folder)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    cases = {name: (name, gpu, {}) for name, gpu in GPUS.items()}
    cases |= {case: (name, GPUS[name], engine) for case, (name, engine) in OFFLOADS.items()}
    cases["two wide ranks"] = (
        "kimi",
        "H200",
        {"data_parallel_size": 2, "enable_expert_parallel": True},
    )
    cases["dense K3.1"] = ("kimi-k3.1", "B300", {"attention_backend": "TOKENSPEED_MLA"})
    cases["wrong GPU"] = ("kimi-nvfp4", "H200", {})
    cases["prefill context"] = (
        "kimi-k2-instruct",
        "H200",
        {"tensor_parallel_size": 4, "pipeline_parallel_size": 1, "prefill_context_parallel_size": 2}
        | {"decode_context_parallel_size": 1},
    )
    for number, (case, (name, gpu, engine)) in enumerate(cases.items()):
        family = load_config(name).settings.family
        args = shipped_config(name, family=family, engine=engine)["applications"][0]["args"]
        args["model"] = checkpoint(folder / str(number), CHECKPOINTS[family])
        if speculation := args["engine"].get("speculative_config"):
            speculation["model"] = checkpoint(folder / f"{number}-draft", DRAFT)
        cases[case] = (gpu, args)
    empty_library = [program("cc"), "-shared", "-xc", "/dev/null", "-o", folder / "libcuda.so.1"]
    subprocess.run(empty_library, check=True)
    variables = {"LD_LIBRARY_PATH": str(folder), "HF_HUB_OFFLINE": "1"}
    run = subprocess.run(
        [sys.executable, "-m", "tests.e2e.cuda_platform", folder / "results.json"],
        input=json.dumps(cases),
        env=loopback_environment(folder) | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


def test_every_gpu_config_is_listed():
    on_gpus = {name for name in config_names() if load_config(name).settings.needs_gpus}
    assert on_gpus == GPUS.keys()


@pytest.mark.parametrize("name", GPUS)
def test_vllm_accepts_the_config_and_shards_its_cache(name, built):
    facts, settings = built[name], load_config(name).settings
    assert "error" not in facts, facts["error"]
    assert (facts["platform"], facts["gpus"]) == ("cuda", settings.reserved_gpus)
    assert facts["dcp"] == settings.topology.tensor_parallel_size
    assert facts["dcp"] == 1 or facts["can_shard"], facts["attention"]
    assert facts["gloo_timeout"] == 7_200
    assert facts["prefix_caching"] and facts["policy"] == "priority"
    assert facts["scheduler"] == "AsyncKimiScheduler"
    layout = Layout.of(settings.family, settings.model, settings.engine)
    assert facts["utilization"] == layout.utilization


def test_offload_recomputes_a_failed_load_and_drafts_three_tokens(built):
    facts = built["kimi-offload"]
    assert facts["connector"] == ["OffloadingConnector", "recompute"]
    assert (facts["drafts"], facts["attention"]) == (3, "FLASH_ATTN_MLA")


@pytest.mark.parametrize("case", OFFLOADS)
def test_the_engine_and_check_agree_on_the_size_of_the_offload_tier(case, built):
    name, engine = OFFLOADS[case]
    settings = load_config(name).settings
    layout = Layout.of(settings.family, settings.model, settings.engine | engine)
    assert built[case].get("offload_tokens") == layout.host_cache_tokens > 0, built[case]


@pytest.mark.parametrize(("case", "ranks"), [("kimi-gang", 16), ("two wide ranks", 2)])
def test_a_gangs_replica_is_one_rank_with_a_share_of_the_experts(case, ranks, built):
    assert built[case].get("gang") == [ranks, "external", "experts"], built[case]


def test_the_split_has_nixl_on_both_sides(built):
    facts = built["kimi-split"]
    assert facts["connector"] == facts["prefill"]["connector"] == ["NixlConnector", "recompute"]
    assert (facts["kv_role"], facts["prefill"]["kv_role"]) == ("kv_consumer", "kv_producer")
    assert facts["prefill"]["attention"] == facts["attention"]


def test_k31_has_sparse_attention_and_is_refused_k3s_dense_backend(built):
    assert built["kimi-k3.1"]["attention"] == "FLASHINFER_MLA_SPARSE"
    assert "sparse not supported" in built["dense K3.1"]["error"]


def test_the_blackwell_config_is_refused_on_hopper(built):
    assert "compute capability" in built["wrong GPU"]["error"]


def test_prefill_context_parallelism_counts_toward_the_gpus(built):
    assert built["prefill context"].get("gpus") == 8, built["prefill context"]
