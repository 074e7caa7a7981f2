"""The Engine: prompt ids in, token ids out."""

import asyncio
import logging
from typing import TYPE_CHECKING

from app.config.settings import Settings
from app.engine.vllm.arguments import engine_config
from app.protocol.errors import ApiError, overloaded
from app.protocol.messages import Address, Failure, Generation, Step
from app.scaling import PRESSURE, pressure
from app.transport.channel import Link, Outbox, quiet_when_lost
from app.transport.routing import Route
from app.util import metrics, process

if TYPE_CHECKING:
    from app.engine.vllm.client import Sequence

logger = logging.getLogger("ray.serve")
_NOT_KIMI = {
    "cpu": "This is NOT Kimi: a small model runs on the CPU in its place.",
    "replay": "This is NOT Kimi: the replay worker plays scripted tokens, and runs no model.",
}


class Engine:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        if settings.worker in _NOT_KIMI:
            logger.warning(_NOT_KIMI[settings.worker])
        self._settings = settings
        self._capacity = settings.max_running_requests + settings.max_waiting_requests
        self._interval_s = settings.stream_interval_ms / 1000
        self._outbox = Outbox()
        self._links: dict[Sequence, Link] = {}
        self._timer: asyncio.TimerHandle | None = None
        with process.keeping_the_log_file():
            config = engine_config(settings)
            from app.engine.vllm.client import Client  # vLLM is imported in this process only

            self._vllm = Client(settings, config, self._send_soon)
        process.collect_garbage_less_often()
        logger.info("The model is ready.")

    @quiet_when_lost
    async def generate(
        self, generation: Generation, resumed: bool, address: Address, route: Route
    ) -> None:
        from app.engine.vllm.client import Sequence

        link = await self._outbox.link(address)
        ended = asyncio.get_running_loop().create_future()

        def on_milestone(sequence: Sequence) -> None:
            if sequence.step.cached_tokens is not None:
                _observe_first_token(sequence)
            if sequence.step.end and not ended.done():
                ended.set_result(None)
            _send(sequence, link)

        sequence = Sequence(address.stream, on_milestone)
        try:
            if self._vllm.failure:
                raise ApiError(503, "The engine is being replaced.", code="unavailable")
            if len(self._vllm.sequences) >= self._capacity and not resumed:
                raise overloaded()
            self._links[sequence] = link
            await self._vllm.add(generation, sequence)
            self._send_soon()
            await link.guard(ended)
        except ApiError as error:
            link.send(Step(address.stream, [], end=True, failure=Failure(*error.args)))
        finally:
            self._links.pop(sequence, None)
            await self._vllm.abort(sequence)
            counts = sequence.generated, sequence.prompt_tokens
            process.log_request(generation.id, "Generated %d tokens after %d", *counts)

    async def context_length(self) -> int:
        self.check_health()
        return self._vllm.context_length

    def check_health(self) -> None:
        metrics.open_requests().set(len(self._links), {"stage": "Engine"})
        metrics.queue_depth().set(self._waiting())
        if self._vllm.failure:
            raise RuntimeError(self._vllm.failure)

    def record_autoscaling_stats(self) -> dict[str, float]:
        scheduler = self._vllm.statistics.scheduler
        running, most = scheduler.num_running_reqs, self._settings.max_running_requests
        return {PRESSURE: pressure(running, self._waiting(), most, scheduler.kv_cache_usage)}

    def __del__(self) -> None:
        if hasattr(self, "_vllm"):
            self._vllm.shutdown()

    def _waiting(self) -> int:
        return self._vllm.statistics.scheduler.num_waiting_reqs

    def _send_soon(self) -> None:
        """First tokens and ends go at once. The rest is merged for `stream_interval_ms`."""
        if not self._interval_s:
            self._send_all()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._interval_s, self._send_all)

    def _send_all(self) -> None:
        self._timer = None
        if self._links and self._interval_s:  # a steady beat, whenever the steps fall
            self._send_soon()
        for sequence, link in self._links.items():
            if sequence.step.tokens or sequence.step.prompt_tokens is not None:
                _send(sequence, link)


def _send(sequence: "Sequence", link: Link) -> None:
    link.send(sequence.step)
    sequence.step = Step(sequence.step.stream, [])


def _observe_first_token(sequence: "Sequence") -> None:
    stats = sequence.stats
    metrics.first_token().observe(
        max(0.0, stats.scheduled_ts - stats.queued_ts), {"stage": "queue"}
    )
    metrics.first_token().observe(
        max(0.0, stats.first_token_ts - stats.scheduled_ts), {"stage": "prefill"}
    )
