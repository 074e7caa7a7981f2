"""NIXL on a machine with few cores."""

from functools import partial

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker


def stop_busy_polling() -> None:
    """NIXL's progress thread keeps a core busy in each worker, even while it is idle. Transfers
    also advance whenever vLLM asks for their state, as it does while it holds or awaits blocks."""
    base_worker.nixl_agent_config = partial(base_worker.nixl_agent_config, enable_prog_thread=False)
