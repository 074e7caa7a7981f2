"""Whatever the grammar allows fits the schema, and whatever fits the schema is allowed."""

import json
from decimal import Decimal
from random import Random

import jsonschema
import pytest

from loadtest.inputs.schemas import make_schema, make_value
from tests.support import HELLO, calls_of, pipeline, seeds, tool, tool_with
from tests.unit.engine.matching import allows, backend, in_mask, matcher, walk

SEEDS = seeds(5, 15)
FAMILIES = ["k2.5", "k3"]


def forced(schema):
    return {"tools": [tool_with(schema, strict=True)], "tool_choice": "required"}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_walk_gives_valid_calls(family, seed):
    rng = Random(seed)
    schema = make_schema(rng)
    request = forced(schema)
    for _ in range(4):
        choice = pipeline(family).choice({"messages": HELLO} | request, walk(family, request, rng))
        assert choice["finish_reason"] == "tool_calls"
        for name, arguments in calls_of(choice):
            assert name == "f"
            jsonschema.Draft202012Validator(schema).validate(json.loads(arguments))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_valid_call_is_never_blocked_and_comes_back_unchanged(family, seed):
    rng, kimi = Random(seed), pipeline(family)
    schema = make_schema(rng)
    for _ in range(6):
        value = make_value(rng, schema)
        jsonschema.validate(value, schema)
        style = rng.choice([{}, {"separators": (",", ":")}, {"indent": 2}])
        ids = kimi.turn_ids("f", json.dumps(value, ensure_ascii=False, **style))
        assert allows(family, forced(schema), ids), value
        [(_, arguments)] = calls_of(kimi.choice({"messages": HELLO} | forced(schema), ids))
        assert json.dumps(json.loads(arguments)) == json.dumps(value)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(5))
def test_a_random_walk_gives_a_valid_answer_on_one_line(family, seed):
    rng = Random(seed)
    schema = make_schema(rng)
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    request = {"messages": HELLO, "response_format": format}
    content = pipeline(family).choice(request, walk(family, request, rng))["message"]["content"]
    jsonschema.validate(json.loads(content), schema)
    assert "\n" not in content and "\t" not in content


@pytest.mark.parametrize("seed", range(40))
def test_number_bounds_are_exact(seed):
    rng, kimi = Random(seed), pipeline("k2.5")
    edges = [-1000, -10.5, -1, -0.05, 0, 0.001, 0.5, 1, 9, 10, 10.25, 99.99, 100, 12345]
    low, high = sorted(rng.sample(edges, 2))
    schema = {"type": rng.choice(["number", "integer"])}
    for keywords, bound in (
        (("minimum", "exclusiveMinimum"), low),
        (("maximum", "exclusiveMaximum"), high + 2),
    ):
        if rng.random() < 0.8:
            schema[rng.choice(keywords)] = bound
    request = {"tools": [tool("f", {"x": schema})]}
    opening = kimi.turn_ids("f", "{}")
    opening = opening[: opening.index(kimi.ids("<|tool_call_argument_begin|>")[0]) + 1]
    steps = ("0", "1", "-1", "0.01", "-0.01", "0.0001", "90", "-900")
    for number in {Decimal(str(e)) + Decimal(step) for e in (*edges, high + 2) for step in steps}:
        text = f"{number.normalize():f}"
        grammar = matcher("k2.5", request)
        allowed = grammar.accept_tokens("", opening + kimi.ids(f'{{"x": {text}}}'))
        assert allowed == jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), text


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("pattern", "min_length", "max_length"),
    [
        ("^[a-z]+$", 1, 100),
        ("^[a-z]+$", 3, 5),
        ("^a[^b]*$", 4, 2_048),
        ("^[a-z]+@[a-z]+$", 5, 40),
        ("^(ab)*$", 3, 7),
        ("@", 2, 6),
        ("^[^ ]+@[^ ]+$", 3, 80),
        (".+", 2, 70),
    ],
)
def test_a_pattern_and_a_length_hold_together(family, pattern, min_length, max_length):
    rng, kimi = Random(max_length), pipeline(family)
    text = {"type": "string", "pattern": pattern, "minLength": min_length, "maxLength": max_length}
    schema = {"type": "object", "properties": {"x": text}, "required": ["x"]}
    request, validator = forced(schema), jsonschema.Draft202012Validator(schema)
    for size in {
        0,
        min_length - 1,
        min_length,
        min_length + 1,
        max_length - 1,
        max_length,
        max_length + 1,
    }:
        for sample in ("a" * size, ("ab" * size)[:size], "a@".ljust(size, "c")[:size], "7" * size):
            ids = kimi.turn_ids("f", json.dumps({"x": sample}))
            accepted = matcher(family, request).accept_tokens("", ids)
            assert accepted == validator.is_valid({"x": sample}), sample
    for _ in range(3):
        choice = kimi.choice({"messages": HELLO} | request, walk(family, request, rng))
        validator.validate(json.loads(calls_of(choice)[0][1]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(10))
def test_drafts_and_resuming_give_the_masks_of_plain_decoding(family, seed):
    rng, kimi = Random(seed), pipeline(family)
    schema = make_schema(rng)
    request = forced(schema) | {"thinking_token_budget": 4}
    ids, other = (
        kimi.turn_ids("f", json.dumps(make_value(rng, schema), ensure_ascii=False))
        for _ in range(2)
    )
    plain, expected = matcher(family, request), []
    for token in ids:
        expected.append(plain.mask())
        assert plain.accept_tokens("", [token])
    expected += [backend(family).everything] * 4

    drafting, place = matcher(family, request), 0
    while place < len(ids):
        right = ids[place : place + rng.randint(0, 3)]
        wrong = rng.choice([other[place + len(right) :][:3], rng.sample(other, 2), [-1]])
        masks = drafting.draft_masks(right + wrong)
        assert len(masks) == len(right + wrong) + 1
        assert masks[: len(right) + 1] == expected[place : place + len(right) + 1]
        fitting = drafting.validate_tokens(right + [token for token in wrong if token >= 0])
        assert fitting[: len(right)] == right
        assert all(map(in_mask, masks, fitting))
        assert drafting.accept_tokens("", ids[place : place + len(right) + 1])
        place += len(right) + 1
    assert drafting.is_terminated()

    for place in rng.sample(range(len(ids)), 8):
        assert matcher(family, request, ids[:place]).mask() == expected[place]
