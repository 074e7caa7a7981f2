"""A stand-in worker's record of a running request."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

Logprobs = list[tuple[int, float]]  # for one position; the sampled token comes first


@dataclass(eq=False, slots=True)
class RunningRequest:
    id: str
    parameters: "SamplingParams"
    tokens: "array[int]"  # the prompt, then the output; a list of a long prompt is slow to build
    prompt_length: int
    blocks: list[int]
    computed: int  # how many of `tokens` are in the KV cache
    digests: list[int] = field(default_factory=list)  # of its full blocks; see `checked_cache`


@dataclass(slots=True)
class Scheduled:
    """A request's part of one step."""

    request: RunningRequest
    tokens: int  # to compute, drafts aside
    draft_slots: int
    is_new: bool  # it starts, or returns after preemption, so `computed` is its cache hit

    @property
    def samples(self) -> bool:
        """False for a chunk of the prompt that is not the last."""
        return self.request.computed + self.tokens >= len(self.request.tokens)
