"""The parser's promises, and the model's mistakes that the cases do not cover."""

import json
from random import Random

import partial_json_parser
import pytest

from tests.support import (
    CASES,
    HELLO,
    WEATHER,
    WRITE,
    anthropic_tools,
    call,
    calls_of,
    case_request,
    fold_chunks,
    pipeline,
    responses_tools,
    seeds,
    tool,
)

PLAIN = {"messages": HELLO, "thinking": {"type": "disabled"}, "tools": [WEATHER, WRITE]}
OPEN = ("<|tool_calls_section_begin|>", "<|tool_call_begin|>")
ARGUMENTS, END = "<|tool_call_argument_begin|>", "<|im_end|>"


def k2_choice(*parts, **fields):
    kimi = pipeline("k2.5")
    whole = kimi.choice(PLAIN | fields, kimi.ids(*parts))
    assert fold_chunks(kimi.chunks(PLAIN | fields, kimi.ids(*parts))) == whole
    return whole


@pytest.mark.parametrize("family", ["k2", "k2-thinking", "k2.5", "k3"])
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_any_split_of_any_tokens_gives_one_reply_and_no_marker(family, seed):
    rng, kimi = Random(seed), pipeline(family)
    cases = [
        c for c in CASES if (c["family"] == "k3") == (family == "k3") and "long" not in c["name"]
    ]
    cases = [case for case in cases if "quoted" not in case["name"]]
    control = [
        i
        for i in kimi.vocabulary.control.values()
        if i not in kimi.vocabulary.stop_ids(kimi.family.format)
    ]
    for _ in range(150):
        case = rng.choice(cases)
        ids = kimi.case_ids(case)
        for _ in range(rng.randint(0, 6)):
            place, other = rng.randint(0, len(ids)), kimi.case_ids(rng.choice(cases))
            start = rng.randrange(len(other))
            patch = rng.choice(
                [[], [rng.choice(control)], [rng.randrange(163_840)], other[start : start + 6]]
            )
            ids[place : place + rng.randint(0, 3)] = patch
        request = {"messages": HELLO, "tools": case["tools"]}
        request |= rng.choice(
            [
                {},
                {},
                {"stop": ["the", "e "]},
                {"parallel_tool_calls": False},
                {"tool_choice": "none"},
            ]
        )
        whole = kimi.whole(request, ids)
        for step in (1, rng.randint(2, 9)):
            chunks = kimi.chunks(request, ids, step)
            assert fold_chunks(chunks) == whole["choices"][0]
            assert chunks[-1]["usage"] == whole["usage"]
        assert not any(name in json.dumps(whole) for name in kimi.vocabulary.control)
        assert_other_apis_agree(kimi, case["tools"], ids)


def assert_other_apis_agree(kimi, tools, ids):
    choice = kimi.choice({"messages": HELLO, "tools": tools}, ids)
    message = choice["message"]
    expected = (message.get("reasoning_content", ""), message["content"], calls_of(choice))

    request = {"messages": HELLO, "tools": anthropic_tools(tools), "thinking": {"type": "adaptive"}}
    assert fold_messages(kimi.chunks(request, ids, 3, "messages")) == expected
    request = {"input": HELLO, "tools": responses_tools(tools)}
    assert fold_responses(kimi.chunks(request, ids, 3, "responses")) == expected


def fold_messages(events):
    texts, calls = {"thinking": "", "text": ""}, []
    for event in events:
        block, delta = event.get("content_block", {}), event.get("delta", {})
        if block.get("type") == "tool_use":
            calls.append((block["name"], ""))
        elif "partial_json" in delta:
            calls[-1] = (calls[-1][0], calls[-1][1] + delta["partial_json"])
        texts = {key: text + delta.get(key, "") for key, text in texts.items()}
    return texts["thinking"], texts["text"], calls


def fold_responses(events):
    def joined(kind, **match):
        deltas = (e for e in events if e["type"] == f"response.{kind}.delta")
        return "".join(e["delta"] for e in deltas if match.items() <= e.items())

    calls = [
        (item["name"], joined("function_call_arguments", item_id=item["id"]))
        for item in events[-1]["response"]["output"]
        if item["type"] == "function_call"
    ]
    return joined("reasoning_text"), joined("output_text"), calls


