"""vLLM's own metrics, sent out through Ray."""

import time
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger
from vllm.v1.metrics.stats import (
    IterationStats,
    LoRARequestStates,
    PrefixCacheStats,
    RequestStateStats,
    SchedulerStats,
)

PERIOD_S = 1.0
_CACHE_COUNTS = (
    "requests",
    "queries",
    "hits",
    "preempted_requests",
    "preempted_queries",
    "preempted_hits",
)


class Statistics:
    """vLLM records every token of every step. This merges a second of steps into one record,
    and takes one sample of the latency between tokens from each."""

    def __init__(self, config: Any) -> None:
        self._logger = StatLoggerManager(
            config, custom_stat_loggers=[RayPrometheusStatLogger], enable_default_loggers=False
        )
        self._logger.log_engine_initialized()
        self._no_loras = LoRARequestStates()
        self._iteration, self._cache = IterationStats(), PrefixCacheStats()
        self._due = self._last_step = 0.0
        self.scheduler = SchedulerStats()

    def step(self, outputs: Any, tokens: int, decoding: bool) -> None:
        self._iteration.num_generation_tokens += tokens
        if decoding and not self._iteration.inter_token_latencies_iter:
            self._iteration.inter_token_latencies_iter.append(outputs.timestamp - self._last_step)
        self._last_step = outputs.timestamp
        if (scheduler := outputs.scheduler_stats) is None:
            return
        self.scheduler, cache = scheduler, scheduler.prefix_cache_stats
        if cache.requests or cache.preempted_requests:
            for name in _CACHE_COUNTS:
                setattr(self._cache, name, getattr(self._cache, name) + getattr(cache, name))
            for source, hits in cache.hits_by_source.items():
                self._cache.hits_by_source[source] = (
                    self._cache.hits_by_source.get(source, 0) + hits
                )
        idle = not (scheduler.num_running_reqs or scheduler.num_waiting_reqs)
        if idle or scheduler.num_preempted_reqs or scheduler.spec_decoding_stats:
            self._due = 0.0  # these counts are not merged, and an idle core sends no more
        if time.monotonic() >= self._due:
            scheduler.prefix_cache_stats = self._cache
            self._logger.record(scheduler, self._iteration)
            self._iteration, self._cache = IterationStats(), PrefixCacheStats()
            self._due = time.monotonic() + PERIOD_S

    def first_output(self, output: Any, timestamp: float, request: RequestStateStats) -> None:
        iteration = self._iteration
        iteration.iteration_timestamp = time.time()
        iteration.update_from_output(output, timestamp, True, request, self._no_loras, None)
        iteration.num_generation_tokens -= len(output.new_token_ids)  # `step` counts them

    def last_output(self, output: Any, timestamp: float, sequence: Any) -> None:
        request = sequence.stats
        request.last_token_ts, request.num_generation_tokens = timestamp, sequence.generated
        self._iteration.iteration_timestamp = time.time()
        self._iteration.update_from_finished_request(
            output.finish_reason,
            output.request_id,
            sequence.prompt_tokens,
            sequence.max_tokens,
            request,
            sequence.cached_tokens,
        )
