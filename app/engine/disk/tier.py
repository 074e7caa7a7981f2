"""The tier, which vLLM loads in its engine core. A job that raises OSError costs a recompute."""

import os
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vllm.v1.kv_offload.tiering.base import TransferJob
from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager

from app.engine.disk.quota import Quota

_CHECKSUM_BYTES = 4  # after a file's block, where vLLM does not read


class DiskTier(FileSystemTierManager):
    """vLLM's never deletes a file, and would attend to whatever a failing disk returns."""

    def __init__(self, *, quota_dir: str, limit_bytes: int, **options: Any) -> None:
        super().__init__(**options)
        self._quota = Quota(Path(quota_dir), limit_bytes)
        self._pool: Any = _WrappingPool(self._pool)

    def submit_store(self, job_metadata: TransferJob) -> None:
        self._pool.wrap = lambda store: self._store(job_metadata, store)
        super().submit_store(job_metadata)

    def submit_load(self, job_metadata: TransferJob) -> None:
        self._pool.wrap = lambda load: self._load(job_metadata, load)
        super().submit_load(job_metadata)

    def _store(self, job: TransferJob, store: Callable[[], None]) -> None:
        blocks = list(self._blocks(job))
        with self._quota.room_for(len(blocks) * (self._block_size + _CHECKSUM_BYTES)):
            new = [(path, block) for path, block in blocks if not os.path.exists(path)]
            store()
            for path, block in new:
                with open(path, "r+b") as file:
                    file.seek(self._block_size)
                    file.write(_checksum(path, block))

    def _load(self, job: TransferJob, load: Callable[[], None]) -> None:
        try:
            load()
        finally:  # vLLM would keep the blocks before a failed one, unchecked
            self._load_progress.pop(job.job_id, None)
        if not self._load_job_keys[job.job_id]:  # the host tier had no room, so nothing was read
            return
        damaged = []
        for path, block in reversed(list(self._blocks(job))):  # a prompt's start is evicted last
            with open(path, "rb") as file:
                file.seek(self._block_size)
                damaged += [path] * (file.read() != _checksum(path, block))
            os.utime(path)
        for path in damaged:
            Path(path).unlink(missing_ok=True)
        if damaged:
            raise OSError(f"{len(damaged)} damaged files of KV cache were deleted: {damaged[0]}")

    def _blocks(self, job: TransferJob) -> Iterator[tuple[str, memoryview]]:
        """Each block's file, and its place in host memory."""
        memory, size = self._primary_kv_view.cast("B"), self._block_size
        for key, chunk in zip(job.keys, map(int, job.chunk_ids), strict=True):
            yield self.file_mapper.get_file_name(key), memory[chunk * size : (chunk + 1) * size]


class _WrappingPool:
    """Runs each task of vLLM's thread pool inside the `wrap` that was set when it was queued."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self.wrap: Callable[[Callable[[], None]], None] = lambda task: task()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def enqueue_store(self, job_id: int, count: int, tasks: list[Callable[[], None]]) -> None:
        self._pool.enqueue_store(job_id, count, [partial(self.wrap, task) for task in tasks])

    def enqueue_load(self, job_id: int, count: int, tasks: list[Callable[[], None]]) -> None:
        self._pool.enqueue_load(job_id, count, [partial(self.wrap, task) for task in tasks])


def _checksum(path: str, block: memoryview) -> bytes:
    return zlib.crc32(block, zlib.crc32(os.path.basename(path).encode())).to_bytes(_CHECKSUM_BYTES)
