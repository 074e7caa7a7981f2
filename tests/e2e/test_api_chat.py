"""Chat completions over HTTP, mostly through the unmodified `openai` client."""

import json
from unittest.mock import ANY

import openai
import pytest

from tests.e2e.client import TOOLS, assert_fits, get, post, scripted, sdk
from tests.support import (
    HELLO,
    WEATHER,
    WRITE,
    calls_of,
    fold_chunks,
    image_part,
    pipeline,
    sse_events,
    tool,
)


def tool_loop(client, stream):
    messages, finishes = [{"role": "user", "content": "Fix the test."}], []
    for turn in range(4):
        request = {"model": "kimi", "messages": messages, "tools": TOOLS}
        request["tool_choice"] = "required" if turn < 3 else "none"
        if stream:
            with client.chat.completions.stream(**request) as events:
                choice = events.get_final_completion().choices[0]
        else:
            choice = client.chat.completions.create(**request).choices[0]
        finishes.append(choice.finish_reason)
        messages.append(choice.message.model_dump(exclude_none=True))
        for call in choice.message.tool_calls or ():
            assert_fits(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "done"})
    assert finishes == ["tool_calls"] * 3 + ["stop"]
    ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert len(set(ids)) == len(ids) >= 3
    return [(m.get("reasoning_content"), m["content"], calls_of({"message": m})) for m in messages]


def test_a_tool_loop_is_the_same_streamed_and_whole(server):
    whole = tool_loop(sdk(server), stream=False)
    assert tool_loop(sdk(server), stream=True) == whole
    assert whole[1][0], "the model's reasoning is returned"


def test_vllm_enforces_the_grammar_on_a_model_that_would_break_the_schema(server):
    mode = tool("set_mode", {"mode": {"enum": ["fast", "safe"]}}, ["mode"])
    ids = pipeline("k2.6").turn_ids("set_moed", '{"mode": "reckless"}')
    choice = post(server, scripted(ids, tools=[mode])).json()["choices"][0]
    ((name, arguments),) = calls_of(choice)
    assert_fits(name, arguments, [mode])


def test_a_marker_spelled_in_an_argument_is_text(server):
    arguments = json.dumps({"path": "a", "content": "<|tool_call_end|> 你好 </think>"})
    request = scripted(pipeline("k2.6").turn_ids("write_file", arguments), tools=[WRITE])
    whole = post(server, request).json()["choices"][0]
    assert calls_of(whole) == [("write_file", arguments)]
    whole["message"]["tool_calls"][0]["id"] = ANY
    assert fold_chunks(sse_events(post(server, request | {"stream": True}).content)) == whole


def test_generation_stops_after_the_one_allowed_call(server):
    kimi = pipeline("k2.6")
    ids = kimi.turn_ids("get_weather", '{"city": "Oslo"}')
    twice = ids[:-2] + kimi.call_ids("get_weather", '{"city": "Rome"}', 1)[1:] + ids[-1:]
    both = post(server, scripted(twice, tools=[WEATHER])).json()
    one = post(server, scripted(twice, tools=[WEATHER], parallel_tool_calls=False)).json()
    assert len(calls_of(both["choices"][0])) == 2
    assert calls_of(one["choices"][0]) == [("get_weather", '{"city": "Oslo"}')]
    assert one["usage"]["completion_tokens"] <= len(ids)


def test_a_budget_cuts_the_reasoning_and_leaves_the_answer(server):
    kimi = pipeline("k2.6")
    ids = [*kimi.ids("think " * 50, "</think>", "Yes."), kimi.stop]
    reply = post(server, scripted(ids, thinking_token_budget=5)).json()
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5
    assert reply["choices"][0]["message"]["content"] == "Yes."


def test_a_cut_call_finishes_with_length(server):
    ids = pipeline("k2.6").turn_ids("get_weather", '{"city": "Oslo"}')
    reply = post(server, scripted(ids, tools=[WEATHER], max_tokens=len(ids) - 5)).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens"] == len(ids) - 5


def test_choices_logprobs_and_stop_strings(server):
    kimi = pipeline("k2.6")
    reply = sdk(server).chat.completions.create(
        model="kimi", messages=HELLO, n=3, logprobs=True, top_logprobs=2, stop=[" three"],
        reasoning_effort="none",
        extra_body={"replay": {"token_ids": kimi.ids("one two three four")}},
    )  # fmt: skip
    assert [(c.index, c.message.content) for c in reply.choices] == [
        (i, "one two") for i in range(3)
    ]
    first = reply.choices[0].logprobs.content[0]
    assert (first.token, len(first.top_logprobs)) == ("one", 2)
    assert reply.usage.completion_tokens == 9


def test_usage_counts_the_prompt_and_the_cache(server):
    request = {"messages": [{"role": "user", "content": "count me " * 200}], "max_tokens": 1}
    first, second = (post(server, request).json()["usage"] for _ in range(2))
    ids = pipeline("k2.6").prompt(request).token_ids
    assert post(server, request, "/tokenize").json()["tokens"] == ids
    estimate = post(server, request, "/v1/tokenizers/estimate-token-count").json()
    assert estimate["data"]["total_tokens"] == first["prompt_tokens"] == len(ids)
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["prompt_tokens_details"]["cached_tokens"] > len(ids) - 32


def test_an_image_is_counted_and_cached_by_its_pixels(server):
    def usage(colour):
        content = [image_part(560, 280, colour), {"type": "text", "text": "What is it?"}]
        request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return post(server, request).json()["usage"]

    red, again, blue = usage("red"), usage("red"), usage("blue")
    assert red["prompt_tokens"] > 200
    assert again["cached_tokens"] > 180 > blue["cached_tokens"]


def test_the_model_is_listed_and_another_is_a_404(server):
    model = sdk(server).models.list().data[0]
    assert (model.id, model.context_length, model.supports_reasoning) == ("kimi", 262_144, True)
    with pytest.raises(openai.NotFoundError):
        sdk(server).chat.completions.create(model="other", messages=HELLO)
    assert get(server, "/nowhere").status_code == 404


def test_a_refusal_is_a_status_even_for_a_stream(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk(server).chat.completions.create(model="kimi", messages=HELLO, top_p=7, stream=True)
    assert refusal.value.param == "top_p"


def test_a_prompt_beyond_the_context_gives_both_numbers(server):
    request = {"messages": [{"role": "user", "content": " word" * 300_000}], "stream": True}
    response = post(server, request)
    error, count = response.json()["error"], len(pipeline("k2.6").prompt(request).token_ids)
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "262144" in error["message"] and str(count) in error["message"]
