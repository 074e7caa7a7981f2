"""Every use of a private name of vLLM's. Check this file first when upgrading vLLM."""

from vllm.v1.engine.core_client import AsyncMPClient


def core_process_ids(client: AsyncMPClient) -> list[int]:
    return [process.pid for process in client.resources.engine_manager.processes]
