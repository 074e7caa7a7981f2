"""The Engine's grammar compiler, driven directly."""

from functools import cache

import numpy as np
import xgrammar

from app.engine.vllm.matcher import grammar_compiler
from tests.support import HELLO, pipeline


@cache
def _compiler(family):
    kimi = pipeline(family)
    stops = kimi.vocabulary.stop_ids(kimi.family.format)
    return grammar_compiler(kimi.vocabulary, stops, len(kimi.vocabulary.pieces))


def matcher(family, request):
    tag = pipeline(family).job({"messages": HELLO} | request).generation.grammar
    return xgrammar.GrammarMatcher(_compiler(family).compile_structural_tag(tag))


def allows(family, request, ids):
    """Whether the mask lets each token through, as it must for a sampler to pick it."""
    grammar, mask = matcher(family, request), xgrammar.allocate_token_bitmask(1, 163_840)
    for token in ids:
        grammar.fill_next_token_bitmask(mask)
        if not (int(mask[0, token >> 5]) >> (token & 31) & 1 and grammar.accept_token(token)):
            return False
    return True


def walk(family, request, rng, limit=5_000):
    """A random turn that the grammar allows. It leans toward closing, so that it ends."""
    kimi = pipeline(family)
    grammar, mask = matcher(family, request), xgrammar.allocate_token_bitmask(1, 163_840)
    closers = [kimi.vocabulary.encode(text)[0] for text in ('"', "}", "]", ",", "\\")]
    names = ("<|im_end|>", "<|tool_calls_section_end|>", "<|tool_call_end|>", "<|close|>")
    endings = [kimi.vocabulary.control[name] for name in names if name in kimi.vocabulary.control]
    (start_of_child,) = kimi.ids("c")
    ids = []
    while not grammar.is_terminated():
        assert len(ids) < limit
        grammar.fill_next_token_bitmask(mask)
        bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little").view(bool)
        control, single_bytes = np.flatnonzero(bits[163_584:]) + 163_584, np.flatnonzero(bits[:256])
        if len(ids) > 300:  # a recursive schema would otherwise grow faster than it closes
            ending = [t for t in endings + closers[:3] if bits[t] and rng.random() < 0.9][:1]
            flat = single_bytes[single_bytes != start_of_child]
            pool = next(pool for pool in (ending, flat, np.flatnonzero(bits)) if len(pool))
        else:
            pools = [control, [t for t in closers if bits[t]], single_bytes]
            pool = rng.choice([pool for pool in pools if len(pool)] * 2 + [None])
        ids.append(int(rng.choice(np.flatnonzero(bits) if pool is None else pool)))
        assert grammar.accept_token(ids[-1])
    return ids
