"""What each kind of request lets the model write."""

import json
import logging

import pytest

from app.protocol.errors import ApiError
from tests.support import CASES, HELLO, WEATHER, WRITE, case_request, pipeline, tool, tool_with
from tests.unit.matching import allows

TOOLS = {"tools": [WEATHER, WRITE]}
OSLO = '{"city": "Oslo"}'
both = pytest.mark.parametrize("family", ["k2.5", "k3"])


def answer(family, text, reasoning="Hm."):
    if family != "k3":
        return pipeline(family).ids(reasoning, "</think>", text, "<|im_end|>")
    tags = ["<|close|>", "think", "<|sep|>", "<|open|>", "response", "<|sep|>", text]
    tags += ["<|close|>", "response", "<|sep|>", "<|close|>", "message", "<|sep|>"]
    return pipeline(family).ids(reasoning, *tags, "<|end_of_msg|>")


def allows_call(family, request, arguments, name="f"):
    return allows(family, request, pipeline(family).turn_ids(name, arguments))


@pytest.mark.parametrize(
    "name",
    [
        "k2-two-calls",
        "k3-two-calls",
        "spaces-around-markers",
        "newlines-and-indented-json",
        "two-sections",
        "section-inside-reasoning",
        "markers-quoted-in-arguments",
        "k3-close-quoted-in-argument",
        "k3-every-type",
        "k3-escaped-key",
        "k3-tools-after-response",
        "k3-tools-after-think",
        "k3-tools-inside-think",
        "name-unicode",
    ],
)
def test_r19_what_kimi_writes_is_allowed(name):
    case = next(case for case in CASES if case["name"] == name)
    assert allows(case["family"], case_request(case), pipeline(case["family"]).case_ids(case))


@both
@pytest.mark.parametrize(
    ("fields", "text", "weather", "write"),
    [
        ({}, True, True, True),
        ({"tool_choice": "none"}, True, False, False),
        ({"tool_choice": "required"}, False, True, True),
        (
            {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
            False,
            True,
            False,
        ),
        ({"response_format": {"type": "json_object"}}, False, True, True),
    ],
)
def test_r19_r20_r21_tool_choice(family, fields, text, weather, write):
    request = TOOLS | fields
    assert allows(family, request, answer(family, "Any <|sep|> text")) == text
    assert allows_call(family, request, OSLO, "get_weather") == weather
    assert allows_call(family, request, '{"content": "", "path": ""}', "write_file") == write
    assert not allows_call(family, request, OSLO, "undeclared")
    assert not allows_call(family, request, '{"city": 3}', "get_weather")
    assert not allows_call(family, request, '{"days": 3}', "get_weather")


def test_r22_one_call_only():
    case = next(case for case in CASES if case["name"] == "k2-two-calls")
    request = case_request(case) | {"parallel_tool_calls": False}
    assert not allows("k2", request, pipeline("k2").case_ids(case))
    assert allows_call("k3", TOOLS | {"parallel_tool_calls": False}, OSLO, "get_weather")


@both
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_r23_response_format_constrains_the_answer_only(family, choice):
    def request(**extra):
        schema = {"name": "n", "schema": WEATHER["function"]["parameters"]} | extra
        return TOOLS | {
            "tool_choice": choice,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }

    assert allows(family, request(), answer(family, OSLO, "Not JSON at all."))
    for bad in ("", '{"other": 1}', '{\n"city": "Oslo"}', f"```json\n{OSLO}```"):
        assert not allows(family, request(), answer(family, bad))
    assert allows(family, request(strict=False), answer(family, '{"other": 1}'))


@both
def test_r27_the_budget_ends_the_reasoning_and_leaves_the_answer(family):
    request = {"thinking_token_budget": 5}
    assert allows(family, request, answer(family, "long " * 50, " a" * 5))
    assert not allows(family, request, answer(family, "short", " a" * 6))


@both
def test_a_control_token_cannot_enter_a_string_nor_whitespace_run_on(family):
    kimi, request = pipeline(family), {"tools": [tool("f", {"a": {"type": "array"}})]}
    ids = kimi.turn_ids("f", '{"a": ["red"]}')
    assert allows(family, request, ids)
    for token in kimi.vocabulary.control.values():
        assert not allows(family, request, [token if i == kimi.ids("red")[0] else i for i in ids])
    assert not allows_call(family, request, '{"a": [' + " " * 100 + "]}")


NODE = {"type": "object", "properties": {"n": {"type": "integer"}}}


@both
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$ref": "#/definitions/node", "required": ["n"]}, {"n": 1}, {}),
        ({"$ref": "#/properties/b"}, True, 1),
        ({"$ref": "#"}, {"a": {"b": True}}, {"b": 1}),
        ({"type": "string", "anyOf": [{"enum": ["x", 1]}, {"maxLength": 0}]}, "x", 1),
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, 1, None),
        ({"allOf": [NODE, {"if": {}, "required": ["n"]}]}, {"n": 1}, {"n": "1"}),
        ({"type": "array", "items": [{"type": "integer"}, {"type": "null"}]}, [1, None], [None]),
        (NODE | {"additionalProperties": {"type": "string"}}, {"né": "x", "n": 1}, {"n": "x"}),
        ({"type": "array", "uniqueItems": True, "items": {"type": "integer"}}, [1, 1], ["x"]),
        ({"type": "string", "pattern": "(?=a)", "maxLength": 2}, "zz", "zzz"),
        ({"type": "string", "minLength": 2, "maxLength": 2}, "🌤\n", "🌤"),
        ({"type": "string", "maxLength": 40}, "x" * 40, "x" * 41),
    ],
)
def test_r13_r14_r16_schemas(family, schema, good, bad):
    root = {"properties": {"a": schema, "b": {"type": "boolean"}}, "definitions": {"node": NODE}}
    request = {"tools": [tool_with(root)]}
    assert allows_call(family, request, json.dumps({"a": good}, ensure_ascii=False))
    assert not allows_call(family, request, json.dumps({"a": bad}, ensure_ascii=False))


