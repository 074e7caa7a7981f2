"""Trace files, the generator, and the requests that are built from them."""

import itertools
import json
import operator
import statistics
from random import Random

import pytest

from app.sizing.traces import BUILT_IN, StartingPoints, Trace, TraceError, TraceTurn, load_traces
from loadtest.agents.behaviour import TraceAgent, TracePool
from loadtest.agents.history import History
from loadtest.inputs import workload
from tests.support import pipeline

LINE = '{"id": "a", "shared": 2000, "turns": [[3000, 0, 50, 0, 1], [3500, 2944, 60, 7.5, 0]]}'
FIELDS = {"model": "kimi", "tools": workload.tools(16)}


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
    with pytest.raises(TraceError, match=message):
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


def test_rendered_prompts_have_the_sizes_and_repeated_prefixes_of_the_trace():
    turns = [
        TraceTurn(6_000, 0, 200, 0, True),
        TraceTurn(7_000, 5_952, 1_500, 0, False),
        TraceTurn(9_000, 6_976, 90, 0, True),
        *(TraceTurn(9_200 + 200 * n, 8_960 + 200 * n, 90, 0, n % 3 > 0) for n in range(30)),
        TraceTurn(10_000, 8_000, 90, 0, True),  # cut inside a message
        TraceTurn(12_000, 2_000, 90, 0, True),  # cut inside the system prompt
        TraceTurn(12_500, 11_968, 90, 0, False),
    ]
    history, previous = History(Random(0), 3_000, FIELDS), []
    for turn in turns:
        history.advance(turn)
        request = json.loads(history.body())
        prompt = pipeline("k2.6").prompt(request).token_ids
        assert len(prompt) == pytest.approx(turn.prompt_tokens, abs=8)
        repeated = len(list(itertools.takewhile(bool, map(operator.eq, previous, prompt))))
        assert repeated == pytest.approx(turn.repeated_tokens, abs=64)
        assert request["max_tokens"] == turn.output_tokens
        assert ("call a tool" in request["messages"][-1]["content"]) == turn.ends_in_call
        previous = prompt


def test_a_seed_repeats_the_sizes_and_pauses_but_not_the_text():
    traces = load_traces(BUILT_IN)[:20]

    def requests(seed):
        agent = TraceAgent(FIELDS, TracePool(traces, seed), max_pause_s=60)
        return [agent.next_request() for _ in range(150)]

    def shape(sent):
        return [(pause_s, len(body)) for pause_s, body in sent]

    first, again = requests("a"), requests("a")
    assert shape(first) == shape(again) != shape(requests("b"))
    assert first[0][1][:8_000] != again[0][1][:8_000]
    assert max(pause_s for pause_s, _ in first) == 60
    assert any(len(later) < len(body) for (_, body), (_, later) in itertools.pairwise(first))
