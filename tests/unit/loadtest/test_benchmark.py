"""The benchmark's requests and its arithmetic, checked in process."""

from random import Random

import pytest

from app.config.settings import load_settings
from app.config.stages import Stage, stage_version
from loadtest.benchmark.apis import ApiName, request_in
from loadtest.benchmark.lineup import OUR_VARIANTS, lineups
from loadtest.benchmark.measure import ScriptedServer
from loadtest.benchmark.rounds import add_round, ratio
from loadtest.harness.cpu import CpuTime
from loadtest.harness.servers import shipped_config
from loadtest.inputs import workload
from loadtest.inputs.scripts import write_file_script
from tests.support import pipeline


@pytest.mark.parametrize("api", [ApiName.MESSAGES, ApiName.RESPONSES])
def test_each_api_is_measured_on_the_same_prompt(api):
    model = pipeline("k2.6", worker="replay")
    script = write_file_script(model.vocabulary, 5, 20)
    chat = ScriptedServer(None, script, script_in_request=True).body(
        workload.AgentConversation(Random(0), 2_000), max_tokens=16
    )
    chat["model"] = None
    body = request_in(api, chat).partition(b"\r\n\r\n")[2]
    translated, original = model.job(body, api.value).generation, model.job(chat).generation
    assert translated.prompt == original.prompt
    assert translated.sampling.max_tokens == 16


def test_a_process_that_exits_takes_no_cpu_time_off_the_others():
    names = {1: "ray::IDLE", 2: "ray::IDLE", 3: "VLLM::EngineCore"}
    used = CpuTime(names, {1: 1.5, 3: 9}) - CpuTime(names, {1: 1, 2: 5, 3: 7})
    assert (used.front_end, used.engine) == ({"ray::IDLE": 0.5}, 2)


def results_of(**servers):
    results = {}
    for name, rounds in servers.items():
        for figures in rounds:
            add_round(results.setdefault(name, {}), "streams", figures)
    return results


def cpu_ratio(**servers):
    results = results_of(**{name: [{"cpu": c} for c in cpu] for name, cpu in servers.items()})
    return ratio(results, "cpu", ("ours", "streams"), ("peer", "streams"))


def test_a_ratio_survives_a_host_that_slows_down_in_the_middle_of_a_round():
    assert cpu_ratio(peer=[10, 10, 20], ours=[15, 30, 30]) == 1.5


def test_a_server_that_ran_once_is_compared_with_the_peers_median():
    assert cpu_ratio(peer=[40, 10, 20], ours=[30]) == 1.5


def test_a_figure_is_the_median_of_its_rounds_and_so_is_each_processs_share():
    rounds = [
        {"cpu": 9, "by_process": {"Parser": 5, "ray::IDLE": 4}},
        {"cpu": 3, "by_process": {"Parser": 3}},
        {"cpu": 4, "by_process": {"Parser": 4}},
    ]
    assert results_of(ours=rounds)["ours"] == {
        "streams": {"cpu": 4, "by_process": {"Parser": 4, "ray::IDLE": 0}},
        "rounds": {"streams": rounds},
    }


def test_only_the_servers_that_were_asked_for_take_turns():
    asked = ["ours, every step", "ours", "ours, 3 drafts", "rust"]
    assert lineups(asked) == [["rust", "ours"], ["ours, 3 drafts"], ["ours, every step"]]


def test_our_variants_in_a_lineup_differ_in_what_restarts_the_renderer_alone():
    def versions(name):
        config = shipped_config("replay", **OUR_VARIANTS[name])
        settings = load_settings(config["applications"][0]["args"])
        return {stage: stage_version(stage, settings) for stage in Stage}

    pairs = [map(versions, group) for group in lineups(list(OUR_VARIANTS)) if len(group) > 1]
    restarted = [[stage for stage in Stage if one[stage] != other[stage]] for one, other in pairs]
    assert restarted == [[Stage.RENDERER]] * 2
