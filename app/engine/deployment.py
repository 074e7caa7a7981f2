"""The Engine deployment."""

import asyncio
import logging

from app.config.settings import Settings
from app.engine.preflight import check_node
from app.engine.service import EngineService
from app.engine.vllm.arguments import engine_config
from app.standin import seam
from app.util import process, tracing

logger = logging.getLogger("ray.serve")


class Engine(EngineService):
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        if notice := seam.notice(settings):
            logger.warning(notice)
        tracing.start_exporter()
        await asyncio.to_thread(check_node, settings)
        with process.keeping_the_log_file():
            config = engine_config(settings)
            from app.engine.vllm.client import Client  # vLLM is imported in this process only

            self._client = Client(settings, config)
            await self._client.start()
        super().__init__(settings, self._client)
        self._client.on_step = self.step_done
        process.prepare_replica()
        logger.info(
            "The model is ready, with %d tokens of KV cache.", self._client.info.cache_tokens
        )

    def __del__(self) -> None:
        if hasattr(self, "_client"):
            self._client.shutdown()
