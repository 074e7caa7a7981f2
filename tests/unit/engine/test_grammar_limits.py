"""One request's grammar cannot hold up the others, and llguidance's limits end no stream."""

import itertools
import threading
import time

import pytest
from llguidance import LLParserLimits

from app.engine.grammar import backend as grammar_backend
from app.engine.grammar import matcher as matcher_module
from tests.support import WEATHER, pipeline, tool
from tests.unit.engine.matching import allows, backend, in_mask, matcher

PLAIN = [WEATHER]


def string_tool(max_length):
    return {"tools": [tool("f", {"a": {"type": "string", "maxLength": max_length}})]}


def call_with(words):
    return pipeline("k2.5").turn_ids("f", '{"a": "' + "word " * words + '"}')


def keeps_its_grammar(grammar, ids):
    masks = []
    for token in ids:
        masks.append(grammar.mask())
        assert in_mask(masks[-1], token) and grammar.accept_tokens("", [token])
    return backend("k2.5").everything not in masks


def test_past_a_limit_of_llguidance_the_turn_goes_on_and_no_other_loses_its_grammar(monkeypatch):
    monkeypatch.setattr(grammar_backend, "LIMITS", LLParserLimits(max_lexer_states=2_000))
    request, short = string_tool(3_001), call_with(3)
    assert keeps_its_grammar(matcher("k2.5", request), short)
    failing, neighbour = matcher("k2.5", request), matcher("k2.5", request)
    assert not keeps_its_grammar(failing, call_with(600))
    assert keeps_its_grammar(neighbour, call_with(5))
    del failing
    assert keeps_its_grammar(matcher("k2.5", request), short)


def test_a_long_string_under_a_large_max_length_keeps_its_grammar():
    assert allows("k2.5", string_tool(1_000_000), call_with(30_000))


@pytest.mark.parametrize(("seconds_per_mask", "compilations"), [(1e-6, 1), (0.1, 3)])
def test_a_compiled_grammar_serves_later_turns_until_its_lexer_has_grown(
    monkeypatch, seconds_per_mask, compilations
):
    clock, compiled, real = itertools.count(step=seconds_per_mask), [], grammar_backend.LLMatcher
    monkeypatch.setattr(matcher_module, "thread_time", lambda: next(clock))
    monkeypatch.setattr(
        grammar_backend, "LLMatcher", lambda *args, **kw: compiled.append(1) or real(*args, **kw)
    )
    for _ in range(3):
        assert keeps_its_grammar(matcher("k2.5", string_tool(100 + compilations)), call_with(3))
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            if "_compile" in thread.name:  # it holds the matcher until it ends
                thread.join()
    assert len(compiled) == compilations


@pytest.mark.parametrize(
    ("module", "name"), [(grammar_backend, "LLMatcher"), (matcher_module, "Matcher")]
)
def test_an_unexpected_error_fails_that_request_alone(monkeypatch, module, name):
    def panic(*_, **__):
        raise SystemExit("as from Rust, this is no Exception")

    request = string_tool(len(name))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="from Rust"):
        patch.setattr(module, name, panic)
        matcher("k2.5", request)
    assert allows("k2.5", request, call_with(1))


def test_a_request_is_not_charged_for_the_time_in_which_its_thread_waits(monkeypatch):
    grammar, allowed = matcher("k2.5", {"tools": PLAIN}), backend("k2.5").allowed
    wait_s = 2 * matcher_module.MASK_SECONDS_BURST
    monkeypatch.setattr(backend("k2.5"), "allowed", lambda *a: time.sleep(wait_s) or allowed(*a))
    grammar.mask()
    assert grammar.steps_to_sit_out() == 0


@pytest.mark.parametrize(("seconds_per_mask", "steps_per_token"), [(0.0004, 1), (0.002, 4)])
def test_a_request_with_slow_masks_sits_out_steps(monkeypatch, seconds_per_mask, steps_per_token):
    clock = itertools.count(step=seconds_per_mask)
    monkeypatch.setattr(matcher_module, "thread_time", lambda: next(clock))
    ids = pipeline("k2.5").turn_ids("get_weather", '{"city": "' + "word " * 300 + '"}')
    grammar, steps = matcher("k2.5", {"tools": PLAIN}), []
    for token in ids:
        grammar.mask()
        steps.append(1 + grammar.steps_to_sit_out())
        assert grammar.accept_tokens("", [token])
    assert steps[:30] == [1] * 30, "a burst is free"
    assert sum(steps[-100:]) / 100 == pytest.approx(steps_per_token, abs=0.1)


def test_a_rejected_draft_leaves_no_stale_mask():
    """Both strings are at the same depth of the parse, but only one may end the object."""
    kimi, string = pipeline("k2.5"), {"type": "string"}
    request = {"tools": [tool("f", {"a": string, "b": string}, ["a"])]}
    ids = kimi.turn_ids("f", "{}")
    opening = ids[: ids.index(kimi.ids("<|tool_call_argument_begin|>")[0]) + 1] + kimi.ids('{"')
    grammar = matcher("k2.5", request, opening)
    [closing] = kimi.ids('"}')
    assert in_mask(grammar.draft_masks(kimi.ids('a": "x'))[-1], closing)
    assert grammar.accept_tokens("", kimi.ids('b": "x'))
    assert not in_mask(grammar.mask(), closing)


def test_masks_inside_escapes_follow_each_strings_own_rules():
    """A second parser computes those masks, and catches up only when it is needed."""
    kimi, short = pipeline("k2.5"), {"type": "string", "maxLength": 2}
    digits = {"type": "string", "pattern": r"^[\d\t]*$"}
    request = {"tools": [tool("f", {"a": {"type": "string"}, "b": digits, "c": short}, ["a"])]}
    ids = kimi.turn_ids("f", "{}")
    grammar = matcher(
        "k2.5", request, ids[: ids.index(kimi.ids("<|tool_call_argument_begin|>")[0]) + 1]
    )
    (backslash,), (n,), (t,), (nice,) = map(kimi.ids, ("\\", "n", "t", "nice"))

    def allowed_after_a_backslash(text):
        assert grammar.accept_tokens("", [*kimi.ids(text), backslash])
        grammar.draft_masks([t, backslash, t])
        return [token for token in (n, t, nice) if in_mask(grammar.mask(), token)]

    assert allowed_after_a_backslash('{"a": "x') == [n, t, nice]
    assert allowed_after_a_backslash("n and more") == [n, t, nice]
    assert allowed_after_a_backslash('n", "b": "12') == [t]
    assert allowed_after_a_backslash('t", "c": "x') == [n, t]
