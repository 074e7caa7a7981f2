"""Every use of a private name of vLLM's. Check this file first when upgrading vLLM."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import msgspec
from vllm.v1.engine import PrefixHashConfig

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core_client import AsyncMPClient
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.request import Request


def core_process_ids(client: "AsyncMPClient") -> list[int]:
    manager = cast("CoreEngineProcManager", client.resources.engine_manager)
    return [process.pid for process in manager.processes if process.pid]


async def prefix_hash_config(client: "AsyncMPClient") -> PrefixHashConfig | None:
    """None without prefix caching. The core sends it at start-up, but this client drops it."""
    config = await client.call_utility_async("__getattribute__", "prefix_hash_config")
    return msgspec.convert(config, PrefixHashConfig | None, from_attributes=True)


def replace_grammar_backend(
    scheduler: "Scheduler",
    start: "Callable[[Request], None]",
    advance: "Callable[[Request, list[int]], bool]",
) -> None:
    """vLLM has no public way to add a grammar backend."""
    manager = scheduler.structured_output_manager
    manager.grammar_init, manager.accept_tokens = start, advance  # type: ignore[method-assign, assignment]
