"""The Messages and Responses APIs, read with their SDKs' own types and accumulators."""

import json
import re

import anthropic
import openai
import pytest
from openai.lib.streaming.responses import ResponseStreamState
from pydantic import TypeAdapter

from app.protocol.errors import ApiError
from tests.support import (
    CASES,
    HELLO,
    WEATHER,
    anthropic_tools,
    assert_expected,
    call,
    image_part,
    pipeline,
    responses_tools,
)

MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


@each_case
def test_every_case_through_messages(case):
    kimi, request = (
        pipeline(case["family"]),
        {"messages": HELLO, "tools": anthropic_tools(case["tools"])},
    )
    request["thinking"] = {"type": "adaptive" if case["thinking"] else "disabled"}
    ids = kimi.case_ids(case)
    whole = anthropic.types.Message.model_validate(kimi.whole(request, ids, "messages"))
    events = kimi.chunks(request, ids, 2, "messages")
    order = " ".join(event["type"].removeprefix("content_block_") for event in events)
    assert re.fullmatch(r"message_start( start( delta)* stop)* message_delta message_stop", order)

    texts = [""] * len(whole.content)
    for event in events:
        MESSAGE_EVENT.validate_python(event)
        if event["type"] == "content_block_delta":
            texts[event["index"]] += "".join(
                event["delta"].get(k, "") for k in ("text", "thinking", "partial_json")
            )
    blocks = list(zip(whole.content, texts, strict=True))
    joined = {
        kind: "".join(t for b, t in blocks if b.type == kind) for kind in ("thinking", "text")
    }
    calls = [(block.name, text) for block, text in blocks if block.type == "tool_use"]
    assert_expected(case, joined["thinking"], joined["text"], calls)
    reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    assert (
        whole.stop_reason
        == events[-2]["delta"]["stop_reason"]
        == reasons[case["expect"]["finish_reason"]]
    )
    for block, text in blocks:
        if block.type == "tool_use":
            assert re.fullmatch(r"[a-zA-Z0-9_-]+", block.id)
        else:
            assert getattr(block, block.type) == text
    if not any("raw" in wanted for wanted in case["expect"]["tool_calls"]):
        assert [b.input for b in whole.content if b.type == "tool_use"] == [
            json.loads(t) for _, t in calls
        ]


@each_case
def test_every_case_through_responses(case):
    kimi, request = (
        pipeline(case["family"]),
        {"input": "Hello", "tools": responses_tools(case["tools"])},
    )
    request["reasoning"] = None if case["thinking"] else {"effort": "none"}
    ids = kimi.case_ids(case)
    whole = openai.types.responses.Response.model_validate(kimi.whole(request, ids, "responses"))
    thoughts = (
        part.text for item in whole.output if item.type == "reasoning" for part in item.content
    )
    calls = [(item.name, item.arguments) for item in whole.output if item.type == "function_call"]
    assert_expected(case, "".join(thoughts), whole.output_text, calls)
    assert whole.status == ("incomplete" if case["finish"] == "length" else "completed")

    events = list(map(RESPONSE_EVENT.validate_python, kimi.chunks(request, ids, 2, "responses")))
    state = ResponseStreamState(input_tools=[], text_format=openai.omit)
    for event in events:
        state.handle_event(event)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.output == whole.output
    for index, item in enumerate(whole.output):
        deltas = (e.delta for e in events if e.type.endswith(".delta") and e.output_index == index)
        assert "".join(deltas) == (
            item.arguments if item.type == "function_call" else item.content[0].text
        )


def test_a_call_cut_by_max_tokens_still_has_an_object():
    kimi = pipeline("k2.5")
    ids = kimi.turn_ids("get_weather", '{"days": 2, "city": "Os')[:-3]
    message = kimi.whole({"messages": HELLO, "tools": anthropic_tools([WEATHER])}, ids, "messages")
    assert (message["content"][-1]["input"], message["stop_reason"]) == (
        {"days": 2, "city": "Os"},
        "max_tokens",
    )


def test_a_stop_sequence_is_named():
    kimi = pipeline("k2")
    message = kimi.whole(
        {"messages": HELLO, "stop_sequences": ["b"]}, kimi.ids("a b c"), "messages"
    )
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "b")


@pytest.mark.parametrize("family", ["k2.5", "k3"])
def test_one_conversation_gives_one_prompt_through_all_three(family):
    image = image_part(30, 30)
    url = image["image_url"]["url"]
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Here?"}, image]},
        {
            "role": "assistant",
            "reasoning_content": "Look it up.",
            "content": "Wait.",
            "tool_calls": [call("a"), call("b")],
        },
        {"role": "tool", "tool_call_id": "b", "content": "Error: no"},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    use = {"type": "tool_use", "name": "get_weather", "input": {"city": "Oslo"}}
    messages = [
        {"role": "user", "content": [
            {"type": "text", "text": "Here?", "cache_control": {"type": "ephemeral"}},
            {"type": "image",
             "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}},
        ]},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Look it up.", "signature": "s"},
            {"type": "text", "text": "Wait."}, use | {"id": "a"}, use | {"id": "b"},
        ]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
            {"type": "tool_result", "tool_use_id": "a",
             "content": [{"type": "text", "text": "Rain"}]},
        ]},
    ]  # fmt: skip
    items = [
        {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Here?"},
                {"type": "input_image", "image_url": url},
            ],
        },
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Look it up."}],
        },
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Wait."}],
        },
        *({"type": "function_call", "call_id": i} | call(i)["function"] for i in "ab"),
        {"type": "function_call_output", "call_id": "b", "output": "Error: no"},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
    ]
    requests = {
        "chat": {"messages": chat, "tools": [WEATHER]},
        "messages": {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": messages,
            "tools": anthropic_tools([WEATHER]),
            "thinking": {"type": "adaptive"},
        },
        "responses": {
            "instructions": "Be brief.",
            "input": items,
            "tools": responses_tools([WEATHER]),
        },
    }
    assert (
        len({pipeline(family).prompt(request, api).ids for api, request in requests.items()}) == 1
    )
    assert "Look it up." in pipeline(family).text(requests["chat"])


def test_client_specific_items_are_accepted():
    reference = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "grep"}],
    }
    assert "grep" in pipeline("k2.5").text(
        {"messages": [{"role": "user", "content": [reference]}]}, "messages"
    )
    items = [
        {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "files"}},
        {"type": "tool_search_output", "call_id": "a", "tools": [{"name": "grep"}]},
    ]
    prompt = pipeline("k2.5").text({"input": items}, "responses")
    assert "Return of functions.tool_search:0\nThe tool grep is available." in prompt


@pytest.mark.parametrize(
    ("api", "request_", "message"),
    [
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "odd"}]}]},
            r"messages\[0\].content\[0\].*'odd'",
        ),
        (
            "messages",
            {"messages": HELLO, "tools": [{"type": "web_search_20250305"}]},
            "hosted tool",
        ),
        ("responses", {"input": [{"type": "odd"}]}, r"input\[0\].*'odd'"),
        ("responses", {"input": "x", "previous_response_id": "resp_1"}, "not available here"),
        ("responses", {"input": "x", "tools": [{"type": "web_search"}]}, "hosted"),
    ],
)
def test_under_strict_api_a_refusal_names_the_type_and_the_place(api, request_, message):
    with pytest.raises(ApiError, match=message):
        pipeline("k2.5", strict_api=True).job(request_, api)
