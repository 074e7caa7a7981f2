"""The chat API's refusals, defaults and stream shape."""

import copy
import json
from array import array
from random import Random

import pytest

from app.parser.reply import Reply
from app.protocol.errors import ApiError
from app.protocol.stream import Step
from tests.support import HELLO, WEATHER, WRITE, call, image_part, pipeline, sse_events, tool

BASE = {"messages": HELLO, "tools": [WEATHER]}


def declared(role="system", **fields):
    return {"messages": [*HELLO, {"role": role, "tools": [WRITE]} | fields]}


def json_schema(**fields):
    return {"response_format": {"type": "json_schema", "json_schema": fields}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        ({"temperature": "0.5"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 10**30}, "seed"),
        ({"stream": "yes"}, "stream"),
        ({"n": 17}, "n"),
        ({"stop": ["x"] * 33}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"ignore_eos": True, "tool_choice": "required"}, "ignore_eos"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"max_tokens": 20.5}, "max_tokens"),
        ({"repetition_detection": {"max_pattern_size": 4}}, "repetition_detection"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [tool("")]}, "tools[0].function.name"),
        ({"tools": [tool(f"f{n}") for n in range(1_025)]}, "tools"),
        ({"tools": [tool("f", description="x" * 600_000)]}, "tools[0]"),
        ({"messages": HELLO * 20_001}, "messages"),
        (declared("user"), "messages[1].tools"),
        (declared(content="x"), "messages[1].tools"),
        (declared(tools={}), "messages[1].tools"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (json_schema(name="n", schema=[]), "response_format.json_schema.schema"),
        (json_schema(name="n", schema={}, strict="true"), "response_format.json_schema.strict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        pipeline("k3").job(BASE | fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert refusal.value.message.startswith(param)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "object"),
        (b'{"messages": "\xff"}', "UTF-8"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"a": ' + b"[" * 100_000, "depth limit"),
    ],
    ids=range(5),
)
def test_a_body_that_is_not_a_json_object_is_refused_with_the_cause(body, cause):
    with pytest.raises(ApiError, match=cause):
        pipeline("k2").job(body)


def test_half_a_surrogate_pair_does_not_end_a_conversation():
    request = {"messages": [{"role": "user", "content": "cut \ud83c, whole 🌤, spelled \\ud83c"}]}
    assert "cut \ufffd, whole 🌤, spelled \\ud83c" in pipeline("k2").text(request)


def test_strict_api_refuses_tools_on_a_message_on_the_k2_line():
    with pytest.raises(ApiError, match="only K3"):
        pipeline("k2.5", strict_api=True).job(declared())


def test_dynamic_tools_can_be_required():
    assert (
        "write_file"
        in pipeline("k3").job(declared() | {"tool_choice": "required"}).generation.grammar.lark
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.1},
        {"top_p": 0.9},
        {"presence_penalty": 0.5},
        {"frequency_penalty": 0.5},
        {"n": 2},
        {"chat_template_kwargs": {"other": 1}},
        {"thinking": {"effort": "medium"}},
        {"reasoning_effort": "ultra"},
        {"tools": [WEATHER, {"type": "builtin_function", "function": {"name": "$web"}}]},
        {"tools": [WEATHER, WEATHER]},
        {"max_tokens": -1},
        json_schema(schema={}),
        {"tools": [{"name": "f", "input_schema": {}}]},
        {"tool_choice": {"type": "auto"}},
        {"messages": [{"role": "tool", "tool_call_id": "gone", "content": "x"}]},
        {"messages": [{"role": "user", "content": [image_part(1, 1)] * 101}, *HELLO]},
        *({"tools": [tool(name)]} for name in ("9lives", "a.b", "x" * 129)),
    ],
)
def test_strict_api_refuses_what_moonshot_does(fields):
    assert pipeline("k3").job(BASE | fields)
    with pytest.raises(ApiError, match=next(iter(fields))):
        pipeline("k3", strict_api=True).job(BASE | fields)


