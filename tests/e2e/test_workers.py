"""The small model, which runs on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from loadtest.harness.servers import shipped_config
from tests.e2e.client import assert_fits, post
from tests.support import (
    HELLO,
    WEATHER,
    call,
    calls_of,
    fold_chunks,
    small_model_folder,
    sse_events,
    tool,
)


@pytest.fixture
def small(launcher):
    config = shipped_config("local")
    folder = small_model_folder("generation_config.json", "model.safetensors")
    config["applications"][0]["args"]["model"] = folder
    return launcher.shared("local", config, {"HF_HUB_OFFLINE": "1"})


def ask(server, text, **fields):
    request = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 24}
    return post(server, request | fields).json()["choices"][0]["message"]["content"]


def test_the_small_model_answers_alike_alone_and_in_a_batch(small):
    questions = ["What is the capital of France?", "What colour is the sky?", "Name a fruit."]
    alone = [ask(small, question) for question in questions]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda question: ask(small, question), questions)) == alone
    assert "Paris" in alone[0]
    assert "NOT Kimi" in small.replica_logs("Engine")
    assert "The model is ready" in small.log()


def test_a_seed_fixes_the_sample(small):
    first, again, other = (ask(small, "Write a poem.", temperature=1, seed=s) for s in (1, 1, 2))
    assert first == again != other


def test_the_grammar_gets_a_valid_call_from_a_model_that_never_saw_one(small):
    properties = {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["C", "F"]}}
    weather = tool("get_weather", properties, ["city", "unit"])
    request = {"messages": [{"role": "user", "content": "Weather in Paris?"}], "tools": [weather]}
    request |= {"tool_choice": "required", "parallel_tool_calls": False, "stream": True}
    for seed in range(3):
        choice = fold_chunks(sse_events(post(small, request | {"seed": seed}).content))
        assert choice["finish_reason"] == "tool_calls"
        assert_fits(*calls_of(choice)[0], [weather])


@pytest.mark.parametrize("calls", [1, 3])
def test_the_small_model_answers_after_tool_results(small, calls):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    for call_id in "abc"[:calls]:
        messages += [
            {"role": "assistant", "tool_calls": [call(call_id)]},
            {"role": "tool", "tool_call_id": call_id, "content": '{"celsius": 7, "sky": "rain"}'},
        ]
    request = {"messages": messages, "tools": [WEATHER], "max_tokens": 8}
    replies = [post(small, request | {"seed": seed}).json()["choices"][0] for seed in range(6)]
    assert all(reply["message"]["content"].strip() for reply in replies)


def test_prompt_logprobs_rank_the_true_continuation_first(small):
    def score(city):
        request = {"prompt": f"The capital of France is {city}", "echo": True, "logprobs": 1}
        choice = post(small, request | {"max_tokens": 1}, "/v1/completions").json()["choices"][0]
        return sum(choice["logprobs"]["token_logprobs"][5:-1])

    assert score("Paris") > score("Rome")


def test_only_the_replay_worker_takes_a_script(small):
    refusal = post(small, {"messages": HELLO, "replay": {"token_ids": [1]}})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "replay")
