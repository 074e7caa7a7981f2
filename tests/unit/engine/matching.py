"""The engine core's matcher, driven directly."""

from functools import cache

import numpy as np

from app.engine.grammar.backend import GrammarBackend
from app.engine.grammar.matcher import start_matcher
from app.protocol.messages import Job
from tests.support import HELLO, pipeline


@cache
def backend(family):
    kimi = pipeline(family)
    stops = kimi.vocabulary.stop_ids(kimi.family.format)
    return GrammarBackend(kimi.vocabulary, stops, len(kimi.vocabulary.pieces))


def grammar_of(job: Job):
    return job.generation.grammar


def matcher(family, request, generated=()):
    grammar = grammar_of(pipeline(family).job({"messages": HELLO} | request))
    return start_matcher(backend(family), grammar, generated).result()


def in_mask(mask, token):
    return bool(mask[token >> 3] >> (token & 7) & 1)


def allows(family, request, ids):
    """Whether the mask lets each token through, as it must for a sampler to pick it."""
    grammar = matcher(family, request)
    for token in ids:
        mask = grammar.mask()
        assert mask is not backend(family).everything, "the grammar gave up"
        accepted = grammar.accept_tokens("", [token])
        assert accepted == in_mask(mask, token)
        if not accepted:
            return False
    return True


def walk(family, request, rng, limit=5_000):
    """A random turn that the grammar allows. It leans toward closing, so that it ends."""
    kimi = pipeline(family)
    grammar = matcher(family, request)
    closers = [kimi.vocabulary.encode(text)[0] for text in ('"', "}", "]", ",", "\\")]
    names = ("<|im_end|>", "<|tool_calls_section_end|>", "<|tool_call_end|>", "<|close|>")
    endings = [kimi.vocabulary.control[name] for name in names if name in kimi.vocabulary.control]
    finishers = [kimi.vocabulary.encode(text)[0] for text in ("@", ".py", "b")]  # of patterns
    (start_of_child,) = kimi.ids("c")
    ids = []
    while not grammar.is_terminated():
        assert len(ids) < limit
        bits = np.unpackbits(np.frombuffer(grammar.mask(), np.uint8), bitorder="little").view(bool)
        control, single_bytes = np.flatnonzero(bits[163_584:]) + 163_584, np.flatnonzero(bits[:256])
        if len(ids) > 300:  # a recursive schema would otherwise grow faster than it closes
            ending = [t for t in endings + closers[:3] if bits[t] and rng.random() < 0.9][:1]
            if not set(ending) & set(endings) and rng.random() < 0.2:
                ending = [t for t in finishers if bits[t]]
            flat = single_bytes[single_bytes != start_of_child]
            pool = next(pool for pool in (ending, flat, np.flatnonzero(bits)) if len(pool))
        else:
            pools = [control, [t for t in closers if bits[t]], single_bytes]
            pool = rng.choice([pool for pool in pools if len(pool)] * 2 + [None])
        ids.append(int(rng.choice(np.flatnonzero(bits) if pool is None else pool)))
        assert grammar.accept_tokens("", ids[-1:])
    return ids
