"""Checks that this node can run an Engine, before hours of download show that it cannot.

A check fails only for what cannot work. What is merely slow, or rests on a guess, is a warning.
"""

import enum
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from app.config.engine import EngineSettings
from app.doctor.node import Node, NoDriver, inspect_node
from app.protocol.errors import ConfigError
from app.sizing.hardware import GIB, MODELS, Layout, offload_bytes

logger = logging.getLogger("ray.serve")

SKIP_VARIABLE = "KIMI_SKIP_NODE_CHECKS"
MIN_SHARED_MEMORY = 256 << 20  # one of vLLM's message queues takes 240 MiB
AMPLE_SHARED_MEMORY = 8 * GIB  # a queue for each rank, NCCL's buffers and Ray's object store
RELEASE_S = 300  # for the kernel to free the offload tier of an Engine that has just stopped
MIN_LOCKABLE = GIB  # container runtimes give either a few MiB or no limit
SIZE_TOLERANCE = 0.05  # of a checkpoint's estimated size


class Verdict(enum.Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(NamedTuple):
    subject: str
    verdict: Verdict
    text: str  # what was found and, unless it is OK, the fix


def check_node(settings: EngineSettings) -> None:
    """Logs each warning, and raises ConfigError with the fix for all that cannot work."""
    if not settings.needs_gpus or os.environ.get(SKIP_VARIABLE) == "1":
        return
    wait_for_shared_memory(_shared_offload_bytes(settings) + MIN_SHARED_MEMORY)
    failures = []
    for subject, verdict, text in examine(settings, inspect_node()):
        if verdict is Verdict.WARN:
            logger.warning("Node check, %s: %s", subject, text)
        elif verdict is Verdict.FAIL:
            failures.append(f"- {subject}: {text}")
    if failures:
        heading = f"this node cannot run {settings.model} (to try anyway, set {SKIP_VARIABLE}=1):"
        raise ConfigError("\n".join([heading, *failures]))


def wait_for_shared_memory(needed: int) -> None:
    """vLLM kills its workers without waiting for them, so their memory can outlast the replica."""
    for waited in range(RELEASE_S):
        usage = shutil.disk_usage("/dev/shm")
        if not usage.free < needed <= usage.total:
            return
        if not waited:
            logger.warning("Waiting up to %d s for room in /dev/shm.", RELEASE_S)
        time.sleep(1)


def examine(settings: EngineSettings, node: Node) -> list[Finding]:
    return [
        *_gpus(settings, node),
        *_compilers(settings, node),
        *_weights(settings),
        *_memory(settings, node),
        *_rdma(settings, node),
    ]


def _gpus(settings: EngineSettings, node: Node) -> Iterator[Finding]:
    driver, cuda = node.driver, node.torch_cuda_major
    if cuda is None:
        yield Finding("driver", Verdict.WARN, "PyTorch is not a CUDA build, so GPUs go unchecked.")
        return
    if isinstance(driver, NoDriver):
        yield Finding(
            "driver",
            Verdict.FAIL,
            f"NVIDIA's driver does not answer ({driver.reason}). Install one for CUDA {cuda}. In a "
            "container, pass `--gpus all`, or set the chart's gpu.runtimeClassName.",
        )
        return
    found = f"{driver.version}, for CUDA {driver.cuda_major}."
    if driver.cuda_major >= cuda:
        yield Finding("driver", Verdict.OK, found)
    else:
        may_work = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
        fix = f"PyTorch needs CUDA {cuda}. Upgrade the driver (CUDA 13 needs 580 or later)."
        yield Finding("driver", Verdict.WARN if may_work else Verdict.FAIL, f"{found} {fix}")

    topology = settings.topology
    needed = topology.gpus if topology.pipeline_parallel_size == 1 else 1
    if len(driver.gpus) < needed:
        yield Finding(
            "GPUs",
            Verdict.FAIL,
            f"{len(driver.gpus)} are visible, and the config needs {needed} on one node. Use a "
            "larger node, or lower tensor_parallel_size and raise pipeline_parallel_size.",
        )
        return
    gpu = max(driver.gpus, key=lambda gpu: gpu.memory_bytes)
    found = f"{len(driver.gpus)} {gpu.name} of {gpu.memory_bytes / GIB:.0f} GiB."
    share = _weight_bytes(settings) / topology.gang_gpus
    if share <= gpu.memory_bytes:
        yield Finding("GPUs", Verdict.OK, found)
    else:
        shrinks = settings.engine.keys() & {"cpu_offload_gb", "hf_overrides", "quantization"}
        yield Finding(
            "GPUs",
            Verdict.FAIL if _size_is_known(settings) and not shrinks else Verdict.WARN,
            f"{found} Over {topology.gang_gpus} GPUs, the weights alone take about "
            f"{share / GIB:.0f} GiB of each. Use more or larger GPUs; `kimi-serve check` says "
            "what fits.",
        )


def _compilers(settings: EngineSettings, node: Node) -> Iterator[Finding]:
    for subject, present, package in (
        ("C compiler", node.has_c_compiler, "build-essential"),
        ("Python headers", node.has_python_headers, "python3-dev"),
    ):
        if present:
            yield Finding(subject, Verdict.OK, "found.")
        else:
            fix = f"missing, so Triton cannot build its kernel launchers. Install {package}."
            yield Finding(subject, Verdict.FAIL, fix)
    if node.torch_cuda_major is None:
        return

    if node.missing_jit_tools:
        named = re.search("flashinfer(?!_autotune)|trtllm", str(settings.engine), re.IGNORECASE)
        is_fatal = (settings.family in ("k3", "k3.1") or named) and not node.has_precompiled_kernels
        effect = "this config cannot start" if is_fatal else "vLLM may fall back to slower kernels"
        yield Finding(
            "CUDA toolkit",
            Verdict.FAIL if is_fatal else Verdict.WARN,
            f"{', '.join(node.missing_jit_tools)} not found, so {effect}. Install the CUDA "
            f"{node.torch_cuda_major} toolkit and g++, set CUDA_HOME, and activate the virtual "
            "environment, which has ninja.",
        )
    else:
        yield Finding("CUDA toolkit", Verdict.OK, "nvcc, ninja and c++ found.")

    if node.has_precompiled_kernels:
        yield Finding("FlashInfer", Verdict.OK, "its precompiled kernels are installed.")
    else:
        yield Finding(
            "FlashInfer",
            Verdict.WARN,
            "its precompiled kernels are missing, so a first start compiles or downloads them, "
            "which needs the internet. Run `python -m flashinfer download-kernels`.",
        )


def _weights(settings: EngineSettings) -> Iterator[Finding]:
    from huggingface_hub import constants, try_to_load_from_cache

    hub = Path(constants.HF_HUB_CACHE)
    if constants.HF_HUB_OFFLINE:
        for name, revision, needs_weights in settings.hub_repositories:
            label = f"{name}@{revision}" if revision else name
            file = "config.json" if needs_weights else "tokenizer_config.json"
            if isinstance(try_to_load_from_cache(name, file, hub, revision), str):
                yield Finding("weights", Verdict.OK, f"{label} is in {hub}.")
            else:
                command = f"hf download {name}" + (f" --revision {revision}" if revision else "")
                fix = f"HF_HUB_OFFLINE is set, and {label} is not in {hub}. Run `{command}`."
                yield Finding("weights", Verdict.FAIL, fix)
        return
    downloads = {repository.name for repository in settings.hub_repositories}
    if settings.model not in downloads or settings.engine.get("load_format") == "dummy":
        return

    cache = Path(settings.engine.get("download_dir") or hub)
    blobs = (cache / f"models--{settings.model.replace('/', '--')}" / "blobs").glob("*")
    size = _weight_bytes(settings)
    remaining = max(0, size - sum(blob.stat().st_size for blob in blobs if blob.exists()))
    existing = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free if os.access(existing, os.W_OK) else 0
    found = f"about {remaining / 1e9:.0f} GB to download, and {cache} can take {free / 1e9:.0f} GB."
    if free >= remaining - SIZE_TOLERANCE * size:
        yield Finding("disk", Verdict.OK, found)
    else:
        verdict = Verdict.FAIL if _size_is_known(settings) else Verdict.WARN
        yield Finding("disk", verdict, f"{found} Point HF_HOME at a writable disk with room.")


def _memory(settings: EngineSettings, node: Node) -> Iterator[Finding]:
    engine = settings.engine
    offload = offload_bytes(engine)
    is_native = engine.get("kv_offloading_backend", "native") == "native"
    per_node = offload // settings.topology.pipeline_parallel_size
    if is_native and per_node >= node.memory_bytes:
        yield Finding(
            "memory",
            Verdict.FAIL,
            f"{node.memory_bytes / GIB:.0f} GiB, and KV offload alone takes {per_node / GIB:.0f} "
            "GiB. Lower kv_offloading_size, or raise the container's memory limit.",
        )

    tier = _shared_offload_bytes(settings)
    spare = node.free_shared_memory_bytes - tier
    found = f"{node.free_shared_memory_bytes / GIB:.1f} GiB free in /dev/shm"
    found += f", and KV offload takes {tier / GIB:.0f} GiB." if tier else "."
    if spare >= AMPLE_SHARED_MEMORY:
        yield Finding("shared memory", Verdict.OK, found)
    else:
        size = -(-(tier + 2 * AMPLE_SHARED_MEMORY) // GIB)
        yield Finding(
            "shared memory",
            Verdict.WARN if spare >= MIN_SHARED_MEMORY else Verdict.FAIL,
            f"{found} Run `mount -o remount,size={size}G /dev/shm`, pass `--shm-size {size}g` to "
            "Docker, or raise the chart's gpu.sharedMemory.",
        )


def _shared_offload_bytes(settings: EngineSettings) -> int:
    """Under the Ray executor, vLLM wants room for the whole offload tier on every node."""
    engine = settings.engine
    is_native = engine.get("kv_offloading_backend", "native") == "native"
    connector = (engine.get("kv_transfer_config") or {}).get("kv_connector")
    is_simple = os.environ.get("VLLM_USE_SIMPLE_KV_OFFLOAD") == "1"  # it pins private memory
    is_shared = is_native and not is_simple and connector in (None, "OffloadingConnector")
    return offload_bytes(engine) if is_shared else 0


def _rdma(settings: EngineSettings, node: Node) -> Iterator[Finding]:
    topology = settings.topology
    if isinstance(node.driver, NoDriver):
        return
    may_span_nodes = topology.pipeline_parallel_size * topology.data_parallel_size > 1
    if not settings.prefill and not (may_span_nodes and topology.gang_gpus > len(node.driver.gpus)):
        return
    if not node.has_rdma_device or os.environ.get("NCCL_IB_DISABLE") == "1":
        yield Finding(
            "RDMA",
            Verdict.WARN,
            "not available, so NCCL and NIXL reach the other nodes over TCP, which is slow. Give "
            "the container /dev/infiniband (the chart's gpu.rdma).",
        )
    elif node.lockable_bytes is not None and node.lockable_bytes < MIN_LOCKABLE:
        yield Finding(
            "RDMA",
            Verdict.FAIL,
            f"only {node.lockable_bytes >> 10} KiB of memory can be locked, too little for NCCL's "
            "buffers. Run `ulimit -l unlimited` before starting Ray. On Kubernetes, give "
            "containerd's service LimitMEMLOCK=infinity, or set the chart's gpu.rdma.runAsRoot.",
        )
    else:
        yield Finding("RDMA", Verdict.OK, "a device is present, and memory can be locked.")


def _weight_bytes(settings: EngineSettings) -> int:
    if settings.family not in MODELS:
        return 0
    return Layout.of(settings.family, settings.model, settings.engine).model.weights_gb * 10**9


def _size_is_known(settings: EngineSettings) -> bool:
    """Somebody else's checkpoint may be pruned or quantized further, and Moonshot has small
    models that can run under a Kimi family's name."""
    return settings.model.startswith(("moonshotai/Kimi-K", "nvidia/Kimi-K"))
