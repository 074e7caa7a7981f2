"""The node checks: their rules on described nodes, and their probes on this machine."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from app.config.settings import load_settings
from app.doctor import preflight
from app.doctor.node import Driver, Gpu, Node, NoDriver
from app.doctor.preflight import Verdict, check_node, examine
from app.protocol.errors import ConfigError
from app.sizing.hardware import GIB
from tests.support import program

FAIL, WARN = Verdict.FAIL, Verdict.WARN
K2, K3 = "moonshotai/Kimi-K2.6", "moonshotai/Kimi-K3"
TWO_NODES = {"pipeline_parallel_size": 2}
OFFLOAD = {"kv_offloading_size": 1000}
PINNED_OFFLOAD = {
    "kv_transfer_config": {
        "kv_connector": "SimpleCPUOffloadConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 1000 * GIB},
    }
}


def gpus(count=8, gib=268, cuda=13):
    return {"driver": Driver("580.95", cuda, (Gpu("NVIDIA B300", gib * GIB),) * count)}


GOOD_NODE = Node(
    **gpus(),
    torch_cuda_major=13,
    has_c_compiler=True,
    has_python_headers=True,
    missing_jit_tools=(),
    has_precompiled_kernels=True,
    memory_bytes=2000 * GIB,
    free_shared_memory_bytes=64 * GIB,
    has_rdma_device=True,
    lockable_bytes=None,
)
NO_NVCC = {"missing_jit_tools": ("nvcc",)}
BARE = NO_NVCC | {"has_precompiled_kernels": False}


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    """An empty hub cache on a large disk."""
    usage = SimpleNamespace(free=4e12)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.delenv("KIMI_TOKENIZER", raising=False)
    return usage


def settings_for(model=K2, engine=None, **args):
    engine = {"tensor_parallel_size": 8} | (engine or {})
    return load_settings({"model": model, "engine": engine, **args})


def problems(model=K2, engine=None, node=None):
    findings = examine(settings_for(model, engine), dataclasses.replace(GOOD_NODE, **node or {}))
    return [finding for finding in findings if finding.verdict is not Verdict.OK]


@pytest.mark.parametrize(
    ("model", "engine", "node"),
    [
        (K2, {}, {}),
        (K3, {}, {}),
        (K2, TWO_NODES, {}),
        (K2, {}, {"has_rdma_device": False, "lockable_bytes": 65536}),
        (K2, OFFLOAD, {"free_shared_memory_bytes": 1064 * GIB}),
        (K2, PINNED_OFFLOAD, {}),
    ],
)
def test_a_suitable_node_has_no_findings(model, engine, node):
    assert problems(model, engine, node) == []


@pytest.mark.parametrize(
    ("model", "engine", "node", "verdict", "advice"),
    [
        (K2, {}, {"driver": NoDriver("Driver Not Loaded")}, FAIL, "(Driver Not Loaded)"),
        (K2, {}, {"driver": NoDriver(""), "torch_cuda_major": None}, WARN, "not a CUDA build"),
        (K2, {}, gpus(cuda=12), FAIL, "580 or later"),
        (K2, {}, gpus(count=4), FAIL, "4 are visible, and the config needs 8"),
        (K3, {}, gpus(gib=140), FAIL, "182 GiB of each"),
        ("someone/Kimi-K3", {}, gpus(gib=140), WARN, "182 GiB of each"),
        (K3, {"cpu_offload_gb": 80}, gpus(gib=140), WARN, "182 GiB of each"),
        (K2, {}, {"has_c_compiler": False}, FAIL, "build-essential"),
        (K2, {}, {"has_python_headers": False}, FAIL, "python3-dev"),
        (K3, {}, BARE, FAIL, "nvcc not found, so this config cannot start"),
        (K2, {"attention_backend": "FLASHINFER_MLA"}, BARE, FAIL, "cannot start"),
        (K2, {"enable_flashinfer_autotune": False}, BARE, WARN, "slower kernels"),
        (K3, {}, NO_NVCC, WARN, "CUDA_HOME"),
        (K2, {}, {"has_precompiled_kernels": False}, WARN, "download-kernels"),
        (K2, {}, {"free_shared_memory_bytes": 64 << 20}, FAIL, "--shm-size 16g"),
        (K2, {}, {"free_shared_memory_bytes": GIB}, WARN, "--shm-size 16g"),
        (K2, OFFLOAD, {}, FAIL, "remount,size=1016G"),
        (K2, PINNED_OFFLOAD, {"memory_bytes": 700 * GIB}, FAIL, "memory limit"),
        (K2, TWO_NODES, {"has_rdma_device": False}, WARN, "over TCP"),
        (K2, TWO_NODES, {"lockable_bytes": 8 << 20}, FAIL, "ulimit -l unlimited"),
    ],
)
def test_each_fault_is_reported_with_its_fix(model, engine, node, verdict, advice):
    first, *others = problems(model, engine, node)
    assert first.verdict is verdict and advice in first.text
    assert FAIL not in [finding.verdict for finding in others]


def test_the_disk_must_hold_only_what_is_left_to_download(tmp_path, disk):
    disk.free = 200e9
    (finding,) = problems()
    assert finding.verdict is FAIL and "595 GB to download" in finding.text
    blobs = tmp_path / "hub" / "models--moonshotai--Kimi-K2.6" / "blobs"
    blobs.mkdir(parents=True)
    with (blobs / "sparse").open("wb") as blob:
        blob.truncate(400 * 10**9)
    assert problems() == []
    assert problems(engine={"download_dir": str(tmp_path / "other")})[0].verdict is FAIL


def test_a_model_in_a_folder_needs_no_disk(tmp_path, disk):
    disk.free = 0
    (tmp_path / "Kimi-K2.6").mkdir()
    assert problems(str(tmp_path / "Kimi-K2.6")) == []


def test_offline_every_repository_must_be_cached_at_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "hub" / "models--moonshotai--Kimi-K2.6", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert problems() == problems(engine={"revision": commit}) == []
    assert f"hf download {K2} --revision v2" in problems(engine={"revision": "v2"})[0].text
    draft = {"speculative_config": {"method": "eagle3", "model": "org/draft"}}
    assert "hf download org/draft" in problems(engine=draft)[0].text


def test_an_engine_stops_with_every_failure_and_logs_the_warnings(monkeypatch):
    faults = NO_NVCC | {"has_c_compiler": False, "free_shared_memory_bytes": 0}
    warnings = []
    monkeypatch.setattr(preflight, "inspect_node", lambda: dataclasses.replace(GOOD_NODE, **faults))
    monkeypatch.setattr(preflight.logger, "warning", lambda *parts: warnings.append(parts[1]))
    with pytest.raises(ConfigError, match=r"(?s)build-essential.*--shm-size"):
        check_node(settings_for())
    assert warnings == ["CUDA toolkit"]

    check_node(settings_for(worker="replay"))
    monkeypatch.setenv("KIMI_SKIP_NODE_CHECKS", "1")
    check_node(settings_for())
    assert len(warnings) == 1, "neither looked at the node"


@pytest.mark.parametrize(("total_gib", "waits"), [(1_100, 3), (900, 0)])
def test_an_engine_waits_for_the_last_ones_offload_tier_if_there_can_be_room(
    total_gib, waits, disk, monkeypatch
):
    disk.total, disk.free, slept = total_gib * GIB, 0, []

    def free_some(seconds):
        slept.append(seconds)
        disk.free += 350 * GIB

    def node():
        return dataclasses.replace(GOOD_NODE, free_shared_memory_bytes=disk.free)

    monkeypatch.setattr(preflight.time, "sleep", free_some)
    monkeypatch.setattr(preflight, "inspect_node", node)
    with contextlib.nullcontext() if waits else pytest.raises(ConfigError, match="remount"):
        check_node(settings_for("/models/Kimi-K2.6", OFFLOAD))
    assert len(slept) == waits


# NVIDIA's management library, for four H200 GPUs on a driver that is too old.
OLD_NVML = """
#include <string.h>
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, int size) { strcpy(text, "550.54"); return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 12040; return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, void **gpu) { *gpu = (void *)8; return 0; }
int nvmlDeviceGetName(void *gpu, char *text, int size) { strcpy(text, "NVIDIA H200"); return 0; }
int nvmlDeviceGetMemoryInfo(void *gpu, long long *info) { info[0] = 140LL << 30; return 0; }
"""


def test_doctor_probes_the_machine(tmp_path):
    build = [program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(build, input=OLD_NVML, text=True, check=True)
    machine = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "PATH": str(tmp_path),
        "CC": "gcc",
        "CUDA_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-c", "from app.cli.main import main; exit(main())"]
    run = subprocess.run(
        [*command, "doctor", "kimi-k3"], env=os.environ | machine, capture_output=True, text=True
    )
    report = " ".join(run.stdout.split())
    assert run.returncode == 1, run.stderr
    assert "FAIL driver 550.54, for CUDA 12." in report
    assert "FAIL GPUs 4 are visible" in report
    assert "FAIL C compiler missing" in report
    assert "CUDA toolkit nvcc, ninja, c++ not found" in report
    assert "Run `hf download moonshotai/Kimi-K3`" in report
    assert report.endswith("This machine cannot run moonshotai/Kimi-K3.")
