"""What the two CPU workers share: vLLM's worker interface, and each request's progress."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

_BYTES_A_TOKEN = 4  # in the one-head, one-wide cache that the scheduler is told about


@dataclass
class Progress:
    parameters: Any
    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    blocks: list[int]
    computed: int
    state: Any = None  # the worker's own
    logprobs: list[tuple[int, float]] = field(default_factory=list)  # the sampled token first


Batch = list[tuple[Progress, int]]  # each request, and how many of its tokens this step takes


class CpuWorker(WorkerBase):
    cache_tokens: int

    def compute(self, batch: Batch) -> None:
        raise NotImplementedError

    def choose(self, request: Progress, mask: np.ndarray | None) -> int:
        """The next token. `mask` has a bit for each token that the grammar allows."""
        raise NotImplementedError

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self._requests: dict[str, Progress] = {}
        self._steps: deque[dict[str, tuple[Progress, int]]] = deque()

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        block_size = self.cache_config.block_size
        spec = AttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float16
        )
        return {"layers.0": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        return self.cache_tokens * _BYTES_A_TOKEN

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The cache's size was fixed by `cache_tokens`."""

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0, 0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def take_draft_token_ids(self) -> None:
        """There is no draft model."""

    def execute_model(self, scheduler_output: Any) -> ModelRunnerOutput | None:
        requests = self._requests
        for request_id in (
            *scheduler_output.finished_req_ids,
            *(scheduler_output.preempted_req_ids or ()),
        ):
            requests.pop(request_id, None)
        for new in scheduler_output.scheduled_new_reqs:  # a preempted request comes back as new
            tokens, blocks = list(new.prefill_token_ids), list(new.block_ids[0])
            requests[new.req_id] = Progress(
                new.sampling_params, tokens, new.prompt_len, blocks, new.num_computed_tokens
            )
        known = scheduler_output.scheduled_cached_reqs
        for request_id, computed, blocks in zip(
            known.req_ids, known.num_computed_tokens, known.new_block_ids, strict=True
        ):
            requests[request_id].computed = computed
            requests[request_id].blocks += blocks[0] if blocks else ()
        counts = scheduler_output.num_scheduled_tokens
        if not counts:
            return ModelRunnerOutput(req_ids=[])
        self._steps.append({key: (requests[key], count) for key, count in counts.items()})
        return None

    def sample_tokens(self, grammar_output: Any) -> ModelRunnerOutput:
        step = self._steps.popleft()
        self.compute(list(step.values()))
        masks = {}
        if grammar_output is not None:
            ids, rows = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
            masks = dict(zip(ids, rows, strict=False))
        sampled: list[list[int]] = []
        for request_id, (request, count) in step.items():
            if request.computed + count < len(request.tokens):  # still in its prompt
                sampled.append([])
            else:
                request.tokens.append(self.choose(request, masks.get(request_id)))
                sampled.append(request.tokens[-1:])
        logprobs = _logprob_table([request for request, _ in step.values()])
        return ModelRunnerOutput(req_ids=list(step), sampled_token_ids=sampled, logprobs=logprobs)


def allowed_tokens(mask: np.ndarray) -> np.ndarray:
    return np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)


def _logprob_table(requests: list[Progress]) -> LogprobsLists | None:
    width = max(len(request.logprobs) for request in requests)
    if not width:
        return None
    ids = np.zeros((len(requests), width), dtype=np.int32)
    values = np.zeros((len(requests), width), dtype=np.float32)
    for row, request in enumerate(requests):
        for column, (token, value) in enumerate(request.logprobs):
            ids[row, column], values[row, column] = token, value
    return LogprobsLists(ids, values, np.ones(len(requests), dtype=np.int32))
