"""A worker that plays scripted tokens, in the time that GPUs would take or at a fixed step time.
It is not Kimi, nor any model."""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    KVConnectorOutput,
    LogprobsTensors,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR, KVConnector, get_kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

from app.config.kv_transfer import NIXL
from app.kimi.families import family_named
from app.kimi.vocabulary import load_vocabulary
from app.sizing.step_time import DraftCounts, Work
from app.standin.cpu_worker.base import LAYER, CpuWorker, Masks
from app.standin.cpu_worker.request import Logprobs, RunningRequest, Scheduled
from app.standin.replay import lockstep
from app.standin.replay.checked_cache import CheckedCache
from app.standin.replay.clock import GpuClock, sleep_until
from app.standin.replay.drafts import Drafter, Proposal
from app.standin.replay.script import Player, Script


@dataclass(slots=True)
class _Playing:
    script: Script
    proposal: Proposal = field(default_factory=Proposal)


@dataclass(slots=True)
class _Step:
    """What `execute_model` leaves for `sample_tokens`."""

    done_at: float
    drafts: int  # for each sequence, in a modelled step
    is_fused: bool
    finished_ids: set[str] = field(default_factory=set)


class _TimedOutput(AsyncModelRunnerOutput):
    """As on a GPU, vLLM goes on to schedule the next step, and waits only when it reads this."""

    def __init__(self, output: ModelRunnerOutput, done_at: float, connector: KVConnector) -> None:
        self._output, self._done_at = output, done_at
        self._add_transfer_results = connector.transfer_results_taker()

    def get_output(self) -> ModelRunnerOutput:
        sleep_until(self._done_at)
        if self._add_transfer_results:
            self._add_transfer_results(self._output)
        return self._output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.kv_connector_output