@both
@pytest.mark.parametrize(
    "reference", ["#/$defs/gone", "https://example.com/s.json", "#/properties/a"]
)
def test_r13_a_reference_that_leads_nowhere_is_left_free(family, reference):
    request = {"tools": [tool("f", {"a": {"$ref": reference}}, strict=True)]}
    assert allows_call(family, request, '{"a": [1, "x"]}')


@both
def test_r15_r17_odd_names_many_tools_and_no_parameters(family):
    names = ["9-lives.v2", 'a "b" & c', *(f"t{i}" for i in range(200))]
    request = {"tools": [{"type": "function", "function": {"name": name}} for name in names]}
    assert all(allows_call(family, request, "{}", name) for name in (*names[:2], "t199"))


@both
def test_many_required_keys_may_come_in_the_likely_orders(family):
    keys = list("qwertyuiop")
    request = {"tools": [tool("f", {key: {"type": "null"} for key in [*keys, "z"]}, keys)]}
    for order, allowed in ((keys, True), (["z", *sorted(keys)], True), (keys[1:], False)):
        assert allows_call(family, request, json.dumps(dict.fromkeys(order))) == allowed


BOMB = {"allOf": [{"anyOf": [{"minimum": i}, {"maximum": -i}]} for i in range(40)]}


@pytest.mark.parametrize(
    ("schema", "refused_if_forced"),
    [
        ({"type": "integer", "multipleOf": 3}, False),
        ({"type": "string", "pattern": "((a{900}){900}){900}"}, False),
        ({"type": "integer", "minimum": 2, "maximum": 1}, True),
        ({"$ref": "#"}, True),
        (BOMB, True),
    ],
)
def test_r16_what_cannot_be_enforced_is_loosened_or_refused(schema, refused_if_forced, caplog):
    def request(**function):
        return {
            "messages": HELLO,
            "tools": [tool("odd", {"a": schema}, ["a"], **function), WEATHER],
        }

    with caplog.at_level(logging.WARNING, "ray.serve"):
        logging.getLogger("ray.serve").addHandler(caplog.handler)
        assert allows_call(
            "k2.5", request(), '{"a": 1}' if "integer" in str(schema) else '{"a": "x"}', "odd"
        )
    assert "tools[0]" in caplog.text
    assert not allows_call("k2.5", request(), '{"city": 3}', "get_weather")
    refused = [request(strict=True), *[request() | {"tool_choice": "required"}] * refused_if_forced]
    for each in refused:
        with pytest.raises(ApiError, match="'odd'") as refusal:
            pipeline("k2.5").job(each)
        assert refusal.value.status == 400


def test_without_enforcement_only_auto_loses_its_grammar():
    kimi, request = pipeline("k2.5", enforce_schemas=False), {"messages": HELLO} | TOOLS
    assert kimi.job(request).generation.grammar is None
    assert "city" in kimi.job(request | {"tool_choice": "required"}).generation.grammar


def test_grammars_are_cached_for_each_key():
    def grammar(salt):
        return pipeline("k2.5").job({"messages": HELLO} | TOOLS, salt=salt).generation.grammar

    assert grammar("a") is grammar("a")
    assert grammar("a") is not grammar("b")
