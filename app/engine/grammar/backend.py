"""llguidance over our vocabulary: compiled grammars and masks, which all requests share.

A mask is a `bytes` with one bit for each token, as vLLM's workers read it. Equal masks are one
object, so a batch's distinct masks are cheap to find.
"""

import ctypes
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from app.kimi.grammar.spec import LIMITS, TokenTable
from app.kimi.vocabulary import Vocabulary
from app.util.cache import Cache

GRAMMAR_CACHE_BYTES = 512 << 20
MASK_CACHE_BYTES = 64 << 20
# Copies of a matcher share its lexer, which grows as masks are computed, up to a limit that would
# fail them all. So after this much computing, new requests get a newly compiled one.
RECOMPILE_AFTER_S = 5.0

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
    matcher: LLMatcher
    mask_seconds: float = 0.0


class GrammarBackend:
    """One thread may ask for compiled grammars, and one other for masks."""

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
        self._grammars: Cache[str, Future[Compiled]] = Cache(GRAMMAR_CACHE_BYTES)
        self._masks: Cache[bytes, Allowed] = Cache(MASK_CACHE_BYTES)
        self.with_free_text = lru_cache(256)(self._with_free_text)
        self._buffer = bytearray(self.mask_bytes + 4)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))

    def compiled(self, lark: str) -> Future[Compiled]:
        """A new grammar is compiled on a thread of its own, so no request waits for another's."""
        compiled = self._grammars.get(lark)
        if compiled is None or (compiled.done() and _needs_recompiling(compiled)):
            compiled = Future()
            estimated_bytes = min(30 * len(lark) + (1 << 20), GRAMMAR_CACHE_BYTES // 4)
            self._grammars.put(lark, compiled, estimated_bytes)
            threading.Thread(target=self._compile, args=(lark, compiled), daemon=True).start()
        return compiled

    def _compile(self, lark: str, compiled: Future[Compiled]) -> None:
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LIMITS)  # releases the GIL
        if matcher.is_error():
            compiled.set_exception(ValueError("llguidance could not compile the grammar"))
        else:
            compiled.set_result(Compiled(matcher))

    def allowed(self, matcher: LLMatcher, previous: Allowed | None) -> Allowed:
        # `compute_bitmask` would take ten times as long, to copy its result byte by byte.
        matcher.unsafe_compute_mask_ptr(self._address, len(self._buffer))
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


def _needs_recompiling(future: Future[Compiled]) -> bool:
    return future.exception() is not None or future.result().mask_seconds > RECOMPILE_AFTER_S
