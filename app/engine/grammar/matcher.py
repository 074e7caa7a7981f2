"""Following a turn's grammar token by token. Nothing here imports vLLM."""

import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import takewhile
from time import thread_time

from llguidance import LLMatcher

from app.engine.grammar.backend import Allowed, Compiled, GrammarBackend
from app.protocol.grammar import GrammarSpec

logger = logging.getLogger("vllm.kimi_serve")  # under vLLM's logger, which has the handlers

# The CPU time that one request's masks may add to each step, on average and in a burst.
MASK_SECONDS_PER_STEP, MASK_SECONDS_BURST = 0.0005, 0.05
MAX_STEPS_OUT = 50  # so that one very slow mask does not stall its stream


def start_matcher(
    backend: GrammarBackend, spec: GrammarSpec, generated: Sequence[int] = ()
) -> "Future[Matcher]":
    """A matcher that stands after `generated`. It is ready at once if a compiled copy is idle."""
    matcher: Future[Matcher] = Future()

    def finish(compiled: Future[Compiled]) -> None:
        try:
            matcher.set_result(Matcher(backend, compiled.result(), spec.thinking_budget, generated))
        except BaseException as error:  # or the request would wait for ever
            matcher.set_exception(ValueError(str(error)))

    backend.borrow(spec.lark).add_done_callback(finish)
    return matcher


