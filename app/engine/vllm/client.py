"""vLLM's engine core, read one step at a time.

`AsyncLLM` wakes a task for every token, at seven times the cost. The core client is internal to
vLLM, which is why vLLM's minor version is pinned.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil
from vllm.config import VllmConfig
from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import AsyncMPClient, EngineCoreClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.executor import Executor
from vllm.v1.metrics.stats import RequestStateStats
from vllm.v1.outputs import LogprobsLists

from app.config.settings import Settings
from app.doctor.node import gpu_name
from app.engine.core import SchedulerLoad, Sequence
from app.engine.vllm.block_hashes import BlockHasher
from app.engine.vllm.cache_size import cache_size, state_tokens
from app.engine.vllm.compat import core_process_ids, prefix_hash_config
from app.engine.vllm.inputs import Inputs
from app.engine.vllm.statistics import Statistics
from app.protocol import stream
from app.protocol.conversation import Json
from app.protocol.errors import ApiError
from app.protocol.messages import EngineInfo, Generation
from app.protocol.progress import Wait
from app.protocol.stream import Outcome

logger = logging.getLogger("ray.serve")
_FINISH_REASONS: dict[FinishReason | None, stream.FinishReason] = {
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.REPETITION: "repetition",
}


class Running:
    """A sequence that vLLM has, with what vLLM's metrics need to know of it."""

    def __init__(
        self, sequence: Sequence, prompt_tokens: int, max_tokens: int, top: int | None
    ) -> None:
        self.sequence, self.prompt_tokens, self.max_tokens = sequence, prompt_tokens, max_tokens
        self.top_logprobs = top
        self.cached_tokens = 0
        self.stats = RequestStateStats(arrival_time=time.time())

    @property
    def generated(self) -> int:
        return self.sequence.generated


class Watchdog:
    """How long the core has shown no progress."""

    def __init__(self) -> None:
        self._steps, self._since = 0, time.monotonic()

    @property
    def stall_s(self) -> float:
        return time.monotonic() - self._since

    def stepped(self, sound_steps: int) -> None:
        """`BatchingScheduler` counts the steps that were not stuck."""
        if sound_steps != self._steps:
            self._steps, self._since = sound_steps, time.monotonic()

    def answered(self) -> None:
        self._since = time.monotonic()