class ReplayWorker(CpuWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        options = self.options
        family = family_named(options.family)
        vocabulary = load_vocabulary(options.vocabulary, family)
        self.cache_tokens = options.cache_tokens
        self._player = Player(family, vocabulary)
        self._drafter = Drafter(
            options.draft_acceptance, options.fused_steps, sorted(vocabulary.control.values())
        )
        self._draft_counts = DraftCounts.of(options.engine.get("speculative_config") or {})
        self._step_time, self._clock = options.step_time, GpuClock(options.speed)
        self._fixed_step_due = self._last_done_at = 0.0
        self._is_rank = self.parallel_config.data_parallel_size > 1
        self._playing: dict[str, _Playing] = {}
        self._steps: deque[_Step] = deque()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        cache_config, parallel = self.cache_config, self.parallel_config
        cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        cache_config.hash_block_size = kv_cache_config.hash_block_size
        layout = cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(kv_cache_config, self.device, layout)
        pages = tensors[LAYER].view(kv_cache_config.num_blocks, -1).numpy().view(np.int64)
        block_tokens = cache_config.block_size * parallel.decode_context_parallel_size
        self._cache = CheckedCache(pages[:, 0], block_tokens)
        self._connector = NO_OP_KV_CONNECTOR
        with set_current_vllm_config(self.vllm_config):
            if self._is_rank or self.vllm_config.kv_transfer_config:
                self._join_process_groups()
            if transfer := self.vllm_config.kv_transfer_config:
                if transfer.kv_connector == NIXL:
                    from app.standin.replay.nixl import stop_busy_polling  # this loads NIXL

                    stop_busy_polling()
                ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
                stream = torch.Stream(self.device)
                self._connector = get_kv_connector(
                    self.vllm_config, kv_cache_config, tensors, stream
                )

    def _join_process_groups(self) -> None:
        """A gang needs them, and so does a KV connector."""
        parallel = self.parallel_config
        parallel_state.init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        parallel_state.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            decode_context_model_parallel_size=parallel.decode_context_parallel_size,
        )

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], object] | None:
        """What NIXL tells its peers of this worker's memory."""
        metadata = get_kv_transfer_group().get_handshake_metadata()
        stage, rank = divmod(self.rank, self.parallel_config.tensor_parallel_size)
        return {(stage, rank): metadata} if metadata else None

    def synchronize_device(self) -> None:
        """There is no device."""

    def forget(self, request_id: str) -> None:
        super().forget(request_id)
        self._playing.pop(request_id, None)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if super().execute_model(scheduler_output) is not None:  # no token was scheduled
            return self._connector.no_forward(scheduler_output)
        self._connector.pre_forward(scheduler_output)
        self._steps[-1].finished_ids = scheduler_output.finished_req_ids
        return None

    def forward(self, batch: list[Scheduled]) -> None:
        """Decides when the step ends."""
        work = Work()
        for scheduled in batch:
            request = scheduled.request
            if scheduled.is_new:
                self._playing[request.id] = _Playing(self._player.script(request))
            if scheduled.is_new or scheduled.tokens > 1 or not scheduled.samples:
                work.add_prefill(scheduled.tokens, request.computed)
            else:
                work.sequences += 1
                work.decode_context += request.computed
        steps = self._time_step(work, continues=not all(each.is_new for each in batch))
        drafts = self._draft_counts.for_batch(len(batch))
        self._steps.append(_Step(self._last_done_at, drafts, is_fused=steps > 1))

    def execute_dummy_batch(self) -> None:
        """An idle rank keeps step with its gang. Like a GPU, it can have one step queued."""
        previous_done_at = self._last_done_at
        self._time_step(Work(), continues=False)
        sleep_until(previous_done_at)

    def _time_step(self, work: Work, continues: bool) -> int:
        """Sets when the step ends, and returns how many modelled steps it stands for."""
        ranks = [work]
        if self._is_rank:
            ranks, continues = lockstep.exchange(work, continues)
        now = time.monotonic()
        steps = 1 if any(rank.prefill_tokens for rank in ranks) else self.options.fused_steps
        if self._step_time:
            seconds = steps * self._step_time.seconds(*ranks)
            self._last_done_at = self._clock.schedule(seconds, continues, now)
            self._clock.report_lag(now)
        else:  # a step after a pause takes no time
            self._last_done_at = max(now, self._fixed_step_due)
            step_s = self.options.step_ms / 1000 / self.options.speed
            self._fixed_step_due = self._last_done_at + step_s
        return steps

    def sample(self, scheduled: Scheduled, masks: Masks | None) -> list[Logprobs]:
        request, step, player = scheduled.request, self._steps[0], self._player
        playing, known = self._playing[request.id], len(request.tokens)
        # The async scheduler sends placeholders, so the drafts come from the worker's own record.
        drafts = playing.proposal.tokens[: scheduled.draft_slots]
        if self.options.fused_steps > 1 and not step.is_fused:
            del drafts[playing.proposal.right_in_first_step :]
        for position, draft in enumerate([*drafts, None]):
            token = player.next_token(playing.script, None if masks is None else masks[position])
            request.tokens.append(token)
            if token != draft or token == player.stop:
                break
        if self.vllm_config.num_speculative_tokens:
            playing.proposal = self._drafter.propose(playing.script, step.drafts)
        top = request.parameters.logprobs
        return [] if top is None else [_certain(token, top) for token in request.tokens[known:]]

    def prompt_logprobs(self, request: RunningRequest, top: int) -> LogprobsTensors:
        rows = [_certain(token, top) for token in request.tokens[1:]]
        table = torch.tensor(rows, dtype=torch.float32).reshape(-1, top + 1, 2)
        ranks = torch.ones(len(rows), dtype=torch.int32)
        return LogprobsTensors(table[..., 0].int(), table[..., 1].contiguous(), ranks)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> AsyncModelRunnerOutput:
        batch = self._batches.popleft()
        output = self.sample_batch(batch, grammar_output)
        step = self._steps.popleft()
        for scheduled, sampled in zip(batch, output.sampled_token_ids, strict=True):
            start = scheduled.request.computed
            accepted_drafts = max(0, len(sampled) - 1)
            self._cache.write(scheduled.request, start, start + scheduled.tokens + accepted_drafts)
        for scheduled in batch:  # only now, since a request can hit what the same step wrote
            if scheduled.is_new:
                self._cache.check(scheduled.request, scheduled.request.computed)
        self._connector.finish_forward()
        output.kv_connector_output = self._connector.post_forward(step.finished_ids)
        return _TimedOutput(output, step.done_at, self._connector)

    def take_draft_token_ids(self) -> DraftTokenIds:
        drafts = [list(playing.proposal.tokens) for playing in self._playing.values()]
        return DraftTokenIds(list(self._playing), drafts)


def _certain(token: int, top: int) -> Logprobs:
    """The sampled token, then the `top` likeliest: itself, and others that have no chance."""
    others = [(other, -np.inf) for other in range(top + 1) if other != token]
    return [(token, 0.0), (token, 0.0), *others][: top + 1]
