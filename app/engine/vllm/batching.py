"""Which of the running requests get a step's tokens, and in what order.

vLLM's `schedule` does the work. This only arranges the running requests before each call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.request import Request, RequestStatus


class BatchingScheduler(Scheduler):
    policy: SchedulingPolicy
    _drafts_per_request = 0  # as many as the last step proposed
    _sound_steps = 0  # those that computed something, or had good reason not to

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        with self._preempting_from_the_end(), self._long_prefills_in_turn():
            self._keep_drafts_uniform()
            step = super().schedule(throttle_prefills)
        if step.total_num_scheduled_tokens:
            self._drafts_per_request = step.num_spec_tokens_to_schedule
        self._sound_steps += not self._is_stuck(step)
        return step

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        """vLLM reports empty steps too. The Engine's watchdog tells a stuck core by `step_counter`,
        which vLLM leaves unused here."""
        if stats := super().make_stats(*args, **kwargs):
            stats.step_counter = self._sound_steps
        return stats

    def sit_out(self, request: Request, steps: int) -> None:
        """Keeps a running request out of the next `steps` steps."""
        request.next_decode_eligible_step = max(
            request.next_decode_eligible_step, self.current_step + 1 + steps
        )

    @contextmanager
    def _preempting_from_the_end(self) -> Iterator[None]:
        """vLLM enters a block in the prefix cache when it schedules it. Under the priority policy
        it may then preempt that request in the same step, and the entry stays, for a block that
        nothing writes. First come, first served preempts the last in `running`, which it has not
        scheduled yet. So that policy is used, on a list in our order: decodes, then prefills,
        each by priority. The waiting queues keep their own policy."""
        self.running.sort(key=attrgetter("is_prefill_chunk", "priority", "arrival_time"))
        policy, self.policy = self.policy, SchedulingPolicy.FCFS
        try:
            yield
        finally:
            self.policy = policy

    @contextmanager
    def _long_prefills_in_turn(self) -> Iterator[None]:
        """Long prefills run one at a time, on the budget that the other requests leave.

        vLLM serves running requests first, so a cold prompt would take the whole budget for ten
        seconds or more, while follow-up turns wait for a fraction of one step. Its own remedy,
        `long_prefill_token_threshold`, fails once a few long prefills share the budget. Setting
        that option turns this off, as does a rule that needs the whole budget for an image."""
        config, budget = self.scheduler_config, self.max_num_scheduled_tokens
        long_prefills = [
            request
            for request in self.running
            if request.is_prefill_chunk
            and request.num_tokens - request.num_computed_tokens > budget
        ]
        is_off = config.long_prefill_token_threshold or config.disable_chunked_mm_input
        if is_off or not long_prefills:
            yield
            return
        self.running.sort(key=set(long_prefills).__contains__)  # they go last
        first = next(filter(self._holds_an_image, long_prefills), long_prefills[0])
        for request in long_prefills:
            if request is not first and not self._holds_an_image(request):
                self.sit_out(request, 1)
        if self.get_request_counts()[1]:  # vLLM comes to the waiting requests last
            smallest_chunk = self.prefill_chunk_alignment + 1
            config.long_prefill_token_threshold = max(budget // 2, smallest_chunk)
        try:
            yield
        finally:
            config.long_prefill_token_threshold = 0

    def _holds_an_image(self, request: Request) -> bool:
        """A prefill that stopped inside an image keeps it in the encoder cache, which has room for
        only a few. It must go on, or the others could wait for that room for ever."""
        return bool(self.encoder_cache_manager.get_cached_input_ids(request))

    def _keep_drafts_uniform(self) -> None:
        """Under async scheduling, a request's length on the CPU still counts the drafts of the step
        in flight, though some will be rejected. Most MLA backends decode only requests of one query
        length, and run the rest as prefills, which trust that length and so attend to the rejected
        drafts. Hence requests verify the same number of drafts, also one that missed the step in
        which that number changed. One that has fewer, or no room for them, verifies none, and first
        waits until its length is known. Padding would put an id of -1 into the model."""
        if not (self.num_spec_tokens and self.scheduler_config.async_scheduling):
            return
        drafts = [-1] * self._drafts_per_request  # placeholders: the worker has the ids
        speculation = self.vllm_config.speculative_config
        slots = 1 + len(drafts) + (speculation.max_num_new_slots_for_drafting if speculation else 0)
        seats = self.max_num_scheduled_tokens // slots
        last_start = self.max_model_len - len(drafts) - 2
        for request in self.running:
            if (
                request.is_prefill_chunk
                or request.next_decode_eligible_step > self.current_step + 1
            ):
                continue
            seats -= 1
            has_drafts = len(request.spec_token_ids) >= len(drafts) > 0
            if has_drafts and seats >= 0 and request.num_computed_tokens <= last_start:
                request.spec_token_ids = drafts
                continue
            request.spec_token_ids = []
            if request.num_output_placeholders > request.num_output_placeholder_steps:
                self.sit_out(request, 1)

    def _is_stuck(self, step: SchedulerOutput) -> bool:
        """Whether a step computes nothing though it should. Requests may wait for their grammars,
        and for a KV transfer or the blocks that one holds, but not once they are running."""
        if step.total_num_scheduled_tokens:
            return False
        if self.running:
            return True
        ready = (RequestStatus.WAITING, RequestStatus.PREEMPTED)
        return not step.has_pending_kv_transfers and any(
            request.status in ready for request in self.requests.values()
        )