def is_start_of(part, whole):
    if isinstance(part, dict):
        return all(is_start_of(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return all(map(is_start_of, part, whole))
    return type(part) is type(whole) and json.dumps(whole).startswith(json.dumps(part).rstrip('"'))


@pytest.mark.parametrize(
    "case",
    [
        c
        for c in CASES
        if any("arguments" in call for call in c["expect"]["tool_calls"][:1])
        and "long" not in c["name"]
    ],
    ids=lambda case: case["name"],
)
def test_every_prefix_of_the_arguments_reads_as_a_start_of_the_final_value(case):
    kimi = pipeline(case["family"])
    chunks = kimi.chunks(case_request(case), kimi.case_ids(case))
    allowed = partial_json_parser.Allow.STR | partial_json_parser.Allow.COLLECTION
    for end in range(len(chunks)):
        for _, arguments in calls_of(fold_chunks(chunks[: end + 1]))[:1]:
            so_far = partial_json_parser.loads(arguments or "{", allowed)
            assert is_start_of(so_far, case["expect"]["tool_calls"][0]["arguments"])


@pytest.mark.parametrize("family", ["k2.5", "k3"])
@pytest.mark.parametrize("value", ["word " * 200, ["word"] * 200, {"k": "word " * 200}])
def test_long_values_stream_as_they_are_written(family, value):
    kimi = pipeline(family)
    chunks = kimi.chunks(
        {"messages": HELLO, "tools": [tool("f", {"a": {}})]},
        kimi.turn_ids("f", json.dumps({"a": value})),
    )
    deltas = (chunk["choices"][0]["delta"] for chunk in chunks)
    assert (
        max(len(f["function"]["arguments"]) for d in deltas for f in d.get("tool_calls", ())) < 20
    )


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "integer"}, '"-12"', "-12"),
        ({"type": "integer"}, '"3.0"', "3"),
        ({"type": "integer"}, '"007"', '"007"'),
        ({"type": "integer"}, '"12345678901234567890123"', "12345678901234567890123"),
        ({"type": "number"}, '"1e999"', '"1e999"'),
        ({"type": "number"}, '"NaN"', '"NaN"'),
        ({"type": "boolean"}, '"1"', '"1"'),
        ({"type": ["integer", "null"]}, '"null"', "null"),
        ({"type": ["integer", "string"]}, '"5"', '"5"'),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "integer"}]}, '"5"', "5"),
        ({"enum": [1, 2]}, '"2"', "2"),
        ({"type": "string"}, "1.50", '"1.50"'),
        ({}, '"5"', '"5"'),
        ({"allOf": [{"$ref": "#/properties/b"}]}, '"5"', "5"),
        ({"$ref": "#"}, '{"a": {"b": "5"}}', '{"a": {"b": 5}}'),
        ({"$ref": "#/properties/a"}, '"5"', '"5"'),
        (
            {"type": "object", "additionalProperties": {"type": "boolean"}},
            '{"k": "true"}',
            '{"k": true}',
        ),
        (
            {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
            '["1", "2"]',
            '["1", 2]',
        ),
        ({"type": "array", "items": {"type": "integer"}}, r'"[\"1\", 2]"', "[1, 2]"),
        ({"type": "array"}, '"[1, "', '"[1, "'),
    ],
)
@pytest.mark.parametrize("family", ["k2.5", "k3"])
def test_coercion_is_lossless(family, schema, written, expected):
    kimi = pipeline(family)
    request = {"messages": HELLO, "tools": [tool("f", {"a": schema, "b": {"type": "integer"}})]}
    chunks = kimi.chunks(request, kimi.turn_ids("f", f'{{"a": {written}}}'))
    assert calls_of(fold_chunks(chunks)) == [("f", f'{{"a": {expected}}}')]


