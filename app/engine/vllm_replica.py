"""Loading and stopping vLLM in a Serve replica, for the Engine and the Prefill alike."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING

from ray import serve

from app.cluster.nodes import node_address
from app.config.settings import Settings
from app.doctor.preflight import check_node
from app.doctor.tiers import fit_tiers
from app.engine import gang
from app.engine.ports import reserve_port
from app.engine.vllm.arguments import engine_config
from app.transport.picker import GANG
from app.util import process, tracing

if TYPE_CHECKING:
    from app.engine.vllm.client import Client

logger = logging.getLogger("ray.serve")


class VllmReplica:
    async def _load_model(self, settings: Settings) -> "Client":
        self._gang = member = serve.get_replica_context().gang_context
        if settings.notice:
            logger.warning(settings.notice)
        tracing.start_exporter()
        await asyncio.to_thread(fit_tiers, settings)
        await asyncio.to_thread(check_node, settings)
        rank_arguments = await gang.join(member, settings.load_timeout_s) if member else {}
        if settings.prefill:
            _configure_nixl(settings, member.rank if member else 0)
        with process.keeping_the_log_file():
            config = engine_config(settings, **rank_arguments)
            from app.engine.vllm.client import Client  # vLLM is imported in this process only

            self._client = Client(settings, config)
            await self._client.start()
        gang.joined()
        process.prepare_replica()
        process.collect_garbage_in_short_pauses()
        logger.info(
            "The model is ready, with %d tokens of KV cache.", self._client.info.cache_tokens
        )
        return self._client

    def record_replica_metadata(self) -> dict[str, list[str]]:
        """Serve passes this to the routers."""
        return {GANG: self._gang.member_replica_ids} if self._gang else {}

    def __del__(self) -> None:
        """Serve calls this once the replica has drained. A rank must go on stepping for the rest
        of its gang, so its engine core ends only when Serve kills them all."""
        if hasattr(self, "_client") and not self._gang:
            self._client.shutdown()


def _configure_nixl(settings: Settings, rank: int) -> None:
    """Replicas can share a node, so each needs a port of its own. vLLM adds the rank to it."""
    host = os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", node_address())
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(reserve_port() - rank)
    for name, value in settings.nixl_environment(host).items():
        os.environ.setdefault(name, value)
