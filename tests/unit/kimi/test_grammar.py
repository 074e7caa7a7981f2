"""What each kind of request lets the model write."""

import json
import logging
from fractions import Fraction

import pytest

from app.protocol.errors import ApiError
from tests.support import (
    CASES,
    HELLO,
    WEATHER,
    WRITE,
    calls_of,
    case_request,
    fold_chunks,
    pipeline,
    tool,
    tool_with,
)
from tests.unit.engine.matching import allows, grammar_of, matcher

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
def test_what_kimi_writes_is_allowed(name):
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
def test_tool_choice(family, fields, text, weather, write):
    request = TOOLS | fields
    assert allows(family, request, answer(family, "Any <|sep|> text")) == text
    assert allows_call(family, request, OSLO, "get_weather") == weather
    assert allows_call(family, request, '{"content": "", "path": ""}', "write_file") == write
    assert not allows_call(family, request, OSLO, "undeclared")
    assert not allows_call(family, request, '{"city": 3}', "get_weather")
    assert not allows_call(family, request, '{"days": 3}', "get_weather")


def test_one_call_only():
    case = next(case for case in CASES if case["name"] == "k2-two-calls")
    request = case_request(case) | {"parallel_tool_calls": False}
    assert not allows("k2", request, pipeline("k2").case_ids(case))
    assert allows_call("k3", TOOLS | {"parallel_tool_calls": False}, OSLO, "get_weather")


@both
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_response_format_constrains_the_answer_only(family, choice):
    def request(**extra):
        schema = {"name": "n", "schema": WEATHER["function"]["parameters"]} | extra
        return TOOLS | {
            "tool_choice": choice,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }

    assert allows(family, request(), answer(family, OSLO, "Not JSON at all."))
    for bad in ("", '{"other": 1}', '{\n"city": "Oslo"}', f"```json\n{OSLO}```"):
        assert not allows(family, request(), answer(family, bad))
    assert not allows(family, request(strict=False), answer(family, '{"other": 1}'))


@both
def test_the_budget_ends_the_reasoning_and_leaves_the_answer(family):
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
EVEN = {"type": "integer", "multipleOf": 2}
LABELS = NODE | {"patternProperties": {"^x-": {"type": "string"}}, "additionalProperties": False}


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
        ({"type": "string", "maxLength": 40}, "\n" * 40, "x" * 41),
        ({"type": "string", "pattern": r"^src/|\.py$"}, "app/x.py", "app/src/x.pyc"),
        ({"type": "string", "pattern": r"^src/|\.py$"}, "src/x.c", "x.c"),
        ({"type": "string", "pattern": r'^["/\\\n]+$'}, '"/\\\n', "n"),
        ({"type": "string", "format": "date", "maxLength": 9}, "tomorrow", "x" * 10),
        ({"type": "string", "enum": ["", "x"]}, "", "y"),
        ({"type": "number", "minimum": 0, "maximum": 99.99}, 99.9, 99.991),
        ({"type": "number", "minimum": 0, "maximum": 1.7e308}, 1e-07, -1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, 2**64 - 1, 2**64),
        ({"anyOf": [{"const": [1, 2]}, {"items": {"const": 1}}]}, [1, 1], [2]),
        ({"type": "array", "minItems": 3, "maxItems": 900}, [0] * 900, [0] * 901),
        ({"type": "object", "maxProperties": 2}, {"x": 1, "y": 2}, {"x": 1, "y": 2, "z": 3}),
        (NODE | {"minProperties": 1}, {"n": 1}, {}),
        (
            {"properties": {"x": {}, "y": {}}, "required": ["y"], "maxProperties": 1},
            {"y": 1},
            {"x": 1, "y": 1},
        ),
        ({"properties": {"x": False, "y": {}}}, {"y": 1}, {"x": 1}),
        ({"properties": {"x": {"enum": []}}}, {}, {"x": 1}),
        ({"type": "integer", "nullable": True}, None, "1"),
        ({"allOf": [NODE], "nullable": True}, None, 1),
        ({"type": "integer", "multipleOf": 15, "minimum": -30}, -30, -45),
        ({"allOf": [{"multipleOf": 0.2}, {"multipleOf": 0.5}]}, 3, 2.5),
        ({"enum": [3, 4], "multipleOf": 2}, 4, 3),
        (LABELS, {"x-a": "s", "n": 1}, {"x-a": 1}),
        (LABELS, {"x-é": "s"}, {"y": "s"}),
        (
            {"patternProperties": {"a": NODE, "b": {"required": ["n"]}}},
            {"ab": {"n": 1}},
            {"ab": {}},
        ),
        (NODE | {"patternProperties": {"^n": {"minimum": 3}}}, {"n": 3, "m": 0}, {"n": 2}),
        ({"allOf": [LABELS, {"patternProperties": {"b$": False}}]}, {"x-a": ""}, {"x-b": ""}),
        ({"$ref": "#odd", "$defs": {"x": {"$anchor": "odd", "enum": [1, 3]}}}, 3, 2),
        ({"$ref": "#odd", "definitions": {"x": {"$id": "#odd", "enum": [1, 3]}}}, 3, 2),
        ({"$id": "a/b.json", "$ref": "c.json", "$defs": {"c": {"$id": "c.json"} | NODE}}, {}, 1),
        ({"$id": "urn:x:y", "$ref": "#/definitions/node", "definitions": {"node": EVEN}}, 2, {}),
    ],
)
def test_schemas(family, schema, good, bad):
    root = {"properties": {"a": schema, "b": {"type": "boolean"}}, "definitions": {"node": NODE}}
    request = {"tools": [tool_with(root | {"required": ["a"] * (bad is None)})]}
    assert allows_call(family, request, json.dumps({"a": good}, ensure_ascii=False))
    assert not allows_call(family, request, json.dumps({"a": bad}, ensure_ascii=False))


