"""Reading vLLM's arguments for KV connectors."""

from collections.abc import Mapping
from typing import Any

GIB = 1 << 30
NIXL = "NixlConnector"


def offload_bytes(engine: Mapping[str, Any]) -> int:
    """The host memory that one replica's KV offload takes, over all its ranks."""
    if gib := engine.get("kv_offloading_size"):
        return int(gib * GIB)
    connector = (engine.get("kv_transfer_config") or {}).get("kv_connector_extra_config") or {}
    return int(connector.get("cpu_bytes_to_use", 0))
