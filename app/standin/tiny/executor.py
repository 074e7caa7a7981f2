"""vLLM's Ray executor, on a cluster that has no GPUs to give its actors."""

from typing import Any, cast

import ray
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.v1.executor import ray_executor_v2


def wait_without_spinning() -> None:
    """The core and each worker would spin for a second after every message. Here they share
    their CPU cores with the work that they wait for."""
    SpinCondition.record_read = lambda _: None


class RayWorkerProc(ray_executor_v2.RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        return ray.get_runtime_context().get_node_id(), [cast(int, self._init_kwargs["rank"])]


class RayExecutorWithoutGpus(ray_executor_v2.RayExecutorV2):
    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        return {}

    def _init_executor(self) -> None:
        wait_without_spinning()
        ray_executor_v2.RayWorkerProc = RayWorkerProc
        super()._init_executor()