@both
@pytest.mark.parametrize(
    "reference", ["#/$defs/gone", "https://example.com/s.json", "#/properties/a"]
)
def test_a_reference_that_leads_nowhere_is_left_free(family, reference):
    request = {"tools": [tool("f", {"a": {"$ref": reference}})]}
    assert allows_call(family, request, '{"a": [1, "x"]}')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#/$defs/gone"}, "gone"),
        ({"$ref": "https://example.invalid/s.json"}, "s.json"),
        ({"required": True}, "/properties/a/required"),
        ({"pattern": "("}, "/properties/a/pattern"),
    ],
)
def test_a_strict_schema_that_nothing_can_be_checked_against_is_refused(schema, cause):
    with pytest.raises(ApiError, match=f"'f' is strict, but not valid.*{cause}"):
        matcher("k2.5", {"tools": [tool("f", {"a": schema}, strict=True)]})


@pytest.mark.parametrize("step", ["1", "3", "7", "60", "1024", "0.01", "0.25", "1.5", "1e-08"])
@pytest.mark.parametrize("kind", ["integer", "number"])
def test_exactly_the_multiples_are_allowed(step, kind):
    schema = {"type": kind, "multipleOf": json.loads(step), "exclusiveMinimum": -2048}
    request = {"tools": [tool("f", {"a": schema})]}
    texts = "0 3 -21 120 121 1024 -2048 3072 12391239120 0.5 0.07 -4.5 1.250 0.001 21.0 3.000001"
    for text in texts.split():
        value = Fraction(text)
        fits = (
            not value % Fraction(step) and value > -2048 and (kind == "number" or "." not in text)
        )
        assert allows_call("k2.5", request, f'{{"a": {text}}}') == fits, text


OPTIONAL = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "depth": {"type": "integer"},
        "note": {"type": ["string", "null"]},
        "nodes": {"type": "array", "items": NODE},
    },
    "required": ["path"],
}


