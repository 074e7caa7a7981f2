"""vLLM's real scheduler, in this process, over a worker that checks every KV block it reads.

In place of keys and values, a slot holds a digest of the tokens up to its own. So does a recurrent
state. The worker follows only what the scheduler's outputs tell it.
"""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, SchedulerConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched import scheduler as vllm_scheduler
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheStage,
    MambaSpec,
)
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids

from app.engine.vllm.batching import BatchingScheduler

DRAFTS = 3


class AsyncBatchingScheduler(BatchingScheduler, AsyncScheduler):
    pass


class WrongKV(AssertionError):
    """A request attended to something other than its own tokens."""


@dataclass(frozen=True)
class Setup:
    asynchronous: bool = True
    drafts: bool = False  # three for a batch of up to three requests, and then one
    hybrid: bool = False
    offload: bool = False
    block: int = 8
    blocks: int = 48
    budget: int = 48
    context: int = 200
    sequences: int = 8
    encoder_cache: int = 0


def next_token(digest):
    return digest % 1_000


def extended(digest, token):
    return hash((digest, token))


@dataclass
class _Sequence:
    tokens: list
    digests: list  # digests[n] is of the first n tokens
    blocks: list
    computed: int
    proposed: int = 0  # drafts


@dataclass
class Worker:
    setup: Setup
    rng: Random
    cache: dict = field(default_factory=dict)  # by block: its slots, or its state
    host: dict = field(default_factory=dict)
    sequences: dict = field(default_factory=dict)
    seen: Counter = field(default_factory=Counter)

    def execute(self, step):
        self._update(step)
        for copy in step.kv_cache_block_copies or ():
            self.cache[copy.dst_block_id] = dict(self.cache.get(copy.src_block_id, {}))
        drafts, counts = step.scheduled_spec_decode_tokens, step.num_scheduled_tokens
        self._check_lengths(step, sort_batch_req_ids(counts, drafts, DRAFTS + 1))
        checkpoints = (step.mamba_prefill_checkpoints or {}).get(1, {})
        starts = {name: self.sequences[name].computed for name in counts}
        for name in counts:
            sequence = self.sequences[name]
            assert len(drafts.get(name, ())) <= sequence.proposed, "a draft's id would be -1"
            sequence.proposed = step.num_spec_tokens_to_schedule
            self.check_state(sequence)
        sampled = [
            self._write(self.sequences[name], n, len(drafts.get(name, ())), checkpoints.get(name))
            for name, n in counts.items()
        ]
        for name in counts:  # a layer writes the whole batch's slots before it attends
            self.check_slots(self.sequences[name], starts[name])
        return ModelRunnerOutput(
            req_ids=list(counts),
            sampled_token_ids=sampled,
            kv_connector_output=self._transfer(step.kv_connector_metadata),
        )

    def _update(self, step):
        self.seen["preemptions"] += len(step.preempted_req_ids)
        for new in step.scheduled_new_reqs:
            tokens = list(new.prefill_token_ids)
            digests = list(accumulate(tokens, extended, initial=0))
            blocks = list(map(list, new.block_ids))
            self.sequences[new.req_id] = _Sequence(tokens, digests, blocks, new.num_computed_tokens)
            self.seen["hits"] += new.num_computed_tokens > 0
        cached = step.scheduled_cached_reqs
        for name, groups in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for blocks, more in zip(self.sequences[name].blocks, groups or (), strict=False):
                blocks += more

    def _check_lengths(self, step, batch):
        """As an MLA backend that needs uniform decodes: from the first request of another length
        on, the batch runs as prefills, which take their context's length from the scheduler."""
        cached, counts = step.scheduled_cached_reqs, step.num_scheduled_tokens
        told = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        decoding = bool(batch) and counts[batch[0]] <= DRAFTS + 1
        for name in batch:
            decoding &= counts[name] == counts[batch[0]]
            if not decoding and name in told and told[name] != self.sequences[name].computed:
                raise WrongKV(f"{name} attends to rejected drafts")

    def check_state(self, sequence):
        if self.setup.hybrid and sequence.computed:
            block = sequence.blocks[1][(sequence.computed - 1) // self.setup.block]
            if self.cache.get(block) != {"state": sequence.digests[sequence.computed]}:
                raise WrongKV(f"block {block} holds another state")

    def check_slots(self, sequence, length):
        for position in range(length):
            index, slot = divmod(position, self.setup.block)
            block = sequence.blocks[0][index]
            if self.cache.get(block, {}).get(slot) != sequence.digests[position + 1]:
                raise WrongKV(f"block {block} was not written for position {position}")

    def _write(self, sequence, scheduled, drafts, checkpoint):
        start, size, sampled = sequence.computed, self.setup.block, []
        end = start + scheduled - drafts
        if end >= len(sequence.tokens):
            accepted = self.rng.randint(0, drafts)
            end += accepted
            for _ in range(accepted + 1):
                sampled.append(next_token(sequence.digests[-1]))
                sequence.tokens.append(sampled[-1])
                sequence.digests.append(extended(sequence.digests[-1], sampled[-1]))
        for position in range(start, start + scheduled):
            digest = sequence.digests[position + 1] if position < end else "a rejected draft"
            self.cache.setdefault(sequence.blocks[0][position // size], {})[position % size] = (
                digest
            )
        if self.setup.hybrid:
            for position in range(start + 1, end + 1) if drafts else [end]:
                block = sequence.blocks[1][(position - 1) // size]
                self.cache[block] = {"state": sequence.digests[position]}
            if checkpoint:
                self.cache[checkpoint[1]] = {"state": sequence.digests[start + checkpoint[0]]}
        sequence.computed = end
        return sampled

    def _transfer(self, jobs):
        """The host tier's copies, which all end within the step."""
        if jobs is None:
            return None
        for kind, source, target in (
            (jobs.store_jobs, self.cache, self.host),
            (jobs.load_jobs, self.host, self.cache),
        ):
            for job in kind.values():
                for old, new in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True):
                    target[int(new)] = dict(source.get(int(old), {}))
        self.seen["loads"] += len(jobs.load_jobs)
        done = OffloadingWorkerMetadata(dict.fromkeys(jobs.store_jobs | jobs.load_jobs, 1))
        loaded = {job.req_id for job in jobs.load_jobs.values()}
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=done)


class Core:
    """The loop of vLLM's engine core. Under async scheduling it runs one step ahead."""

    def __init__(self, setup, seed=0, scheduler_class=None, **scheduler_options):
        ours = AsyncBatchingScheduler if setup.asynchronous else BatchingScheduler
        self.setup, self.worker = setup, Worker(setup, Random(seed))
        self.scheduler = _scheduler(scheduler_class or ours, setup, scheduler_options)
        self.stats = None
        self._in_flight, self._arrivals = deque(), count()

    def add(self, prompt, max_tokens=1, priority=0, images=(), **sampling):
        """`images` are offsets and lengths."""
        number, scheduler = next(self._arrivals), self.scheduler
        features = [
            MultiModalFeatureSpec(None, "image", f"{number}-{at}", PlaceholderRange(at, length))
            for at, length in images
        ]
        request = Request(
            str(number),
            list(prompt),
            SamplingParams(max_tokens=max_tokens, **sampling),
            None,
            arrival_time=number,
            mm_features=features,
            priority=priority,
            block_hasher=kv_cache_utils.get_request_block_hasher(
                scheduler.hash_block_size, sha256, scheduler.num_hash_lookahead_tokens
            ),
        )
        scheduler.add_request(request)
        return request

    def step(self):
        step = self.scheduler.schedule()
        self._in_flight.append((step, self.worker.execute(step)))
        for name in step.preempted_req_ids:
            self._check_what_it_would_resume_on(self.scheduler.requests[name])
        if len(self._in_flight) > self.setup.asynchronous:
            outputs = self.scheduler.update_from_output(*self._in_flight.popleft())
            self.stats = outputs[0].scheduler_stats
        if self.setup.drafts and not self.setup.asynchronous:
            names = list(step.num_scheduled_tokens)
            proposed = [[0] * step.num_spec_tokens_to_schedule for _ in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, proposed))
        return step

    def _check_what_it_would_resume_on(self, request):
        blocks, length, _ = self.scheduler.kv_cache_manager.get_computed_blocks(request)
        known = self.worker.sequences[request.request_id]
        hit = replace(known, blocks=blocks.get_block_ids(), computed=length)
        self.worker.check_state(hit)
        self.worker.check_slots(hit, length)

    def finishes_within(self, steps):
        for _ in range(steps):
            if not self.scheduler.has_unfinished_requests():
                return True
            self.step()
        return False


