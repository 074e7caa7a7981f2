"""vLLM's own metrics, exported through Ray."""

import dataclasses
import time
from itertools import zip_longest
from typing import Protocol, TypeVar

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger
from vllm.v1.metrics.stats import (
    IterationStats,
    LoRARequestStates,
    PrefixCacheStats,
    RequestStateStats,
    SchedulerStats,
)
from vllm.v1.spec_decode.metrics import SpecDecodingStats

PERIOD_S = 1.0
_Counts = TypeVar("_Counts", PrefixCacheStats, SpecDecodingStats)


@dataclasses.dataclass(frozen=True)
class Load:
    running: int
    waiting: int  # including those that vLLM defers for a grammar or for a KV cache load
    kv_cache_usage: float  # the share that running requests hold; cached prefixes count as free


class FinishedSequence(Protocol):
    stats: RequestStateStats
    prompt_tokens: int
    max_tokens: int
    cached_tokens: int

    @property
    def generated(self) -> int: ...


class Statistics:
    """vLLM records every token of every step. This merges a second of steps into one record,
    with one sample of the inter-token latency. As in vLLM, that is the time between two steps,
    each of which gives several tokens under speculative decoding."""

    def __init__(self, config: VllmConfig) -> None:
        self._rank = config.parallel_config.data_parallel_rank  # the metrics' `engine` label
        self._logger = StatLoggerManager(
            config,
            engine_idxs=[self._rank],
            custom_stat_loggers=[RayPrometheusStatLogger],
            enable_default_loggers=False,
        )
        self._logger.log_engine_initialized()
        self._no_loras = LoRARequestStates()
        self._iteration = IterationStats()
        self._counts = SchedulerStats()  # since the last record
        self._transfers = KVConnectorLogging(config.kv_transfer_config)  # used only to merge
        self._record_due = self._last_step = 0.0
        self.scheduler = SchedulerStats()  # of the last step

    @property
    def load(self) -> Load:
        stats = self.scheduler
        waiting = stats.num_waiting_reqs + stats.num_skipped_waiting_reqs
        return Load(stats.num_running_reqs, waiting, stats.kv_cache_usage)

    def step(self, outputs: EngineCoreOutputs, tokens: int, decoding: bool) -> None:
        """`decoding` says that some request got a token other than its first or last."""
        self._iteration.num_generation_tokens += tokens
        if decoding and not self._iteration.inter_token_latencies_iter:
            self._iteration.inter_token_latencies_iter.append(outputs.timestamp - self._last_step)
        if tokens:
            self._last_step = outputs.timestamp
        if (stats := outputs.scheduler_stats) is None:
            return
        self.scheduler = stats
        self._merge(stats)
        is_idle = not (
            stats.num_running_reqs or stats.num_waiting_reqs or stats.num_skipped_waiting_reqs
        )
        if is_idle or time.monotonic() >= self._record_due:  # an idle core sends no more steps
            self._record()

    def first_output(
        self, output: EngineCoreOutput, timestamp: float, request: RequestStateStats
    ) -> None:
        iteration = self._iteration
        iteration.iteration_timestamp = time.time()
        iteration.update_from_output(output, timestamp, True, request, self._no_loras, None)
        iteration.num_generation_tokens -= len(output.new_token_ids)  # `step` counts them

    def last_output(
        self, output: EngineCoreOutput, timestamp: float, sequence: FinishedSequence
    ) -> None:
        request = sequence.stats
        request.last_token_ts, request.num_generation_tokens = timestamp, sequence.generated
        self._iteration.iteration_timestamp = time.time()
        assert output.finish_reason is not None
        self._iteration.update_from_finished_request(
            output.finish_reason,
            output.request_id,
            sequence.prompt_tokens,
            sequence.max_tokens,
            request,
            sequence.cached_tokens,
        )

    def _merge(self, step: SchedulerStats) -> None:
        counts = self._counts
        counts.num_preempted_reqs += step.num_preempted_reqs
        counts.kv_cache_eviction_events += step.kv_cache_eviction_events
        if _has_lookups(step.prefix_cache_stats):
            counts.prefix_cache_stats = _sum(counts.prefix_cache_stats, step.prefix_cache_stats)
        if (offload := step.connector_prefix_cache_stats) and _has_lookups(offload):
            counts.connector_prefix_cache_stats = _sum(counts.connector_prefix_cache_stats, offload)
        if drafts := step.spec_decoding_stats:
            counts.spec_decoding_stats = _sum(counts.spec_decoding_stats, drafts)
        if step.kv_connector_stats:
            self._transfers.observe(step.kv_connector_stats)
        if (perf := step.perf_stats) and (earlier := counts.perf_stats):
            perf.num_flops_per_gpu += earlier.num_flops_per_gpu
            perf.num_read_bytes_per_gpu += earlier.num_read_bytes_per_gpu
            perf.num_write_bytes_per_gpu += earlier.num_write_bytes_per_gpu
        counts.perf_stats = perf or counts.perf_stats

    def _record(self) -> None:
        """The gauges are those of the last step, and the counters are sums over the steps."""
        counts, transfers = self._counts, self._transfers.transfer_stats_accumulator
        merged = dataclasses.replace(
            self.scheduler,
            num_preempted_reqs=counts.num_preempted_reqs,
            kv_cache_eviction_events=counts.kv_cache_eviction_events,
            prefix_cache_stats=counts.prefix_cache_stats,
            connector_prefix_cache_stats=counts.connector_prefix_cache_stats,
            spec_decoding_stats=counts.spec_decoding_stats,
            kv_connector_stats=transfers.to_dict() if transfers else None,
            perf_stats=counts.perf_stats,
        )
        self._logger.record(merged, self._iteration, engine_idx=self._rank)
        self._iteration, self._counts = IterationStats(), SchedulerStats()
        self._transfers.reset()
        self._record_due = time.monotonic() + PERIOD_S


def _has_lookups(stats: PrefixCacheStats) -> bool:
    return bool(stats.requests or stats.preempted_requests)


def _sum(total: _Counts | None, step: _Counts) -> _Counts:
    """Adds every count of `step` to `total`: numbers, lists by position, and dicts by key."""
    if total is None:
        return step
    for field in dataclasses.fields(step):
        ours, theirs = getattr(total, field.name), getattr(step, field.name)
        if isinstance(theirs, list):
            ours = [a + b for a, b in zip_longest(ours, theirs, fillvalue=0)]
        elif isinstance(theirs, dict):
            ours = {key: ours.get(key, 0) + theirs.get(key, 0) for key in ours | theirs}
        elif field.name not in ("reset", "num_spec_tokens"):  # these two are not counts
            ours += theirs
        setattr(total, field.name, ours)
    return total
