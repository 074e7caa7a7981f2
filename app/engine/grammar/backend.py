"""llguidance over our vocabulary: compiled grammars, and the masks that all requests share.

A mask is a `bytes` with one bit for each token, as vLLM's workers read it. Equal masks are one
object, so a batch's distinct masks are cheap to find.
"""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask

from app.kimi.grammar.spec import LIMITS, TokenTable
from app.kimi.vocabulary import Vocabulary
from app.util.cache import Cache

GRAMMAR_CACHE_BYTES = 512 << 20
MASK_CACHE_BYTES = 64 << 20
# A grammar's lexer grows while masks are computed, by about this much, until it reaches a limit.
_LEXER_BYTES_PER_SECOND = 80 << 20
WORN_OUT_AFTER_S = 0.2  # of computing masks. No further turn then gets that lexer

# llguidance allows all the tokens of a slice at once, if it can show that they all fit. It tests
# the others one by one, which takes about 2 ms for the whole vocabulary.
_IN_JSON, _WORDS, _NON_ASCII = r'[^"\\\x00-\x1F\x7F]', "[a-zA-Z ]", r"[\x{80}-\x{10ffff}]"
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(_IN_JSON + count for count in ("+", "{1,256}", "{1,30}")),
    *(_WORDS + count for count in ("{1,30}", "{1,12}", "{1,6}")),
    "[a-zA-Z]{1,20}",
    *(_NON_ASCII + count for count in ("{1,12}", "{1,4}")),
]


class Allowed(NamedTuple):
    """What llguidance allows at one position."""

    source: bytes  # its own mask, which has a last word for the two free-text tokens
    mask: bytes
    free_token: int | None  # the free-text token that is allowed here, if any


@dataclass
class Compiled:
    lark: str
    matcher: LLMatcher
    mask_seconds: float = 0.0

    @property
    def estimated_bytes(self) -> int:
        return 30 * len(self.lark) + (1 << 20) + int(self.mask_seconds * _LEXER_BYTES_PER_SECOND)


@dataclass
class _Copies:
    """One grammar's compiled copies that no turn is using."""

    idle: list[Compiled] = field(default_factory=list)
    compiling: threading.Lock = field(default_factory=threading.Lock)

    def take(self) -> Compiled | None:
        try:
            return self.idle.pop()
        except IndexError:  # another thread may have been first
            return None


class GrammarBackend:
    """Any thread may borrow a grammar, but only one may ask for masks."""

    def __init__(self, vocabulary: Vocabulary, stop_ids: list[int], vocab_size: int) -> None:
        size = -(-vocab_size // 32) * 32
        self.mask_bytes = size // 8
        self.text_token, self.reasoning_token = size, size + 1
        self.stop_ids = frozenset(stop_ids)
        self.everything = b"\xff" * self.mask_bytes
        pieces = (vocabulary.pieces + [None] * size)[:size]
        self.is_ordinary = [piece is not None for piece in pieces]
        self.ends_in_backslash = {i for i, p in enumerate(pieces) if p and p.endswith(b"\\")}
        self._ordinary_mask = np.packbits(self.is_ordinary, bitorder="little")
        tokens = TokenizerWrapper(TokenTable(pieces, stop_ids[0]))
        self._tokenizer = LLTokenizer(tokens, eos_token=stop_ids, slices=_SLICES)
        self._grammars: Cache[str, _Copies] = Cache(GRAMMAR_CACHE_BYTES)
        self._masks: Cache[bytes, Allowed] = Cache(MASK_CACHE_BYTES)
        self.with_free_text = lru_cache(256)(self._with_free_text)
        self._buffer = bytearray(self.mask_bytes + 4)
        self._buffer_as_row = np.frombuffer(self._buffer, np.int32).reshape(1, -1)

    def borrow(self, lark: str) -> Future[Compiled]:
        """A compiled grammar for one turn alone. Copies of a matcher share its lexer, so a turn
        that drove it past a limit would end the grammar of all the others.

        If none is idle, one is compiled on another thread, so no request waits for another's."""
        borrowed: Future[Compiled] = Future()
        copies = self._grammars.get(lark)
        if copies is None:
            copies = _Copies()
            self._grammars.put(lark, copies, len(lark))
        if compiled := copies.take():
            borrowed.set_result(compiled)
        else:
            arguments = (lark, copies, borrowed)
            threading.Thread(target=self._compile, args=arguments, daemon=True).start()
        return borrowed

    def give_back(self, compiled: Compiled) -> None:
        """Keeps it for a later turn, which finds the lexer's states already built."""
        if compiled.mask_seconds > WORN_OUT_AFTER_S:
            return
        copies = self._grammars.get(compiled.lark) or _Copies()
        size = sum(idle.estimated_bytes for idle in (compiled, *copies.idle))
        if size <= GRAMMAR_CACHE_BYTES // 4 or not copies.idle:
            copies.idle.append(compiled)
            self._grammars.put(compiled.lark, copies, min(size, GRAMMAR_CACHE_BYTES // 4))

    def _compile(self, lark: str, copies: _Copies, borrowed: Future[Compiled]) -> None:
        try:
            with copies.compiling:  # so that a burst with one grammar takes only one core
                compiled = copies.take() or Compiled(lark, self._new_matcher(lark))
        except BaseException as error:  # a panic in Rust is not an Exception
            borrowed.set_exception(ValueError(f"the grammar did not compile: {error!r}"))
        else:
            borrowed.set_result(compiled)

    def _new_matcher(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LIMITS)  # releases the GIL
        if matcher.is_error():
            raise ValueError("llguidance refused it")
        return matcher

    def allowed(self, matcher: LLMatcher, previous: Allowed | None) -> Allowed:
        # `compute_bitmask` would take ten times as long, to copy its result byte by byte.
        fill_next_token_bitmask(matcher, self._buffer_as_row)
        if previous is not None and previous.source == self._buffer:
            return previous
        source = bytes(self._buffer)
        allowed = self._masks.get(source)
        if allowed is None:
            free_token = {1: self.text_token, 2: self.reasoning_token}.get(source[-4])
            allowed = Allowed(source, source[:-4], free_token)
            self._masks.put(source, allowed, 2 * len(source))
        return allowed

    def _with_free_text(self, mask: bytes) -> bytes:
        return (np.frombuffer(mask, np.uint8) | self._ordinary_mask).tobytes()
