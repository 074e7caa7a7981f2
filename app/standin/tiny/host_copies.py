"""The copy engine of vLLM's host tier, without CUDA. Importing this registers it.

A copy is made as late as vLLM's contract allows, when it is first waited for or asked about. So a
block that is read or reused too early gives a wrong answer, as it may on a GPU.
"""

import ctypes

import numpy as np
from vllm.platforms.interface import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


class LateStream(CopyStream):
    def __init__(self, queue: list[tuple[int, int, int]]) -> None:
        self._queue = queue  # all the streams of an engine share it, which keeps them in order

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        columns = (batch.dst_ptrs, batch.src_ptrs, batch.sizes)
        self._queue += zip(*(column[:num_ops].tolist() for column in columns), strict=True)

    def synchronize(self) -> None:
        for destination, source, size in self._queue:
            ctypes.memmove(destination, source, size)
        self._queue.clear()

    make_compute_wait = abort = synchronize

    def done(self) -> bool:
        self.synchronize()
        return True

    def wait_for_compute(self) -> None:
        """The CPU's operations have ended when their calls return."""

    def wait_for(self, previous: CopyStream) -> None:
        """The queue is in order."""

    def elapsed_seconds(self) -> float:
        return 0.0


class LateEngine(CopyEngine):
    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu
        self._queue: list[tuple[int, int, int]] = []

    def new_stream(self) -> CopyStream:
        return LateStream(self._queue)

    def new_batch(self, num_ops: int) -> CopyBatch:
        return CopyBatch(*np.zeros((3, num_ops), np.uint64))


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: object) -> CopyEngine:
        return LateEngine(device_to_cpu)


DeviceRuntimeFactory.register(PlatformEnum.OOT, __name__, HostRuntime.__name__)