class _Config(SimpleNamespace):
    """vLLM's defaults, but for what is given. A real one would need a checkpoint and a device."""

    defaults = VllmConfig(device_config=DeviceConfig("cpu"))

    def __getattr__(self, name):
        return getattr(self.defaults, name)


def _scheduler(scheduler_class, setup, options):
    drafts, lookahead = DRAFTS * setup.drafts, int(setup.drafts)
    cache = CacheConfig(block_size=setup.block, enable_prefix_caching=True)
    cache.num_gpu_blocks, cache.prefix_match_unit = setup.blocks, 4 if setup.hybrid else None
    model = SimpleNamespace(
        model="made-up", max_model_len=setup.context, runner_type="generate", dtype=torch.float16,
        supports_multimodal_inputs=setup.encoder_cache > 0, multimodal_config=None, use_mla=True,
        uses_mrope=False, is_encoder_decoder=False, is_diffusion=False, return_sampling_mask=False,
        get_total_num_kv_heads=lambda: 1,
    )  # fmt: skip
    speculation = SimpleNamespace(
        num_speculative_tokens_per_batch_size=[(1, 3, DRAFTS), (4, setup.sequences, 1)],
        max_num_new_slots_for_drafting=0,
    )
    host_tier = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 1 << 24},
    )
    config = _Config(
        model_config=model,
        cache_config=cache,
        scheduler_config=SchedulerConfig(
            max_model_len=setup.context,
            is_encoder_decoder=False,
            max_num_batched_tokens=setup.budget,
            max_num_seqs=setup.sequences,
            policy="priority",
            async_scheduling=setup.asynchronous,
            **options,
        ),
        speculative_config=speculation if setup.drafts else None,
        kv_transfer_config=host_tier if setup.offload else None,
        max_concurrent_batches=1 + setup.asynchronous,
        max_in_flight_tokens=(1 + setup.asynchronous) * setup.budget,
        num_scheduled_spec_tokens=drafts,
        num_lookahead_tokens=drafts,
        num_prefill_lookahead_tokens=lookahead,
        num_hash_lookahead_tokens=lookahead,
    )
    groups = KVCacheConfig(setup.blocks, [], _groups(setup, drafts), 0)
    groups.global_kv_cache_groups = tuple(groups.kv_cache_groups)
    groups.pipeline_stages = (KVCacheStage(1 << 14, frozenset({"layers.0"})),)
    block, hash_block = kv_cache_utils.resolve_kv_cache_block_sizes(groups, config)
    groups.hash_block_size = groups.cache_hit_alignment_tokens = hash_block
    kv_cache_utils.init_none_hash(sha256)
    grammars = SimpleNamespace(accept_tokens=lambda *_: True, trim_spec_tokens=lambda _, ids: ids)
    encoder = SimpleNamespace(
        encoder_compute_budget=setup.encoder_cache, encoder_cache_size=setup.encoder_cache
    )
    with patch.object(vllm_scheduler, "MultiModalBudget", lambda *_: encoder):
        return scheduler_class(config, groups, grammars, block, hash_block, collect_stats=True)


def _groups(setup, drafts):
    attention = AttentionSpec(setup.block, num_kv_heads=1, head_size=8, dtype=torch.float16)
    layers = [FullAttentionManager.layer_config(attention)]
    if setup.hybrid:
        state = MambaSpec(setup.block, shapes=((16 * setup.block,),), dtypes=(torch.float16,))
        recurrent = MambaManager.layer_config(
            state,
            enable_prefix_caching=True,
            num_speculative_blocks=drafts,
            num_prefill_checkpoint_blocks=1,
            prefill_checkpoint_alignment=4,
        )
        layers.append(recurrent)
    return [KVCacheGroup.from_layers({f"layers.{i}": layer}) for i, layer in enumerate(layers)]
