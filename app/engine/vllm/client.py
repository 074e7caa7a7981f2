"""vLLM's engine core, read one step at a time.

`AsyncLLM` wakes a task for every token, at seven times the cost. The core client is internal to
vLLM, which is why vLLM's minor version is pinned.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import psutil
from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
from vllm.v1.engine import FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.executor import Executor
from vllm.v1.metrics.stats import RequestStateStats

from app.config.settings import Settings
from app.engine.vllm.inputs import Inputs
from app.engine.vllm.statistics import Statistics
from app.protocol.messages import Failure, Generation, Step

logger = logging.getLogger("ray.serve")
_FINISHES: dict[int, Any] = {
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.REPETITION: "length",
}


class Sequence:
    """A request in vLLM. `step` collects what has not been sent on yet."""

    def __init__(self, stream: int, on_milestone: Callable[["Sequence"], None]) -> None:
        self.id = ""
        self.step = Step(stream, [])
        self.on_milestone = on_milestone  # called at the first token, and at the end
        self.stats = RequestStateStats(arrival_time=time.time())
        self.prompt_tokens = self.cached_tokens = self.max_tokens = self.generated = 0
        self.top_logprobs = 0


class Client:
    def __init__(self, settings: Settings, config: Any, on_step: Callable[[], None]) -> None:
        """Returns when the model is loaded."""
        maybe_register_config_serialize_by_value()
        self._inputs = Inputs(settings, config)
        self._core = EngineCoreClient.make_async_mp_client(
            vllm_config=config,
            executor_class=Executor.get_class(config),
            collect_stats=True,
            renderer=self._inputs.renderer,
        )
        self.statistics = Statistics(config)
        self.context_length: int = config.model_config.max_model_len
        self.sequences: dict[str, Sequence] = {}
        self.failure = ""
        self._on_step, self._stall_timeout_s = on_step, settings.stall_timeout_s
        self._attempts = itertools.count()
        self._last_heard = time.monotonic()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]

    async def add(self, generation: Generation, sequence: Sequence) -> None:
        sequence.id = f"{generation.id}-{next(self._attempts)}"
        self.sequences[sequence.id] = sequence
        async with self._inputs.image_lock if generation.images else contextlib.nullcontext():
            request = await self._inputs.request(sequence.id, generation)
            sequence.prompt_tokens = len(request.prompt_token_ids)
            sequence.max_tokens = request.sampling_params.max_tokens
            sequence.top_logprobs = generation.sampling.logprobs or 0
            sequence.step.prompt_tokens = sequence.prompt_tokens
            if not self.failure:
                await self._core.add_request_async(request)

    async def abort(self, sequence: Sequence) -> None:
        """Does nothing for a sequence that has ended."""
        if self.sequences.pop(sequence.id, None) and not self.failure:
            await self._core.abort_requests_async([sequence.id])

    def shutdown(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._core.shutdown()

    async def _read(self) -> None:
        try:
            while True:
                self._take(await self._core.get_output_async())
                self._on_step()
        except Exception as error:
            self._fail(f"vLLM's engine core died ({error!r})")

    def _take(self, outputs: Any) -> None:
        self._last_heard = time.monotonic()
        tokens, decoding = 0, False
        for output in outputs.outputs:
            sequence = self.sequences.get(output.request_id)
            if sequence is None:
                continue
            ids, first = output.new_token_ids, not sequence.generated
            tokens += len(ids)
            sequence.generated += len(ids)
            sequence.step.tokens += ids
            if output.new_logprobs is not None:
                _take_logprobs(sequence, output.new_logprobs)
            if first or output.finish_reason is not None:
                self._milestone(sequence, output, outputs.timestamp, first)
            else:
                decoding = True
        self.statistics.step(outputs, tokens, decoding)

    def _milestone(self, sequence: Sequence, output: Any, timestamp: float, first: bool) -> None:
        step = sequence.step
        if first and output.new_token_ids:
            prefill = output.prefill_stats
            step.cached_tokens = sequence.cached_tokens = (
                prefill.num_cached_tokens if prefill else 0
            )
            self.statistics.first_output(output, timestamp, sequence.stats)
        if output.finish_reason is not None:
            del self.sequences[sequence.id]
            step.end, step.finish = True, _FINISHES.get(output.finish_reason)
            if step.finish:
                self.statistics.last_output(output, timestamp, sequence)
            elif output.mm_cache_miss_hashes:  # sent again, the images will be processed again
                self._inputs.renderer.queue_mm_cache_invalidations(output.mm_cache_miss_hashes)
                step.failure = Failure(503, "The engine lost an image.", code="lost")
            else:
                step.failure = Failure(500, "The engine could not finish this request.")
        sequence.on_milestone(sequence)

    async def _watch(self) -> None:
        """A busy core reports every step, even in a long prefill. An idle one is asked."""
        period = min(2.0, self._stall_timeout_s / 4)
        while not self.failure:
            await asyncio.sleep(period)
            silence = time.monotonic() - self._last_heard
            if silence > self._stall_timeout_s:
                self._fail(f"vLLM's engine core has been silent for {silence:.0f} s")
                self._kill_core()
            elif silence > period and not self.sequences:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(self._core.call_utility_async("is_sleeping"), period)
                    self._last_heard = time.monotonic()

    def _kill_core(self) -> None:
        for process in self._core.resources.engine_manager.processes:
            with contextlib.suppress(psutil.Error):
                psutil.Process(process.pid).kill()

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            logger.error("%s; %d requests will resume elsewhere", reason, len(self.sequences))
        while self.sequences:
            _, sequence = self.sequences.popitem()
            sequence.step.end = True
            sequence.step.failure = Failure(503, "The engine was lost.", code="lost")
            sequence.on_milestone(sequence)


def _take_logprobs(sequence: Sequence, rows: Any) -> None:
    width = sequence.top_logprobs + 1  # vLLM pads rows to the batch's widest
    ids, values = rows.logprob_token_ids[:, :width].tolist(), rows.logprobs[:, :width].tolist()
    sequence.step.logprobs = (sequence.step.logprobs or []) + list(zip(ids, values, strict=True))