class Client:
    """`EngineCore`, on vLLM."""

    def __init__(self, settings: Settings, config: VllmConfig) -> None:
        maybe_register_config_serialize_by_value()
        self._settings, self._config = settings, config
        self._inputs = Inputs(settings, config)
        self._running: dict[str, Running] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.on_step: Callable[[], None] = lambda: None
        self.failure = ""

    async def start(self) -> None:
        """Loads the model. That happens in a thread, so that Serve can stop a loading replica."""
        timeout_s = self._settings.load_timeout_s
        try:
            self._core = await asyncio.wait_for(asyncio.to_thread(self._connect), timeout_s)
        except TimeoutError:
            self.shutdown()
            problem = f"The model did not load within {timeout_s:g} s (args.load_timeout_s)."
            raise RuntimeError(problem) from None
        cache = cache_size(self._config)
        self.info = EngineInfo(
            context_length=self._config.model_config.max_model_len,
            cache_tokens=cache.tokens,
            gpu_cache_tokens=cache.gpu_tokens,
            host_cache_tokens=cache.offload_tokens,
            gpu=self._settings.modelled_gpu or (gpu_name() if self._settings.needs_gpus else ""),
            state_tokens=state_tokens(self._core.get_kv_cache_group_metadata()),
        )
        hash_config = await prefix_hash_config(self._core)
        self._hasher = BlockHasher(hash_config) if hash_config else None
        self._statistics = Statistics(self._config)
        self._watchdog = Watchdog()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]

    @property
    def load(self) -> SchedulerLoad:
        return self._statistics.load

    async def add(self, generation: Generation, sequences: list[Sequence], order: int) -> int:
        prompt_tokens = generation.prompt_tokens
        async with self._inputs.image_lock if generation.images else contextlib.nullcontext():
            for sequence in sequences:
                request = await self._inputs.request(sequence, generation, order)
                ids, parameters = np.asarray(request.prompt_token_ids), request.sampling_params
                assert parameters and parameters.max_tokens
                if self._hasher and not generation.images:
                    request.block_hashes = await self._hasher.hashes(ids, generation.salt)
                length = len(ids)
                prompt_tokens = length - len(sequence.choice.generated)
                self._running[sequence.id] = Running(
                    sequence,
                    prompt_tokens=length,
                    max_tokens=parameters.max_tokens,
                    top=generation.sampling.logprobs,
                )
                with self._noticing_death():
                    await self._core.add_request_async(request)
        return prompt_tokens

    async def abort(self, sequences: list[Sequence]) -> None:
        if ids := [sequence.id for sequence in sequences if self._running.pop(sequence.id, None)]:
            with self._noticing_death():
                await self._core.abort_requests_async(ids)

    async def release(self, kv_transfer_params: Json) -> None:
        with self._noticing_death():
            await self._core.add_request_async(self._inputs.release_request(kv_transfer_params))

    def shutdown(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            self._core.shutdown()
        else:  # still loading
            for process in multiprocessing.active_children():
                process.kill()

    def _connect(self) -> AsyncMPClient:
        return EngineCoreClient.make_async_mp_client(
            vllm_config=self._config,
            executor_class=Executor.get_class(self._config),
            collect_stats=True,
            renderer=self._inputs.renderer,
        )

    @contextlib.contextmanager
    def _noticing_death(self) -> Iterator[None]:
        """vLLM's monitor thread can learn of the core's death before `_read` does."""
        try:
            yield
        except EngineDeadError as error:
            self._fail(f"vLLM's engine core died ({error!r})")
        if self.failure:
            self._fail(self.failure)

    async def _read(self) -> None:
        while True:
            try:
                outputs = await self._core.get_output_async()
            except Exception as error:
                return self._fail(f"vLLM's engine core died ({error!r})")
            try:
                self._take(outputs)
                self.on_step()
            except Exception:  # a fault of ours is no reason to reload the model
                logger.exception("Could not handle one of vLLM's steps")

    def _take(self, outputs: EngineCoreOutputs) -> None:
        if stats := outputs.scheduler_stats:
            self._watchdog.stepped(stats.step_counter)
        tokens, decoding = 0, False
        for index, output in enumerate(outputs.outputs):
            running = self._running.get(output.request_id)
            if running is None:
                continue
            sequence, ids = running.sequence, output.new_token_ids
            first = ids and not sequence.generated
            tokens += len(ids)
            sequence.generated += len(ids)
            sequence.tokens += ids
            try:
                if running.top_logprobs is not None and outputs.packed_logprobs is not None:
                    table = outputs.packed_logprobs.slice_request(index)
                    sequence.logprobs += _logprobs(table, len(ids), running.top_logprobs)
                if (rows := output.new_prompt_logprobs_tensors) is not None:
                    pairs = zip(
                        rows.logprob_token_ids.tolist(), rows.logprobs.tolist(), strict=True
                    )
                    sequence.prompt_logprobs += pairs
                if first:
                    self._first_output(running, output, outputs.timestamp)
                if output.finish_reason is not None:
                    self._last_output(running, output, outputs.timestamp)
                elif not first:
                    decoding = True
            except Exception:  # it ends this request, and no other in the step
                logger.exception("Could not handle vLLM's output for %s", sequence.id)
                sequence.listener.failed(ApiError(500, "The engine could not finish this request."))
        self._statistics.step(outputs, tokens, decoding)

    def _first_output(self, running: Running, output: EngineCoreOutput, timestamp: float) -> None:
        sequence, prefill = running.sequence, output.prefill_stats
        running.cached_tokens = prefill.num_cached_tokens if prefill else 0
        if prefill and prefill.num_external_cached_tokens and sequence.kv_transfer_params:
            # vLLM counts the fetched tokens as cached, though the Prefill replica computed them.
            sequence.transferred_tokens = prefill.num_external_cached_tokens
            running.cached_tokens = sequence.kv_transfer_params["remote_prefill_cached_tokens"]
        sequence.listener.first_token(sequence, running.cached_tokens, _waits(output, timestamp))
        self._statistics.first_output(output, timestamp, running.stats)

    def _last_output(self, running: Running, output: EngineCoreOutput, timestamp: float) -> None:
        sequence = self._running.pop(output.request_id).sequence
        if reason := _FINISH_REASONS.get(output.finish_reason):
            if output.kv_transfer_params:
                sequence.kv_transfer_params = output.kv_transfer_params
            sequence.listener.finished(sequence, reason)
            self._statistics.last_output(output, timestamp, running)
        elif output.mm_cache_miss_hashes:  # the next attempt then processes the images again
            self._inputs.renderer.queue_mm_cache_invalidations(output.mm_cache_miss_hashes)
            sequence.listener.interrupted(Outcome.IMAGE_EVICTED)
        else:
            sequence.listener.failed(ApiError(500, "The engine could not finish this request."))

    async def _watch(self) -> None:
        """Kills a core that is frozen, or that steps without computing. A busy one reports every
        step, even in a long prefill, and an idle one is asked."""
        while not self.failure:
            timeout_s = self._settings.stall_timeout_s
            period_s = min(2.0, timeout_s / 4)
            await asyncio.sleep(period_s)
            stall_s = self._watchdog.stall_s
            if stall_s > timeout_s:
                self._fail(f"vLLM's engine core has computed nothing for {stall_s:.0f} s")
                for pid in core_process_ids(self._core):
                    with contextlib.suppress(psutil.Error):
                        psutil.Process(pid).kill()
            elif stall_s > period_s and not self._running:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(self._core.call_utility_async("is_sleeping"), period_s)
                    self._watchdog.answered()

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            logger.error("%s; %d requests will resume elsewhere", reason, len(self._running))
        while self._running:
            self._running.popitem()[1].sequence.listener.interrupted(Outcome.CORE_DIED)


def _waits(output: EngineCoreOutput, first_token_at: float) -> dict[Wait, float]:
    """A request with a grammar is queued twice: on arrival, and when its grammar is ready."""
    events = output.events or ()
    queued = [event.timestamp for event in events if event.type == EngineCoreEventType.QUEUED]
    scheduled = [event.timestamp for event in events if event.type == EngineCoreEventType.SCHEDULED]
    if not (queued and scheduled):
        return {}
    return {
        Wait.GRAMMAR: queued[-1] - queued[0],
        Wait.QUEUE: max(0.0, scheduled[0] - queued[-1]),
        Wait.PREFILL: max(0.0, first_token_at - scheduled[0]),
    }


def _logprobs(table: LogprobsLists, tokens: int, top: int) -> list[stream.TokenLogprobs]:
    """vLLM pads the rows to the batch's widest, and keeps those of drafts past a stop token."""
    ours = slice(tokens), slice(top + 1)
    ids, values = table.logprob_token_ids[ours].tolist(), table.logprobs[ours].tolist()
    return list(zip(ids, values, strict=True))
