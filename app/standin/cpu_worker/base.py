"""What the two stand-in workers share: vLLM's worker interface, and tracking the requests."""

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from app.standin.cpu_worker.options import HEAD_SIZE, KV_BYTES_PER_TOKEN, options_in
from app.standin.cpu_worker.request import Logprobs, RunningRequest, Scheduled

LAYER = "layers.0"
# A row for each position, with a bit for each token that is allowed.
Masks: TypeAlias = NDArray[np.int32]


class CpuWorker(WorkerBase):
    """vLLM calls `execute_model` and then, if any token was scheduled, `sample_tokens`."""

    cache_tokens: int

    def forward(self, batch: list[Scheduled]) -> None:
        raise NotImplementedError

    def sample(self, scheduled: Scheduled, masks: Masks | None) -> list[Logprobs]:
        """Appends at least one token to the request. Returns the logprobs of each, if asked."""
        raise NotImplementedError

    def prompt_logprobs(self, request: RunningRequest, top: int) -> LogprobsTensors:
        """A row for each prompt token after the first: that token, then the `top` likeliest."""
        raise NotImplementedError

    def forget(self, request_id: str) -> None:
        """The request has finished, or was preempted."""
        self._requests.pop(request_id, None)

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.options = options_in(self.vllm_config.additional_config)
        self._requests: dict[str, RunningRequest] = {}
        self._batches: deque[list[Scheduled]] = deque()

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=HEAD_SIZE,
            dtype=torch.float16,
        )
        return {LAYER: FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        return self.cache_tokens * KV_BYTES_PER_TOKEN

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """A subclass allocates its own cache."""

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0, 0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def reset_encoder_cache(self) -> None:
        """There is no vision encoder."""

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return None

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        batch = self._update_requests(scheduler_output)
        if not batch:
            return ModelRunnerOutput(req_ids=[])
        self._batches.append(batch)
        self.forward(batch)
        return None

    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput:
        return self.sample_batch(self._batches.popleft(), grammar_output)

    def sample_batch(
        self, batch: list[Scheduled], grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput:
        masks: dict[str, Masks] = {}
        if grammar_output is not None:
            ids, rows = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
            masks = dict(zip(ids, rows.reshape(len(ids), -1, rows.shape[1]), strict=True))
        sampled, logprobs = [], []
        prompts: dict[str, LogprobsTensors | None] = {}
        for scheduled in batch:
            request, known = scheduled.request, len(scheduled.request.tokens)
            samples, top = scheduled.samples, request.parameters.prompt_logprobs
            if top is not None and samples and known == request.prompt_length:
                prompts[request.id] = self.prompt_logprobs(request, top)
            logprobs.append(self.sample(scheduled, masks.get(request.id)) if samples else [])
            sampled.append(request.tokens[known:].tolist())
        return ModelRunnerOutput(
            req_ids=[scheduled.request.id for scheduled in batch],
            sampled_token_ids=sampled,
            logprobs=_logprob_table(logprobs),
            prompt_logprobs_dict=prompts,
        )

    def _update_requests(self, step: SchedulerOutput) -> list[Scheduled]:
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.forget(request_id)
        requests, running = self._requests, step.scheduled_cached_reqs
        for new in step.scheduled_new_reqs:  # a preempted request comes back as a new one
            assert new.sampling_params
            requests[new.req_id] = RunningRequest(
                id=new.req_id,
                parameters=new.sampling_params,
                tokens=array("i", np.asarray(new.prefill_token_ids, np.int32).tobytes()),
                prompt_length=new.prompt_len,
                blocks=list(new.block_ids[0]),
                computed=new.num_computed_tokens,
            )
        for request_id, computed, blocks in zip(
            running.req_ids, running.num_computed_tokens, running.new_block_ids, strict=True
        ):
            request = requests[request_id]
            # The async scheduler counts the last step's drafts as accepted until it hears more.
            request.computed = min(computed, len(request.tokens) - 1)
            request.blocks += blocks[0] if blocks else ()
        new_ids = {new.req_id for new in step.scheduled_new_reqs}
        batch = []
        for request_id, count in step.num_scheduled_tokens.items():
            slots = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
            batch.append(
                Scheduled(requests[request_id], count - slots, slots, request_id in new_ids)
            )
        return batch


def _logprob_table(requests: Sequence[list[Logprobs]]) -> LogprobsLists | None:
    rows = [row for request in requests for row in request]
    if not rows:
        return None
    ids = np.zeros((len(rows), max(map(len, rows))), dtype=np.int32)
    values = np.zeros(ids.shape, dtype=np.float32)
    for index, row in enumerate(rows):
        ids[index, : len(row)], values[index, : len(row)] = zip(*row, strict=True)
    offsets = [0, *accumulate(map(len, requests))]
    return LogprobsLists(ids, values, np.ones(len(rows), dtype=np.int32), offsets)
