"""Keeping a long prefill from delaying every other request's first token.

vLLM gives a step's token budget to the running requests first, so a cold prompt takes all of it for
ten seconds or more. Meanwhile each follow-up turn waits, though it needs a fraction of one step.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler


class ShortPrefillsFirst(Scheduler):
    """Long prefills run one at a time, in order, on the budget that the other requests leave. This
    is off if the config sets `long_prefill_token_threshold`."""

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        config, budget = self.scheduler_config, self.max_num_scheduled_tokens
        long_prefills = [
            request
            for request in self.running
            if request.is_prefill_chunk
            and request.num_tokens - request.num_computed_tokens > budget
        ]
        if not long_prefills or config.long_prefill_token_threshold:
            return super().schedule(*args, **kwargs)
        long_prefills.sort(key=lambda request: request.priority)
        self.running.sort(key=set(long_prefills).__contains__)  # they go last
        for request in long_prefills[1:]:
            request.next_decode_eligible_step = self.current_step + 2  # it sits out this step
        if self.get_request_counts()[1]:  # vLLM comes to the waiting requests last
            config.long_prefill_token_threshold = budget // 2
        try:
            return super().schedule(*args, **kwargs)
        finally:
            config.long_prefill_token_threshold = 0