class Matcher:
    """One request's position in its grammar."""

    def __init__(
        self,
        backend: GrammarBackend,
        compiled: Compiled,
        thinking_budget: int | None,
        generated: Sequence[int],
    ) -> None:
        self._backend, self._compiled = backend, compiled
        weakref.finalize(self, backend.give_back, compiled).atexit = False
        self._parser = compiled.matcher.deep_copy()
        self._parsed: list[int] = []  # the tokens that the parser has consumed
        self._escape_parser: LLMatcher | None = None
        self._escape_parsed = 0  # how many of them that one has consumed
        self._free_token: int | None = None  # set while the request is inside free text
        self._reasoning_left = math.inf if thinking_budget is None else thinking_budget
        self._ended = self._failed = False
        self._allowed: Allowed | None = None
        self._mask: bytes | None = None  # of the next token, once it is known
        self._credit_seconds = MASK_SECONDS_BURST
        if not self.accept_tokens("", generated):
            raise ValueError("the tokens generated before the failover do not fit the grammar")

    def mask(self) -> bytes:
        if self._mask is None:
            in_escape = self._parsed and self._parsed[-1] in self._backend.ends_in_backslash
            parser = self._parser_for_escapes() if in_escape else self._parser
            self._mask = self._compute_mask(parser)
        return self._mask

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The mask before each draft token and after the last. The masks past a draft that does
        not fit, or past vLLM's padding of -1, allow everything: they are never used."""
        masks = [self.mask()]
        with self._looking_ahead():
            for token in drafts:
                if token < 0 or not self._accept(token):
                    break
                if self._mask is None:
                    self._mask = self._compute_mask(self._parser)
                masks.append(self._mask)
        return masks + [self._backend.everything] * (len(drafts) + 1 - len(masks))

    def steps_to_sit_out(self) -> int:
        """Call this once a step. It is 0 unless the request's masks have been slow for a while."""
        if self._credit_seconds >= MASK_SECONDS_BURST:
            return 0
        self._credit_seconds += MASK_SECONDS_PER_STEP
        if self._credit_seconds >= 0:
            return 0
        steps = min(math.ceil(-self._credit_seconds / MASK_SECONDS_PER_STEP), MAX_STEPS_OUT)
        self._credit_seconds = max(0.0, self._credit_seconds + steps * MASK_SECONDS_PER_STEP)
        return steps

    # The next three are vLLM's interface to a grammar.

    def accept_tokens(self, request_id: str, tokens: Sequence[int]) -> bool:
        if len(tokens) == 1:  # every step, unless there are drafts
            return self._accept(tokens[0])
        return all(map(self._accept, tokens))

    def validate_tokens(self, tokens: Sequence[int]) -> list[int]:
        """The leading tokens that fit."""
        with self._looking_ahead():
            return list(takewhile(self._accept, tokens))

    def is_terminated(self) -> bool:
        return self._ended

    def _accept(self, token: int) -> bool:
        backend = self._backend
        if self._free_token is not None and backend.is_ordinary[token]:
            return self._free_token == backend.text_token or self._spend_reasoning_token()
        if self._ended or self._failed:
            return True
        if token in backend.stop_ids:
            self._ended, self._mask = self._parser.is_accepting(), None
            return self._ended or self._check_for_failure(self._parser)
        if self._parse(token):
            self._free_token = None
            return True
        if backend.is_ordinary[token] and self._enter_free_text():
            return self._accept(token)
        return self._check_for_failure(self._parser)

    def _enter_free_text(self) -> bool:
        if self._parse(self._backend.text_token):
            self._free_token = self._backend.text_token
        elif self._reasoning_left and self._parse(self._backend.reasoning_token):
            self._free_token = self._backend.reasoning_token
        return self._free_token is not None

    def _parse(self, token: int) -> bool:
        if not self._parser.try_consume_tokens([token]):
            return False
        self._parsed.append(token)
        self._mask = None
        return True

    def _spend_reasoning_token(self) -> bool:
        if not self._reasoning_left:
            return False
        self._reasoning_left -= 1
        if not self._reasoning_left:
            self._mask = None
        return True

    def _parser_for_escapes(self) -> LLMatcher:
        """llguidance remembers only its last mask, which inside a string serves token after token.
        A token that ends in the backslash of an escape would cost two new masks, on every line of
        code. So a second parser computes the masks there. It is never rolled back."""
        if self._escape_parser is None:
            self._escape_parser = self._parser.deep_copy()
        else:
            self._escape_parser.consume_tokens(self._parsed[self._escape_parsed :])
        self._escape_parsed = len(self._parsed)
        return self._escape_parser

    def _compute_mask(self, parser: LLMatcher) -> bytes:
        backend = self._backend
        if self._ended or self._failed:
            return backend.everything
        started, previous = thread_time(), self._allowed
        self._allowed = allowed = backend.allowed(parser, previous)
        elapsed = thread_time() - started
        self._credit_seconds -= elapsed
        self._compiled.mask_seconds += elapsed
        if allowed is not previous and self._check_for_failure(parser):
            return backend.everything
        free_token = self._free_token or allowed.free_token
        if free_token is None or (
            free_token == backend.reasoning_token and not self._reasoning_left
        ):
            return allowed.mask
        return backend.with_free_text(allowed.mask)

    def _check_for_failure(self, parser: LLMatcher) -> bool:
        """Past one of its limits, llguidance allows only the end of the turn. It is better to let
        the model finish unconstrained: the Parser still checks the call."""
        if parser.is_error() and not self._failed:
            logger.warning("A grammar passed a limit of llguidance; its turn goes on unconstrained")
            self._failed, self._free_token, self._mask = True, None, None
            self._compiled.mask_seconds = math.inf
        return self._failed

    @contextmanager
    def _looking_ahead(self) -> Iterator[None]:
        before = self._free_token, self._reasoning_left, self._ended, self._mask
        parsed, computing = len(self._parsed), self._compiled.mask_seconds
        yield
        if self._failed:
            return
        self._free_token, self._reasoning_left, self._ended, self._mask = before
        if len(self._parsed) > parsed:
            self._parser.rollback(len(self._parsed) - parsed)
            del self._parsed[parsed:]
            if self._compiled.mask_seconds != computing:
                # llguidance keeps its last mask under a key that a rollback makes ambiguous.
                self._mask = self._compute_mask(self._parser)
