"""The benchmark's requests, checked in process."""

from random import Random

import pytest

from loadtest import workload
from loadtest.apis import Api, request_in
from loadtest.cpu import CpuTime
from loadtest.measure import ScriptedServer
from loadtest.scripts import write_file_script
from tests.support import pipeline


@pytest.mark.parametrize("api", [Api.MESSAGES, Api.RESPONSES])
def test_each_api_is_measured_on_the_same_prompt(api):
    model = pipeline("k2.6", worker="replay")
    script = write_file_script(model.vocabulary, 5, 20)
    chat = ScriptedServer(None, script, script_in_request=True).body(
        workload.Conversation(Random(0), 2_000), max_tokens=16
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
