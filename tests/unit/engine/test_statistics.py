"""Merging vLLM's statistics of many steps into one record."""

from types import SimpleNamespace

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import PrefixCacheStats, SchedulerStats
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from app.engine.vllm import statistics as module
from app.engine.vllm.statistics import Load, Statistics

LOADED = "vllm:kv_offload_load_bytes"


@pytest.fixture
def records():
    return []


@pytest.fixture
def statistics(monkeypatch, records):
    """Its first period has begun, and does not end."""
    logger = SimpleNamespace(
        log_engine_initialized=lambda: None, record=lambda *record, **_: records.append(record)
    )
    monkeypatch.setattr(module, "StatLoggerManager", lambda *_, **__: logger)
    monkeypatch.setattr(module, "PERIOD_S", 1e9)
    transfer = KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both")
    parallel = SimpleNamespace(data_parallel_rank=0)
    statistics = Statistics(SimpleNamespace(kv_transfer_config=transfer, parallel_config=parallel))
    step(statistics)
    records.clear()
    return statistics


def step(statistics, tokens=0, **stats):
    outputs = EngineCoreOutputs(scheduler_stats=SchedulerStats(**stats))
    statistics.step(outputs, tokens, decoding=bool(tokens))


def busy_step(statistics):
    drafts = SpecDecodingStats.new(3)
    drafts.observe_draft_stats_per_req(3, num_accepted_tokens=2, num_verified_tokens=3)
    transfers = OffloadingConnectorStats()
    transfers.increase_counter(LOADED, 1000)
    step(
        statistics,
        tokens=3,
        num_running_reqs=1,
        num_preempted_reqs=1,
        prefix_cache_stats=PrefixCacheStats(requests=1, queries=100, hits=40),
        connector_prefix_cache_stats=PrefixCacheStats(
            requests=1, queries=60, hits=50, hits_by_source={"host": 50}
        ),
        spec_decoding_stats=drafts,
        kv_connector_stats=transfers.to_dict(),
    )


def test_steps_with_drafts_and_offload_merge_and_lose_no_count(statistics, records):
    for _ in range(10):
        busy_step(statistics)
    assert not records
    step(statistics)  # idle
    ((merged, iteration),) = records
    drafts, offload = merged.spec_decoding_stats, merged.connector_prefix_cache_stats
    assert (drafts.num_spec_tokens, drafts.num_drafts, drafts.num_accepted_tokens) == (3, 10, 20)
    assert drafts.num_accepted_tokens_per_pos == [10, 10, 0]
    assert (offload.queries, offload.hits, offload.hits_by_source) == (600, 500, {"host": 500})
    assert OffloadingConnectorStats(merged.kv_connector_stats).reduce()[LOADED] == 10_000
    assert (merged.prefix_cache_stats.hits, merged.num_preempted_reqs) == (400, 10)
    assert (merged.num_running_reqs, iteration.num_generation_tokens) == (0, 30)


def test_nothing_is_counted_twice(statistics, records):
    busy_step(statistics)
    step(statistics)
    step(statistics)
    merged, iteration = records[1]
    assert (merged, iteration.num_generation_tokens) == (SchedulerStats(), 0)


def test_deferred_requests_count_as_waiting(statistics, records):
    step(statistics, num_waiting_reqs=2, num_skipped_waiting_reqs=3, kv_cache_usage=0.5)
    assert statistics.load == Load(running=0, waiting=5, kv_cache_usage=0.5)
    step(statistics, num_skipped_waiting_reqs=1)
    assert not records, "an engine with a deferred request is not idle"
