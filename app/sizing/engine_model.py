"""A model of one Engine's scheduler: which requests get each step's tokens.

vLLM's own takes minutes to schedule an hour. This follows its rules, and those that
`app/engine/vllm/batching.py` adds, but reserves a request's whole length and so never preempts.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from app.sizing.cache_model import CHUNK_TOKENS, CacheTier
from app.sizing.step_time import StepTime, Work

DISK_BYTES_PER_S = 6e9  # one NVMe drive of PCIe 4


@dataclass(frozen=True)
class EngineSpec:
    step_time: StepTime
    gpu_tokens: int
    host_tokens: int = 0
    disk_tokens: int = 0
    block_tokens: int = 512  # a hit is a whole number of these
    state_tokens: int = 0
    max_sequences: int = 256
    long_prefills_in_turn: bool = True  # otherwise vLLM's own order

    @property
    def cache_tokens(self) -> int:
        """What admission counts. A restore from disk takes seconds, so that tier is left out."""
        return max(self.gpu_tokens, self.host_tokens)


@dataclass(eq=False, slots=True)
class ModelledRequest:
    chunks: list[int]  # of the prompt
    prompt_tokens: int
    repeated_tokens: int  # of the prompt, the most that can be cached
    output_tokens: int
    order: int
    ready_at: float
    on_first_token: Callable[[], object] = lambda: None
    on_end: Callable[[], object] = lambda: None
    is_transferred: bool = False  # a Prefill replica has computed its prompt
    cached_tokens: int = 0
    computed: int = 0
    held: list[int] | None = None


class ModelledEngine:
    """Call `schedule` for a step's work, and `finish_steps` when its time has passed."""

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self._gpu = CacheTier(spec.gpu_tokens)
        self._host, self._disk = CacheTier(spec.host_tokens), CacheTier(spec.disk_tokens)
        self._disk_free_at, self._numbers = 0.0, itertools.count(1)
        self._waiting: list[ModelledRequest] = []
        self._prefilling: list[ModelledRequest] = []
        self._scheduled: list[tuple[ModelledRequest, int]] = []
        # All decodes gain the same tokens in a step, so one count serves for all of them.
        self._decoded = 0.0
        self._decoding: list[tuple[float, int, ModelledRequest]] = []  # by the count at their end
        self._decode_context = 0
        self._gain = 1.0  # the tokens that each decode gains in this step

    @property
    def open_requests(self) -> int:
        return len(self._waiting) + len(self._prefilling) + len(self._decoding)

    def add(self, request: ModelledRequest) -> None:
        self._waiting.append(request)
        self._waiting.sort(key=lambda waiting: waiting.order)

    def schedule(self, now: float) -> Work:
        """Takes only the requests that were ready by `now`."""
        step_time, sequences = self.spec.step_time, len(self._decoding)
        work = Work(sequences=sequences, decode_context=self._decode_context)
        self._gain, self._scheduled = step_time.tokens_per_step(sequences), []
        if not (self._waiting or self._prefilling):
            return work
        limit = step_time.batch_tokens
        budget = limit - sequences * (1 + step_time.drafts.for_batch(sequences))
        prefills = [request for request in self._prefilling if request.ready_at <= now]
        waiting = [request for request in self._waiting if request.ready_at <= now]
        if self.spec.long_prefills_in_turn:
            prefills.sort(key=lambda request: request.order)
            long = [r for r in prefills if r.computed > r.cached_tokens and _left(r) > limit]
            prefills = [request for request in prefills if request not in long] + long[:1]
            limit //= 2 if long and waiting else 1
        for request in (*prefills, *waiting):
            if budget <= 0 or (request.held is None and not self._start(request, now)):
                break
            if request.ready_at <= now:
                tokens = min(budget, limit, _left(request))
                work.add_prefill(tokens, request.computed)
                self._scheduled.append((request, tokens))
                budget -= tokens
        return work

    def steps_alike(self) -> float:
        """How many steps in a row can be like this one, unless a request arrives."""
        if self._waiting or self._prefilling:
            return 1
        if not self._decoding:
            return math.inf
        return max(1, math.ceil((self._decoding[0][0] - self._decoded) / self._gain))

    def finish_steps(self, steps: int) -> None:
        self._decoded += steps * self._gain
        for request, tokens in self._scheduled:
            request.computed += tokens
            if not _left(request):
                self._prefilling.remove(request)
                self._decode_context += _mean_context(request)
                end = self._decoded + request.output_tokens - 1
                heapq.heappush(self._decoding, (end, next(self._numbers), request))
                request.on_first_token()
        while self._decoding and self._decoding[0][0] <= self._decoded:
            request = heapq.heappop(self._decoding)[2]
            self._decode_context -= _mean_context(request)
            self._gpu.release(held := request.held or [])
            self._host.store(held)
            self._disk.store(held)
            request.on_end()

    def _start(self, request: ModelledRequest, now: float) -> bool:
        """Gives a waiting request its blocks if there is room, and starts any restore."""
        spec, step_time = self.spec, self.spec.step_time
        own = (request.output_tokens + spec.state_tokens) // CHUNK_TOKENS + 1
        held = request.chunks + [-next(self._numbers) for _ in range(own)]
        is_full = len(self._prefilling) + len(self._decoding) >= spec.max_sequences
        if is_full or not self._gpu.has_room(held):
            return False
        repeated = request.chunks[: request.repeated_tokens // CHUNK_TOKENS]
        hits, found = [], 0
        for tier in (self._gpu, self._host, self._disk):
            hits.append(tier.cached_chunks(repeated[found:]))
            found += hits[-1]
        _, from_host, from_disk = (count * CHUNK_TOKENS for count in hits)
        if from_disk:
            seconds = from_disk * step_time.offloaded_bytes_per_token / DISK_BYTES_PER_S
            request.ready_at = self._disk_free_at = max(now, self._disk_free_at) + seconds
        if restored := from_host + from_disk:
            request.ready_at = max(now, request.ready_at) + restored * step_time.restore_s_per_token
        cached = request.repeated_tokens if found == len(repeated) else found * CHUNK_TOKENS
        if request.is_transferred:
            cached = request.prompt_tokens
        cached = min(cached, request.prompt_tokens - 1)
        request.computed = request.cached_tokens = cached - cached % spec.block_tokens
        request.held = held
        self._gpu.hold(held)
        self._waiting.remove(request)
        self._prefilling.append(request)
        return True


def _left(request: ModelledRequest) -> int:
    return request.prompt_tokens - request.computed


def _mean_context(request: ModelledRequest) -> int:
    return request.prompt_tokens + request.output_tokens // 2
