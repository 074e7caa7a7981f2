"""`kimi-serve size`, and what its simulation shows of admission."""

import json
import sys
from dataclasses import replace

import pytest

from app.cli.main import main
from app.cli.size.curve import Curve
from app.cli.size.simulation import Simulation, Workload
from app.cli.size.specs import as_vllm_serve, cluster_spec
from app.config.document import load_config
from app.sizing.service import summarize
from app.sizing.traces import BUILT_IN, Trace, TraceTurn, load_traces
from app.sizing.traffic import StepKind


def gpus_only(config="kimi", **changes):
    spec = cluster_spec(load_config(config).settings, "H200")
    return replace(spec, engine=replace(spec.engine, host_tokens=0, **changes))


@pytest.fixture
def size(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["kimi-serve", "size", *options])
        return main(), *capsys.readouterr()

    return run


def test_a_lone_agent_gets_the_step_time_models_speed():
    spec = gpus_only()
    turns = [TraceTurn(51_200 + n, 51_200, 501, 5, True) for n in range(1, 400)]
    service = Simulation(spec, Workload([Trace(0, turns)], window_s=600), agents=1).run()
    model = spec.engine.step_time
    assert service.tokens_per_s_p50 == pytest.approx(1 / model.decode_seconds(1, 51_650), rel=0.01)
    turn_s = 5 + model.prefill_seconds(51_400, 51_200) + 500 / service.tokens_per_s_p50
    assert service.turns_per_minute == pytest.approx(60 / turn_s, rel=0.03)


@pytest.mark.parametrize("engines", [1, pytest.param(3, marks=pytest.mark.soak)])
def test_at_twice_the_sessions_that_fit_only_new_ones_wait(engines):
    """The cache is a quarter of the real one, so that the run is short."""
    spec = replace(gpus_only(gpu_tokens=1_430_000), gangs=engines)
    workload = Workload(load_traces(BUILT_IN), mixed=True, window_s=1_800)
    run = Simulation(spec, workload, agents=20 * engines)
    service = run.run()
    refused = {(r.is_new_session, r.record.kind) for r in run.requests if r.record.retries}
    assert refused == {(True, StepKind.TURN)}
    assert service.hit_rate > 0.9
    if engines == 1:
        peer = Simulation(as_vllm_serve(spec), workload, agents=20).run()
        assert peer.hit_rate < 0.75 and peer.turns_per_minute < service.turns_per_minute


def test_the_search_finds_the_last_number_that_is_served():
    empty = summarize([], agents=0, start=0, end=1)
    curve = Curve(lambda agents: replace(empty, agents=agents, tokens_per_s_p50=1_000 / agents))
    assert [curve.most_agents(speed) for speed in (50, 30, 20, 2_000)] == [20, 33, 50, 0]


def test_the_json_is_exact_for_a_seed_and_turns_people_into_nodes(size):
    options = ["kimi", "--agents=1", "--people=10", "--max-pause-s=30", "--json"]
    first, again, other = (size(*options, f"--seed={seed}")[1] for seed in (1, 1, 2))
    assert first == again != other
    results = json.loads(first)
    assert (results["agents_served"], results["nodes"], results["max_pause_s"]) == (1, 10, 30)
    wanted = {"agents", "turns_per_minute", "tokens_per_s_p50", "first_token_p90_s"}
    assert wanted <= results["points"][0].keys()


@pytest.mark.parametrize("config", ["kimi-split", "kimi-gang", "kimi-k3", "kimi-nvfp4"])
def test_each_kind_of_layout_serves_one_agent(size, config):
    status, output, _ = size(config, "--agents=1")
    assert status == 0 and " 0  yes" in output and "modelled, not measured" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["kimi", "--gpu=H100"], "no speed is known for int4 weights on 'H100'"),
        (["kimi-k2-instruct"], "no speed is known for fp8"),
        (["kimi-k3", "--gpu=B200"], "the weights do not fit"),
        (["kimi", "--traces=absent.jsonl"], "cannot read the trace file"),
        (["kimi", "--max-pause-s=nan"], "must be between"),
        (["kimi", "--cache-tokens=1000"], "fits in no cache"),
        (["kimi-gang", "--vllm-serve"], "neither a gang nor a split"),
    ],
)
def test_what_cannot_be_sized_is_refused(size, options, message):
    status, _, errors = size(*options)
    assert status == 2 and message in errors