def test_defaults_and_both_names_of_the_limit():
    def sampling(**fields):
        return pipeline("k3", strict_api=True).job(BASE | fields).generation.sampling

    assert (sampling().max_tokens, sampling().temperature, sampling().top_p) == (None, 1.0, 0.95)
    assert sampling(reasoning_effort="none").temperature == 0.6
    assert sampling(temperature=0, top_p=0.95, n=1, presence_penalty=0).temperature == 0
    assert sampling(max_tokens=10**40, thinking_token_budget=10**40).max_tokens == 2**31 - 1
    assert sampling(max_tokens=5).max_tokens == sampling(max_completion_tokens=5).max_tokens == 5


def test_the_shape_of_a_stream():
    kimi = pipeline("k2.5")
    raw = kimi.raw_reply(
        BASE | {"stream": True}, kimi.turn_ids("get_weather", '{"city": "Oslo"}'), 1
    )
    assert all(event.startswith(b"data: ") for event in raw.split(b"\n\n")[:-1])
    assert raw.endswith(b"data: [DONE]\n\n")
    choices = [chunk["choices"][0] for chunk in sse_events(raw)]
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}
    first, *later = (c["delta"]["tool_calls"][0] for c in choices if "tool_calls" in c["delta"])
    assert first == {"index": 0} | call(first["id"], arguments="")
    assert all(
        f.keys() == {"index", "function"} and f["function"].keys() == {"arguments"} for f in later
    )
    assert choices[-1]["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}


def test_no_line_is_long():
    kimi = pipeline("k2.5")
    ids = kimi.turn_ids("get_weather", json.dumps({"city": "\0" * 50_000}), "\0" * 100_000)
    assert max(map(len, kimi.raw_reply(BASE | {"stream": True}, ids).split(b"\n"))) < 64 << 10


def test_usage_comes_last_and_logprobs_stay_json():
    kimi = pipeline("k2.5")
    request = BASE | {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
    reply = Reply(kimi.replying, kimi.job(request).reply)
    reply.open(prompt_tokens=40)
    reply.note_cached(32)
    chunks = sse_events(reply.feed(Step(0, 0, [5], "length", [([5], [float("nan")])])))
    assert chunks[-3]["choices"][0]["logprobs"]["content"][0]["logprob"] == -9999
    assert chunks[-1]["choices"] == []
    assert (
        chunks[-1]["usage"]["cached_tokens"]
        == chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        == 32
    )


SCHEMA = {
    "type": "object",
    "properties": {
        "a": {
            "type": ["string", "null"],
            "pattern": "^a+$",
            "minLength": 1,
            "default": "a",
            "description": "d",
        },
        "b": {
            "anyOf": [{"$ref": "#/$defs/n"}, {"enum": [1, "x"]}],
            "allOf": [{}],
            "oneOf": [{"const": 1}],
        },
        "c": {
            "type": "array",
            "items": {"type": "number", "minimum": 0, "exclusiveMaximum": 5},
            "maxItems": 3,
        },
    },
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"n": {"type": "object", "minProperties": 1}},
}
URL = image_part(2, 2)["image_url"]["url"]
SAMPLES = {
    "chat": {
        "messages": [
            {
                "role": "user",
                "name": "n",
                "content": [{"type": "text", "text": "Hi"}, image_part(2, 2)],
            },
            {
                "role": "assistant",
                "reasoning_content": "r",
                "tool_calls": [call("a")],
                "partial": False,
            },
            {"role": "tool", "tool_call_id": "a", "content": "x"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        **json_schema(name="n", schema=SCHEMA),
        **{
            "tool_choice": "required",
            "thinking_token_budget": 9,
            "seed": 1,
            "stop": ["x"],
            "max_tokens": 9,
        },
        **{"top_k": 5, "temperature": 1, "logit_bias": {"5": 1}, "n": 1, "prompt_cache_key": "k"},
    },
    "messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image", "source": {"type": "base64", "data": URL.split(",")[1]}}
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "r"},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [{"type": "text", "text": "x"}],
                    }
                ],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        **{
            "tool_choice": {"type": "tool", "name": "f"},
            "thinking": {"type": "enabled", "budget_tokens": 9},
        },
    },
    "responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": URL}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "r"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "x"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        **{
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "reasoning": {"effort": "low"},
        },
    },
}
SAMPLES["completions"] = {
    "prompt": [[1, 2]],
    "echo": True,
    "stop": ["x"],
    "min_tokens": 1,
    "priority": 0,
}
CUSTOM = {"type": "custom", "name": "c", "format": {"syntax": "lark", "definition": "d"}}
TEXT_FILE = {"filename": "f", "file_data": "data:text/plain;base64,YQ=="}
SAMPLES["chat"]["tools"] += [
    {"type": "custom", "custom": CUSTOM},
    {"name": "g", "input_schema": {}},
]
SAMPLES["chat"]["messages"][0]["content"].append({"type": "file", "file": TEXT_FILE})
SAMPLES["messages"]["tools"] += [
    {"type": "computer_20250124", "name": "computer", "display_width_px": 9},
    {"name": "g", "input_schema": {}, "defer_loading": True},
]
SAMPLES["messages"]["messages"][2]["content"] += [
    {"type": "tool_reference", "tool_name": "g"},
    {"type": "tool_addition", "tool": {"definition": {"name": "h", "input_schema": {}}}},
    {"type": "document", "source": {"type": "content", "content": "c"}},
    {"type": "search_result", "title": "t", "content": [{"type": "text", "text": "x"}]},
]
SAMPLES["messages"]["context_management"] = {
    "edits": [{"type": "clear_thinking", "keep": {"value": 2}}]
}
SAMPLES["responses"]["tools"] += [
    {"type": "namespace", "name": "n", "description": "d", "tools": [CUSTOM]},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    {"type": "shell", "environment": {"type": "local"}},
]
SAMPLES["responses"]["input"] += [
    {"type": "reasoning", "encrypted_content": "kimi1.YQ=="},
    {"type": "custom_tool_call", "call_id": "b", "namespace": "n", "name": "c", "input": "x"},
    {"type": "local_shell_call", "call_id": "c", "action": {"type": "exec"}},
    {"type": "tool_search_output", "call_id": "b", "tools": [{"name": "g"}]},
    {"type": "additional_tools", "tools": [CUSTOM]},
    {"type": "agent_message", "content": [{"type": "input_file"} | TEXT_FILE]},
]
SAMPLES["responses"]["tool_choice"] = {
    "type": "allowed_tools",
    "mode": "required",
    "tools": [
        {"type": "namespace", "name": "n"},
        {"type": "function", "name": "g"},
        {"type": "shell"},
    ],
}
ODD_VALUES = [
    None, True, False, 0, -1, 2**64, 10**400, 1e308, 1e-320, 0.5, "", "#", "\ud800", "\0", "(",
    "object", "x" * 3_000, [], [[]], [None], ["a", "a"], [{}], {}, {"type": []},
    {"type": {}}, {"$ref": "#"}, {"": {"": ""}},
]  # fmt: skip


def mutated(rng, api):
    request = json.loads(json.dumps(SAMPLES[api]))
    for _ in range(rng.randint(1, 3)):
        places, pending = [], [request]
        while pending:
            node = pending.pop()
            for key in list(node) if isinstance(node, dict) else range(len(node)):
                places.append((node, key))
                pending += [node[key]] if isinstance(node[key], dict | list) else []
        node, key = rng.choice(places)
        node[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return request


@pytest.mark.parametrize("api", SAMPLES)
@pytest.mark.parametrize("family", ["k2.5", "k3"])
def test_no_mutation_of_a_request_gives_anything_but_a_reply_or_a_400(api, family):
    rng, kimi, served = Random(api + family), pipeline(family, worker="replay"), 0
    for _ in range(400):
        try:
            job = kimi.job(mutated(rng, api), api)
        except ApiError as refusal:
            assert refusal.status == 400
        else:
            script = array("i", job.generation.choices[0].worker_args["script"]).tolist()
            served += bool(Reply(kimi.replying, job.reply).feed(Step(0, 0, script, "stop")))
    assert served > 25