@both
@pytest.mark.parametrize(
    ("written", "delivered"),
    [
        ({"path": "a", "depth": None}, {"path": "a"}),
        ({"depth": None, "nodes": None, "path": "null"}, {"path": "null"}),
        ({"note": None, "depth": None, "path": "a"}, {"note": None, "path": "a"}),
        ({"nodes": [{"n": None}, {"n": 1}], "path": "a"}, {"nodes": [{}, {"n": 1}], "path": "a"}),
    ],
)
def test_null_for_an_optional_key_is_allowed_and_left_out(family, written, delivered):
    kimi, text = pipeline(family), json.dumps(written)
    calling = {"messages": HELLO, "tools": [tool_with(OPTIONAL)]}
    assert allows_call(family, calling, text)
    assert not allows_call(family, calling, '{"path": null}')
    for step in (1, 1_000):
        [(_, arguments)] = calls_of(
            fold_chunks(kimi.chunks(calling, kimi.turn_ids("f", text), step))
        )
        assert json.loads(arguments) == delivered
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": OPTIONAL}}
    answering = {"messages": HELLO, "response_format": format}
    assert allows(family, answering, answer(family, text))
    content = fold_chunks(kimi.chunks(answering, answer(family, text)))["message"]["content"]
    assert json.loads(content) == delivered


@both
@pytest.mark.parametrize("strict", [True, False, None])
def test_an_answer_is_enforced_whatever_strict_says_and_with_min_tokens(family, strict):
    schema = {"name": "a", "schema": OPTIONAL, "strict": strict}
    request = {"response_format": {"type": "json_schema", "json_schema": schema}, "min_tokens": 1}
    assert allows(family, request, answer(family, '{"path": "a"}'))
    assert not allows(family, request, answer(family, '{"way": "a"}'))


@both
def test_odd_names_many_tools_and_no_parameters(family):
    names = ["9-lives.v2", 'a "b" & c', *(f"t{i}" for i in range(200))]
    request = {"tools": [{"type": "function", "function": {"name": name}} for name in names]}
    assert all(allows_call(family, request, "{}", name) for name in (*names[:2], "t199"))


def allows_keys(family, request, keys):
    """Whether a call may have these keys in this order. They may repeat, so no dict holds them."""
    if family != "k3":
        return allows_call(family, request, "{" + ", ".join(f'"{k}": null' for k in keys) + "}")
    kimi = pipeline(family)
    ids = kimi.turn_ids("f", "{}")
    place = ids.index(kimi.ids("call")[0])
    place = ids.index(kimi.ids("<|sep|>")[0], place) + 1
    for key in reversed(keys):
        opening = "<|open|>", f'argument key="{key}" type="null"', "<|sep|>"
        ids[place:place] = kimi.ids(*opening, "null", "<|close|>", "argument", "<|sep|>")
    return allows(family, request, ids)


def nulls(keys, required=(), **keywords):
    properties = {key: {"type": "null"} for key in keys}
    return {"tools": [tool_with({"properties": properties, "required": required} | keywords)]}


@both
@pytest.mark.parametrize("count", [2, 6, 52])
@pytest.mark.parametrize("extras", [False, True])
def test_keys_come_in_any_order_and_at_most_once(family, count, extras):
    keys = [f"k{i}" for i in range(count)]
    request = nulls(keys, keys[::2], additionalProperties=extras)
    assert allows_keys(family, request, keys[::-1])
    assert allows_keys(family, request, keys[::2])
    assert not allows_keys(family, request, keys[1:])
    assert not allows_keys(family, request, [*keys, keys[0]])
    assert not allows_keys(family, request, [keys[-1], *keys])


@both
def test_undeclared_keys_are_limited_only_before_the_last_required_one(family):
    request, extras = nulls(["a"], ["a"], additionalProperties=True), [f"x{i}" for i in range(300)]
    assert allows_keys(family, request, [*extras[:3], "a", *extras[3:]])
    assert not allows_keys(family, request, [*extras[:4], "a"])


def test_an_escape_does_not_pass_a_declared_key_off_as_undeclared():
    request = nulls(["a", "é"], additionalProperties=True)
    assert allows_call("k2.5", request, r'{"\u00e9": null, "\u00e8": 1}')
    assert not allows_call("k2.5", request, r'{"\u0061": 1}')
    assert not allows_call("k2.5", request, r'{"\u00e9": 1}')


