"""Trace files, the generator, and the traffic that is made of them."""

import itertools
import statistics
from random import Random

import pytest

from app.protocol.errors import ConfigError
from app.sizing.traces import BUILT_IN, StartingPoints, Trace, TraceTurn, load_traces
from app.sizing.traffic import StepKind, Traffic

LINE = '{"id": "a", "shared": 2000, "turns": [[3000, 0, 50, 0, 1], [3500, 2944, 60, 7.5, 0]]}'


def test_a_file_with_a_bom_and_crlf_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "traces.jsonl"
    path.write_bytes(f"\ufeff{LINE}\r\n\r\n{LINE}".encode())
    turns = [TraceTurn(3000, 0, 50, 0, True), TraceTurn(3500, 2944, 60, 7.5, False)]
    assert load_traces(str(path)) == [Trace(2000, turns)] * 2


@pytest.mark.parametrize("turn", ["[3000.0, 0.0, 50.0, 7.5, 1.0]", "[3000, 0, 50, 7.5, true]"])
def test_a_turn_can_be_an_array_of_floats_or_end_in_a_boolean(tmp_path, turn):
    path = tmp_path / "traces.jsonl"
    path.write_text(f'{{"shared": 2000, "turns": [{turn}]}}')
    assert load_traces(str(path)) == [Trace(2000, [TraceTurn(3000, 0, 50, 7.5, True)])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no conversations"),
        (f"{LINE}\n{LINE[:-1]}", "line 2"),
        (LINE.replace("3500", "-1"), r"line 1: .*turns\[1\]\[0\]"),
        (LINE.replace("0, 1]", "0, 2]"), r"line 1: .*turns\[0\]\[4\]"),
        ('{"shared": 1, "turns": []}', "line 1: .*length >= 1"),
        ('{"turns": [[1, 0, 1, 0, 0]]}', "line 1: .*shared"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_of_the_fault(tmp_path, text, message):
    (tmp_path / "traces.jsonl").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_traces(str(tmp_path / "traces.jsonl"))


def test_generated_traces_have_the_statistics_of_the_recorded_ones():
    turns = [turn for trace in load_traces(BUILT_IN) for turn in trace.turns]
    prompts = [turn.prompt_tokens for turn in turns]
    assert statistics.median(prompts) == pytest.approx(99_000, rel=0.1)
    assert statistics.mean(prompts) == pytest.approx(102_000, rel=0.1)
    assert sum(t.repeated_tokens for t in turns) / sum(prompts) == pytest.approx(0.965, abs=0.01)
    assert statistics.mean(t.output_tokens for t in turns) == pytest.approx(434, rel=0.1)
    assert statistics.mean(min(60, t.pause_s) for t in turns) == pytest.approx(21.3, rel=0.1)
    assert max(turn.prompt_tokens + turn.output_tokens for turn in turns) <= 262_000


@pytest.mark.parametrize("seed", range(5))
def test_the_first_eight_agents_are_a_fair_sample_of_prompt_sizes(seed):
    trace = Trace(0, [TraceTurn(size, 0, 1, 0, True) for size in range(1_000)])
    points = StartingPoints([trace], Random(seed))
    assert statistics.mean(points.next()[1] for _ in range(8)) == pytest.approx(500, abs=80)


def steps(seed, mixed, count=3_000):
    traffic = Traffic(load_traces(BUILT_IN)[:20], seed, max_pause_s=60, mixed=mixed)
    return list(itertools.islice(traffic.new_agent(), count))


def test_a_seed_repeats_an_agents_steps():
    assert steps("a", mixed=True) == steps("a", mixed=True) != steps("b", mixed=True)
    assert max(step.turn.pause_s for step in steps("a", mixed=False)) == 60


def test_mixed_traffic_adds_each_kind_of_branch_to_the_same_turns():
    mixed = steps("a", mixed=True)
    turns = [step for step in mixed if step.kind is StepKind.TURN]
    assert turns == steps("a", mixed=False, count=len(turns))
    assert {step.kind for step in mixed} == set(StepKind) - {StepKind.ONE_SHOT}
    for before, step, after in zip(mixed, mixed[1:], mixed[2:], strict=False):
        if step.kind is StepKind.COMPACTION:
            assert step.turn.repeated_tokens > 0.99 * before.turn.prompt_tokens
            assert after.turn.prompt_tokens < 0.6 * before.turn.prompt_tokens
        if step.kind is StepKind.SUBAGENT:
            assert step.session == after.session
            assert step.turn.ends_in_call == (after.kind is StepKind.SUBAGENT)
