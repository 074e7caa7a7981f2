"""One request's grammar cannot hold up the others, and llguidance's limits end no stream."""

import asyncio
import itertools

import psutil
import pytest
from llguidance import LLParserLimits

from app.engine.grammar import backend as grammar_backend
from app.engine.grammar import matcher as matcher_module
from app.kimi.formats import State
from app.kimi.grammar.turn import Demands
from app.protocol.conversation import Tool
from app.protocol.errors import ApiError
from app.renderer.grammar_builders import BuilderPool
from app.renderer.grammars import Grammars
from tests.support import WEATHER, pipeline, tool, tool_with
from tests.unit.engine.matching import backend, in_mask, matcher
from tests.unit.kimi.test_grammar import BOMB

PLAIN = [WEATHER]
SLOW = [tool(f"f{i}", {"a": BOMB}) for i in range(4)]


def demands(tools, **fields):
    return Demands(State.REASONING, [Tool(t, f"tools[{i}]") for i, t in enumerate(tools)], **fields)


def with_grammars(scenario, **pool_options):
    async def run():
        kimi = pipeline("k2.5")
        grammars = Grammars(kimi.settings, kimi.vocabulary, 8 << 20)
        grammars.builders = BuilderPool(**pool_options)
        try:
            async with asyncio.timeout(120):
                await scenario(grammars)
        finally:
            await grammars.builders.close()

    asyncio.run(run())


def builders():
    children = psutil.Process().children()
    return [
        c for c in children if c.status() != "zombie" and "grammar_builders" in str(c.cmdline())
    ]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_a_child_process_builds_the_same_grammar_and_reports_the_same_refusal():
    async def scenario(grammars):
        expected = grammars.get(demands(PLAIN), "b")
        assert await grammars.get_async(demands(PLAIN), "a") == (expected, False)
        assert await grammars.get_async(demands(PLAIN), "a") == (expected, True)
        impossible = [tool("odd", {"a": False}, ["a"])]
        with pytest.raises(ApiError, match=r"tools\[0\].*'odd'"):
            await grammars.get_async(demands(impossible, must_call=True), "")

    with_grammars(scenario)


def test_a_build_is_shared_and_stops_when_its_last_request_goes_away():
    async def scenario(grammars):
        first, second = (asyncio.create_task(grammars.get_async(demands(SLOW), "")) for _ in "12")
        await until(builders)
        [builder] = builders()
        builder.suspend()  # a build that would never end

        assert "city" in (await grammars.get_async(demands(PLAIN), "")).grammar
        first.cancel()
        await asyncio.wait([first])
        assert builder.is_running() and not second.done()
        second.cancel()
        await until(lambda: not builder.is_running())

    with_grammars(scenario)


def test_a_build_has_a_time_limit():
    async def scenario(grammars):
        with pytest.raises(ApiError, match=r"over 0\.2 s of CPU time") as refusal:
            await grammars.get_async(demands(SLOW), "")
        assert refusal.value.status == 400
        assert "city" in (await grammars.get_async(demands(PLAIN), "")).grammar

    with_grammars(scenario, cpu_seconds=0.2)


def test_a_grammar_that_would_overflow_the_cores_stack_is_refused():
    links = {str(i): {"type": "array", "items": {"$ref": f"#/d/{i + 1}"}} for i in range(5_000)}
    deep = tool_with({"properties": {"a": {"$ref": "#/d/0"}}, "d": links})

    async def scenario(grammars):
        with pytest.raises(ApiError, match="nested too deeply"):
            await grammars.get_async(demands([deep]), "")

    with_grammars(scenario)


def test_past_a_limit_of_llguidance_the_turn_goes_on(monkeypatch):
    request = {"tools": [tool("f", {"a": {"type": "string", "maxLength": 3_001}})]}
    ids = pipeline("k2.5").turn_ids("f", '{"a": "' + "word " * 600 + '"}')
    with monkeypatch.context() as patch:
        patch.setattr(grammar_backend, "LIMITS", LLParserLimits(max_lexer_states=2_000))
        failing = matcher("k2.5", request)
    for gives_up in (True, False):
        grammar, masks = failing if gives_up else matcher("k2.5", request), []
        for token in ids:
            masks.append(grammar.mask())
            assert in_mask(masks[-1], token) and grammar.accept_tokens("", [token])
        assert (backend("k2.5").everything in masks) == gives_up


@pytest.mark.parametrize(("seconds_per_mask", "steps_per_token"), [(0.0004, 1), (0.002, 4)])
def test_a_request_with_slow_masks_sits_out_steps(monkeypatch, seconds_per_mask, steps_per_token):
    clock = itertools.count(step=seconds_per_mask)
    monkeypatch.setattr(matcher_module, "perf_counter", lambda: next(clock))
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