def test_a_value_that_was_held_back_is_kept_when_the_turn_is_cut():
    choice = k2_choice(*OPEN, "functions.get_weather:0", ARGUMENTS, '{"days": "12')
    assert (calls_of(choice), choice["finish_reason"]) == (
        [("get_weather", '{"days": "12')],
        "length",
    )


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        (['functions.get_weather:0 {"city": "Oslo"}'], "get_weather"),
        (["functionsgetweather3", ARGUMENTS, '{"city": "Oslo"}'], "get_weather"),
        (["", ARGUMENTS, '{"city": "Oslo"}'], "get_weather"),
        (["call_9", ARGUMENTS, '{"fits": "nothing"}'], "call_9"),
    ],
)
def test_a_malformed_header_loses_no_call(parts, name):
    [(found, arguments)] = calls_of(k2_choice(*OPEN, *parts, "<|tool_call_end|>", END))
    assert found == name and parts[-1].endswith(arguments) and json.loads(arguments)


def test_k3_reads_a_json_element_and_a_value_that_is_not_its_type():
    kimi, request = pipeline("k3"), {"messages": HELLO, "tools": [WEATHER]}
    assert calls_of(kimi.choice(request, kimi.turn_ids("get_weather", "[1]"))) == [
        ("get_weather", "[1]")
    ]
    ids = kimi.turn_ids("get_weather", '{"city": 7}')
    ids[ids.index(kimi.ids("7")[0])] = kimi.ids("red")[0]
    assert calls_of(kimi.choice(request, ids)) == [("get_weather", '{"city": "red"}')]


def test_a_character_cut_in_half_is_left_out():
    kimi = pipeline("k2.5")
    assert kimi.choice(PLAIN, kimi.ids("Sun", "🌤")[:-1])["message"]["content"] == "Sun"


@pytest.mark.parametrize("family", ["k2.5", "k3"])
def test_ids_are_new_and_indexes_count_from_zero(family):
    kimi = pipeline(family, strict_api=True)
    taken = ["functions.get_weather:1", "functions.get_weather:2"]
    request = PLAIN | {
        "messages": [*HELLO, {"role": "assistant", "tool_calls": list(map(call, taken))}]
    }
    block = kimi.call_ids("get_weather", "{}", 1)
    calls = fold_chunks(kimi.chunks(request, [*block, *block, kimi.stop]))["message"]["tool_calls"]
    assert len({*taken, *(c["id"] for c in calls)}) == 4


def test_under_strict_api_the_models_own_id_is_returned():
    kimi = pipeline("k2.5", strict_api=True)
    choice = kimi.choice(PLAIN, kimi.ids(*OPEN, "functions.get_weather:41", ARGUMENTS, "{}", END))
    assert choice["message"]["tool_calls"][0]["id"] == "functions.get_weather:41"


@pytest.mark.parametrize("fields", [{"tool_choice": "none"}, {"tools": []}])
def test_a_forbidden_call_comes_out_as_text(fields):
    choice = k2_choice(*OPEN, "functions.f:0", ARGUMENTS, "{}", END, **fields)
    assert (choice["message"]["content"], calls_of(choice)) == ("functions.f:0{}", [])
    assert choice["finish_reason"] == "stop"


def test_the_turn_ends_after_the_one_allowed_call():
    one = ("functions.get_weather:0", ARGUMENTS, "{}", "<|tool_call_end|>")
    choice = k2_choice(*OPEN, *one, OPEN[1], *one, parallel_tool_calls=False)
    assert (len(calls_of(choice)), choice["finish_reason"]) == (1, "tool_calls")


def test_stop_strings_end_the_text_but_not_reasoning_or_arguments():
    kimi, request = pipeline("k2.5"), {"messages": HELLO, "tools": [WEATHER], "stop": ["Oslo is"]}
    ids = [
        *kimi.turn_ids("get_weather", '{"city": "Oslo is"}', "Oslo is")[:-1],
        *kimi.ids("Oslo, Oslo is cold"),
    ]
    message = fold_chunks(kimi.chunks(request, ids))["message"]
    assert (message["reasoning_content"], message["content"]) == ("Oslo is", "Oslo, ")
    assert message["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo is"}'
    assert k2_choice("It is Oslo", END, stop="Oslo is")["message"]["content"] == "It is Oslo"


def test_special_token_switches_change_nothing():
    parts = (*OPEN, "functions.get_weather:0", ARGUMENTS, "{}", END)
    assert k2_choice(
        *parts, skip_special_tokens=True, spaces_between_special_tokens=True
    ) == k2_choice(*parts)
