"""Requests of the kinds that agents and benchmarks send, on real Ray and vLLM."""

import json

import pytest

from tests.agent_requests import exchange, file_part, pdf, request_in
from tests.e2e.client import post, scripted, sdk
from tests.support import HELLO, pipeline


def test_a_custom_tool_in_a_namespace_with_reasoning_that_comes_back(server):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]
    fields = {"model": "kimi", "tools": [*tools, {"type": "web_search"}], "store": False}
    ids = pipeline("k2.6").turn_ids("files__patch", json.dumps({"input": "-a\n+b"}), "Hm. " * 40)
    script = {"replay": {"token_ids": ids}}
    with sdk(server).responses.create(
        input=HELLO, stream=True, extra_body=script, **fields
    ) as events:
        first = list(events)[-1].response
    reasoning, call = first.output
    assert (call.namespace, call.name, call.input) == ("files", "patch", "-a\n+b")

    items = [
        {"type": "reasoning", "encrypted_content": reasoning.encrypted_content},
        call.model_dump(exclude_none=True),
        {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"},
    ]
    usage = sdk(server).responses.create(input=[*HELLO, *items], **fields).usage
    assert usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 65


def test_a_pdf_in_a_tool_result_reaches_the_prompt(server):
    def tokens(text):
        result = exchange("messages", "a", [file_part("messages", pdf(text))])
        request = request_in("messages", *HELLO, *result, max_tokens=1)
        usage = post(server, request, "/v1/messages").json()["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"]

    assert tokens("one" + " word" * 20) - tokens("one") == 20


def test_vllm_ends_a_turn_that_repeats_itself(server):
    detection = {"max_pattern_size": 8, "min_count": 10}
    request = scripted(pipeline("k2.6").ids(" round and" * 200), repetition_detection=detection)
    reply = post(server, request).json()
    choice = reply["choices"][0]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("length", "repetition_detected")
    assert reply["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize(
    ("path", "prompt"),
    [("/v1/completions", {"prompt": "Hi"}), ("/v1/chat/completions", {"messages": HELLO})],
)
def test_ignore_eos_and_min_tokens_go_past_the_end_of_the_turn(server, path, prompt):
    kimi = pipeline("k2.6")
    request = prompt | {"replay": {"token_ids": [*kimi.ids("Yes"), kimi.stop]}, "max_tokens": 12}

    def tokens(**fields):
        return post(server, request | fields, path).json()["usage"]["completion_tokens"]

    assert (tokens(), tokens(ignore_eos=True)) == (2, 12)
    assert tokens(min_tokens=6) > 6


def test_a_streamed_completion_and_a_scored_prompt(server):
    kimi, completions = pipeline("k2.6"), sdk(server).completions
    fields = {
        "model": "kimi",
        "extra_body": {"replay": {"token_ids": kimi.ids(" three four five")}},
    }
    *chunks, last = completions.create(
        prompt="one two",
        max_tokens=2,
        stream=True,
        stream_options={"include_usage": True},
        **fields,
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == " three four"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (2, 2)

    scored = completions.create(
        prompt=[kimi.ids("one two")], max_tokens=1, echo=True, logprobs=1, **fields
    )
    logprobs = scored.choices[0].logprobs
    assert logprobs.tokens == ["one", " two", " three"]
    assert logprobs.token_logprobs[0] is None and max(logprobs.token_logprobs[1:]) <= 0