@pytest.mark.parametrize("rules", [{}, {"maxLength": 4}, {"pattern": ".+"}])
def test_a_json_string_may_use_any_escape(rules):
    request = {"tools": [tool("f", {"a": {"type": "string"} | rules})]}
    assert allows_call("k2.5", request, r'{"a": "\u00e9\/\ud83c\udf24\u0041"}')
    assert not allows_call("k2.5", request, r'{"a": "\ud83c"}')


@both
def test_keys_past_the_tracked_ones_come_in_any_order_and_not_without_end(family):
    keys = [f"k{i}" for i in range(80)]
    assert allows_keys(family, nulls(keys, keys[-2:]), keys[::-1])
    assert not allows_keys(family, nulls(keys), keys[-1:] * 81)


@both
def test_very_many_required_keys_may_come_in_the_likely_orders(family):
    keys = [f"k{i}" for i in range(60)]
    request = nulls([*keys, "z"], keys[::-1])
    for order in (keys, [*keys[::-1], "z"], ["z", *sorted(keys)]):
        assert allows_keys(family, request, order)
    assert not allows_keys(family, request, keys[1:])


@pytest.mark.parametrize("opening", [["<think>"], ["\n", "<think>"]])
def test_a_model_that_opens_its_own_reasoning_has_a_budget_or_may_skip_it(opening):
    family, request = "k2-thinking", TOOLS | {"thinking_token_budget": 0}
    kimi = pipeline(family)
    assert allows(family, request, kimi.ids(*opening, "</think>", "Hi there", "<|im_end|>"))
    assert allows(family, request, kimi.ids(*opening[:-1], "Hi there", "\n", "<|im_end|>"))
    assert not allows(family, request, kimi.ids(*opening, "Hm"))
    assert not allows(family, request, kimi.ids("Hi", *opening))


def test_k3_may_close_its_reasoning_as_a_plain_answer():
    closing = [part for tag in ("response", "message") for part in ("<|close|>", tag, "<|sep|>")]
    ids = pipeline("k3").ids("Hello.", *closing, "<|end_of_msg|>")
    assert allows("k3", TOOLS, ids)
    assert not allows("k3", TOOLS | {"tool_choice": "required"}, ids)


def test_tokens_that_do_not_fit_cannot_be_resumed():
    with pytest.raises(ValueError, match="do not fit"):
        matcher("k2.5", TOOLS, pipeline("k2.5").turn_ids("undeclared", "{}"))


BOMB = {"allOf": [{"anyOf": [{"minimum": i}, {"maximum": -i}]} for i in range(40)]}


@pytest.mark.parametrize(
    ("schema", "refused_if_forced"),
    [
        ({"type": "integer", "multipleOf": 99_991}, False),
        ({"type": "string", "pattern": "((a{900}){900}){900}"}, False),
        ({"type": "integer", "minimum": 2, "maximum": 1}, True),
        ({"type": "string", "pattern": "^(ab)*$", "minLength": 3, "maxLength": 3}, True),
        ({"$ref": "#"}, True),
        (BOMB, True),
    ],
)
def test_what_cannot_be_enforced_is_loosened_or_refused(schema, refused_if_forced, caplog):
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
    for each in [request(strict=True), request() | {"tool_choice": "required"}] * refused_if_forced:
        with pytest.raises(ApiError, match="'odd'") as refusal:
            pipeline("k2.5").job(each)
        assert refusal.value.status == 400


def test_without_enforcement_only_auto_loses_its_grammar():
    kimi, request = pipeline("k2.5", enforce_schemas=False), {"messages": HELLO} | TOOLS
    assert grammar_of(kimi.job(request)) is None
    assert "city" in grammar_of(kimi.job(request | {"tool_choice": "required"})).lark


def test_grammars_are_cached_for_each_key():
    def grammar(salt):
        return grammar_of(pipeline("k2.5").job({"messages": HELLO} | TOOLS, salt=salt))

    assert grammar("a") is grammar("a")
    assert grammar("a") is not grammar("b")
