"""What this machine offers an Engine: the facts that `preflight` judges."""

import importlib.metadata
import os
import resource
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import psutil

_CAP_IPC_LOCK = 14


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class Driver:
    version: str
    cuda_major: int  # the newest CUDA that it runs
    gpus: tuple[Gpu, ...]


@dataclass(frozen=True)
class NoDriver:
    reason: str


@dataclass(frozen=True)
class Node:
    driver: Driver | NoDriver
    torch_cuda_major: int | None  # None if PyTorch was not built for CUDA
    has_c_compiler: bool
    has_python_headers: bool
    missing_jit_tools: tuple[str, ...]  # of those that FlashInfer compiles with
    has_precompiled_kernels: bool
    memory_bytes: int
    free_shared_memory_bytes: int
    has_rdma_device: bool
    lockable_bytes: int | None  # None if there is no limit


def inspect_node() -> Node:
    import torch  # slow, and this does not initialize CUDA

    return Node(
        driver=_driver() if torch.version.cuda else NoDriver("PyTorch is not a CUDA build"),
        torch_cuda_major=int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None,
        has_c_compiler=_has_c_compiler(),
        has_python_headers=Path(
            sysconfig.get_paths("posix_prefix")["include"], "Python.h"
        ).exists(),
        missing_jit_tools=_missing_jit_tools(),
        has_precompiled_kernels=_has_precompiled_kernels(),
        memory_bytes=_memory_bytes(),
        free_shared_memory_bytes=shutil.disk_usage("/dev/shm").free,
        has_rdma_device=any(Path("/dev/infiniband").glob("uverbs*")),
        lockable_bytes=_lockable_bytes(),
    )


def gpu_name() -> str:
    driver = _driver()
    return driver.gpus[0].name if isinstance(driver, Driver) and driver.gpus else ""


def _driver() -> Driver | NoDriver:
    import pynvml  # comes with vLLM's CUDA build

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return Driver(
                version=pynvml.nvmlSystemGetDriverVersion(),
                # This variant asks libcuda, so it sees NVIDIA's forward compatibility package.
                cuda_major=pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000,
                gpus=tuple(
                    Gpu(pynvml.nvmlDeviceGetName(gpu), pynvml.nvmlDeviceGetMemoryInfo(gpu).total)
                    for gpu in handles
                ),
            )
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return NoDriver(str(error))


def _has_c_compiler() -> bool:
    """Looks where Triton does."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return any(map(shutil.which, names))


def _missing_jit_tools() -> tuple[str, ...]:
    """Looks where FlashInfer does. CUDA_HOME wins over PATH, even if it is wrong."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = {
        "nvcc": [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"],
        "ninja": ["ninja"],
        "c++": (os.environ.get("CXX") or "c++").split()[:1],
    }
    return tuple(tool for tool, paths in places.items() if not any(map(shutil.which, paths)))


def _has_precompiled_kernels() -> bool:
    """FlashInfer ignores kernels that were built for another of its versions."""
    packages = ("flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache")
    try:
        return len({importlib.metadata.version(name).partition("+")[0] for name in packages}) == 1
    except importlib.metadata.PackageNotFoundError:
        return False


def _memory_bytes() -> int:
    """The machine's memory, or the container's limit (cgroup v2 or v1) if that is lower."""
    files = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def _lockable_bytes() -> int | None:
    """CAP_IPC_LOCK lifts the limit, but only from the effective set, which is empty for a
    container that does not run as root."""
    status = Path("/proc/self/status").read_text()
    effective = int(status.partition("CapEff:")[2].split()[0], 16)
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit == resource.RLIM_INFINITY or effective >> _CAP_IPC_LOCK & 1 else limit
