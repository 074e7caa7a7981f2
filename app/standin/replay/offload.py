"""The host-memory tier of vLLM's `OffloadingConnector`, without CUDA. Only the copying is ours:
what is stored, evicted and restored is decided by vLLM."""

import ctypes
import time
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np
from vllm.config import get_current_vllm_config
from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    DevicePointers,
    LoadStoreSpec,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from app.standin.cpu_worker.options import KV_BYTES_PER_TOKEN, Options, options_in
from app.standin.replay.clock import sleep_until


class Fault(StrEnum):
    """Tests write one of these to the connector's `fault_file`. It strikes the next load."""

    NONE = ""
    FAIL = "fail"
    MISPLACE = "misplace"  # the blocks arrive in reverse order


@dataclass
class _Transfer:
    done_at: float
    result: TransferResult


class HostCopier(OffloadingWorker):
    """Copies at once, and reports a load as finished when the modelled link would have."""

    def __init__(self, spec: CPUOffloadingSpec, options: Options) -> None:
        self._blocks_per_chunk = spec.blocks_per_chunk
        self._page_bytes = spec.cpu_page_size_per_worker // spec.blocks_per_chunk
        self._memory = np.zeros((spec.num_chunks, spec.cpu_page_size_per_worker), np.uint8)
        self._fault_file = spec.extra_config.get("fault_file")
        self._model, self._speed = options.step_time, options.speed
        self._transfers: list[_Transfer] = []
        self._link_free_at = 0.0

    def submit_store(
        self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec
    ) -> bool:
        hosts = self._host_addresses(dst_spec, device_ptrs)
        for host, device in zip(hosts, device_ptrs.ptrs.tolist(), strict=True):
            ctypes.memmove(host, device, self._page_bytes)
        self._transfers.append(_Transfer(0.0, self._result(job_id, len(hosts))))
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: LoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        fault = self._take_fault()
        if fault is Fault.FAIL:
            self._transfers.append(_Transfer(0.0, TransferResult(job_id, success=False)))
            return True
        hosts = self._host_addresses(src_spec, device_ptrs)
        if fault is Fault.MISPLACE:
            hosts.reverse()
        for host, device in zip(hosts, device_ptrs.ptrs.tolist(), strict=True):
            ctypes.memmove(device, host, self._page_bytes)
        result = self._result(job_id, len(hosts))
        start = max(self._link_free_at, time.monotonic())
        self._link_free_at = start + (result.transfer_time or 0) / self._speed
        self._transfers.append(_Transfer(self._link_free_at, result))
        return True

    def get_finished(self) -> list[TransferResult]:
        now = time.monotonic()
        finished = [transfer.result for transfer in self._transfers if transfer.done_at <= now]
        self._transfers = [transfer for transfer in self._transfers if transfer.done_at > now]
        return finished

    def wait(self, job_ids: set[int]) -> None:
        for transfer in self._transfers:
            if transfer.result.job_id in job_ids:
                sleep_until(transfer.done_at)

    make_compute_wait = wait

    def _host_addresses(self, chunks: LoadStoreSpec, device_ptrs: DevicePointers) -> list[int]:
        """A chunk holds several blocks, and a transfer may start in the middle of its first."""
        assert isinstance(chunks, CPULoadStoreSpec)
        size = self._blocks_per_chunk
        pages = (np.asarray(chunks.block_ids, np.int64)[:, None] * size + np.arange(size)).ravel()
        pages = pages[device_ptrs.block_indices[0] % size :][: len(device_ptrs.ptrs)]
        return (self._memory.ctypes.data + pages * self._page_bytes).tolist()

    def _result(self, job_id: int, blocks: int) -> TransferResult:
        """With modelled hardware, the metrics get the modelled bytes and seconds."""
        size, seconds = blocks * self._page_bytes, 0.0
        if self._model:
            tokens = size // KV_BYTES_PER_TOKEN
            size = tokens * self._model.offloaded_bytes_per_token
            seconds = tokens * self._model.restore_s_per_token
        return TransferResult(job_id, success=True, transfer_size=size, transfer_time=seconds)

    def _take_fault(self) -> Fault:
        if not self._fault_file or not (path := Path(self._fault_file)).exists():
            return Fault.NONE
        fault = Fault(path.read_text())
        path.unlink()
        return fault


class HostTierSpec(CPUOffloadingSpec):
    BLOCK_SIZE_ALIGNMENT = 1  # padding these tiny blocks to memory pages would shrink the tier
    extra_config_keys = CPUOffloadingSpec.extra_config_keys | {"fault_file"}

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        return HostCopier(self, options_in(get_current_vllm_config().additional_config))
