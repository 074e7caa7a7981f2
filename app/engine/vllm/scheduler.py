"""What runs inside vLLM's engine core process: vLLM's own scheduler, with our grammar backend.

The scheduler class is the one hook that vLLM offers into that process. `batching.py` has its
changes to the order of work. One more is here: a request whose masks are slow sits out steps.
"""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Future
from typing import Any, cast

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.engine import EngineCoreEventType
from vllm.v1.request import Request
from vllm.v1.structured_output.request import StructuredOutputRequest

from app.engine.grammar.backend import GrammarBackend
from app.engine.grammar.matcher import Matcher, start_matcher
from app.engine.vllm.arguments import OUR_KEY
from app.engine.vllm.batching import BatchingScheduler
from app.engine.vllm.compat import replace_grammar_backend
from app.engine.vllm.grammar import CompactGrammarOutput, LocalBitmask, detach_grammar
from app.kimi.families import family_named
from app.kimi.vocabulary import load_vocabulary

# llguidance compiles by recursion. The Renderer has compiled each grammar on a smaller stack.
THREAD_STACK_BYTES = 64 << 20


class _StructuredOutput(StructuredOutputRequest):
    """In vLLM's class, `grammar` is a property that polls a future. It is read for every token."""

    grammar: Matcher | BaseException | None = None  # type: ignore[assignment]


class KimiScheduler(BatchingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        ours = cast(dict[str, Any], config.additional_config)[OUR_KEY]
        family = family_named(ours["family"])
        vocabulary = load_vocabulary(ours["vocabulary"], family)
        self._grammar_backend = GrammarBackend(
            vocabulary, vocabulary.stop_ids(family.format), config.model_config.get_vocab_size()
        )
        self._masks_per_request = 1 + config.num_spec_tokens_for_verification
        max_rows = config.scheduler_config.max_num_seqs * self._masks_per_request
        self._bitmask = LocalBitmask(max_rows, self._grammar_backend.mask_bytes)
        replace_grammar_backend(self, self._start_grammar, _advance_grammar)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        threading.stack_size(THREAD_STACK_BYTES)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for request_id in self.failed_recving_kv_req_ids:
            _uncount_failed_load(self.requests[request_id])
        return super().schedule(throttle_prefills)

    def _start_grammar(self, request: Request) -> None:
        """Runs on the core's input thread. vLLM holds the request until `grammar` is set."""
        assert request.structured_output_request
        structured = _StructuredOutput(request.structured_output_request.params)
        request.structured_output_request = structured

        def set_grammar(matcher: Future[Matcher]) -> None:
            structured.grammar = matcher.exception() or matcher.result()

        grammar = detach_grammar(structured.params)
        matcher = start_matcher(self._grammar_backend, grammar.spec, grammar.generated)
        if not matcher.done():  # the Engine reports the time between two QUEUED as the grammar's
            matcher.add_done_callback(lambda _: request.record_event(EngineCoreEventType.QUEUED))
        matcher.add_done_callback(set_grammar)

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        """As vLLM's, which fills a row of a tensor for each request at each step."""
        if not scheduler_output.has_structured_output_requests:
            return None
        drafts, width = scheduler_output.scheduled_spec_decode_tokens, self._masks_per_request
        padding = [self._grammar_backend.everything] * width
        request_ids, masks = [], []
        for request_id in scheduler_output.num_scheduled_tokens:
            request = self.requests.get(request_id)
            if not request or not request.structured_output_request or request.is_prefill_chunk:
                continue
            matcher = cast(Matcher, request.structured_output_request.grammar)
            request_ids.append(request_id)
            if width == 1:
                masks.append(matcher.mask())
            else:
                masks += (matcher.draft_masks(drafts.get(request_id, ())) + padding)[:width]
            if steps := matcher.steps_to_sit_out():
                self.sit_out(request, steps)
        return CompactGrammarOutput(request_ids, masks, self._bitmask) if request_ids else None


class AsyncKimiScheduler(KimiScheduler, AsyncScheduler):
    pass


def _advance_grammar(request: Request, tokens: list[int]) -> bool:
    """vLLM's own first looks for the end of the reasoning, which our grammars cover too."""
    structured = request.structured_output_request
    return structured is None or cast(Matcher, structured.grammar).accept_tokens(
        request.request_id, tokens
    )


def _uncount_failed_load(request: Request) -> None:
    """vLLM counts a KV connector's tokens as cached when their load starts, even if it fails."""
    if stats := request.prefill_stats:
        local = min(stats.num_local_cached_tokens, request.num_computed_tokens)
        stats.set(stats.num_prompt_tokens, local, request.num_computed_tokens - local)


def _exit_with_parent() -> None:
    """A killed replica cannot shut its core down, and an orphan would keep the GPUs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
