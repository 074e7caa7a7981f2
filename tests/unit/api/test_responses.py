"""The Responses API's own tools and items: what is returned must come back as the same prompt."""

import itertools
import json
import re
from random import Random

import openai
import pytest
from pydantic import TypeAdapter

from app.api.free_text import FreeText, free_text
from app.protocol.errors import ApiError
from tests.agent_requests import exchange, request_in, user
from tests.support import HELLO, pipeline

EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
FIND = {"type": "function", "name": "find", "parameters": {"type": "object"}, "strict": False}
PATCH = {"type": "custom", "name": "patch"}
each_format = pytest.mark.parametrize("family", ["k2.6", "k3"])


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Tickets", "tools": list(tools)}


def output_of(kimi, request, ids):
    """The output items and the stream's events, which must agree and suit the SDK's types."""
    whole = kimi.whole(request, ids, "responses")
    openai.types.responses.Response.model_validate(whole)
    events = kimi.chunks(request, ids, 1, "responses")
    assert [EVENT.validate_python(e).sequence_number for e in events] == list(range(len(events)))
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == whole["output"]
    return whole["output"], events


def deltas(events, kind):
    return [event["delta"] for event in events if event["type"] == f"response.{kind}.delta"]


def assert_round_trip(kimi, request, output, name, arguments):
    prompt = kimi.prompt(request | {"input": [*HELLO, *output]}, "responses").token_ids
    written = kimi.call_ids(name, arguments)
    assert any(prompt[i : i + len(written)] == written for i in range(len(prompt)))


@each_format
@pytest.mark.parametrize(
    ("name", "group"),
    [("a__find", None), ("a__find_", "a"), ("b__find", "b__"), ("find", "functions")],
)
def test_a_namespaces_member_comes_back_under_its_plain_name(family, name, group):
    tools = [FIND | {"name": "a__find"}, *(namespace(n, FIND) for n in ("a", "b__", "functions"))]
    kimi, request = pipeline(family), {"input": HELLO, "tools": tools}
    output, _ = output_of(kimi, request, kimi.turn_ids(name, '{"id": 1}'))
    assert (output[1].get("namespace"), output[1]["name"]) == (group, "find" if group else name)
    assert_round_trip(kimi, request, output, name, '{"id": 1}')
    choice = {"type": "function", "name": output[1]["name"], "namespace": group}
    forced = kimi.constraints(request | {"tool_choice": choice}, "responses")
    assert [tool.name for tool in forced.tools] == [name]


@each_format
@pytest.mark.parametrize(("tool", "name"), [(PATCH, "patch"), (namespace("n", PATCH), "n__patch")])
def test_a_custom_tool_streams_its_text(family, tool, name):
    kimi, request = pipeline(family), {"input": HELLO, "tools": [tool]}
    text = '*** Begin\n-say "a\\b"\n+say 🌤\tnow\n' * 5
    arguments = json.dumps({"input": text}, ensure_ascii=False)
    output, events = output_of(kimi, request, kimi.turn_ids(name, arguments))
    assert (output[1]["type"], output[1]["name"], output[1]["input"]) == (
        "custom_tool_call",
        "patch",
        text,
    )
    pieces = deltas(events, "custom_tool_call_input")
    assert "".join(pieces) == text and max(map(len, pieces)) < 20
    assert_round_trip(kimi, request, output, name, arguments)


@pytest.mark.parametrize(
    ("specification", "stem"), [("openai", "reasoning_text"), ("open_responses", "reasoning")]
)
def test_streamed_reasoning_has_the_event_names_of_one_specification(specification, stem):
    kimi = pipeline("k2.6", reasoning_events=specification)
    ids = [*kimi.ids("Let me see.", "</think>", "Yes."), kimi.stop]
    events = kimi.chunks({"input": HELLO}, ids, 1, "responses")
    names = {event["type"] for event in events if "reasoning" in event["type"]}
    assert names == {f"response.{stem}.delta", f"response.{stem}.done"}
    assert "".join(deltas(events, stem)) == "Let me see."


def test_a_custom_tools_grammar_is_shown_to_the_model_and_counted_as_unenforced():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "GO"'}
    request = {"input": "x", "tools": [PATCH | {"format": grammar}]}
    assert 'start: "GO"' in pipeline("k2.6").text(request, "responses")
    assert pipeline("k2.6").job(request, "responses").adaptations == ["custom_format_unenforced"]


def test_a_custom_tool_in_chat():
    kimi, request = (
        pipeline("k2.6"),
        {"messages": HELLO, "tools": [{"type": "custom", "custom": PATCH}]},
    )
    ids = kimi.turn_ids("patch", '{"input": "a\\nb"}')
    message = kimi.choice(request, ids)["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": "a\nb"}
    streamed = (c["choices"][0]["delta"].get("tool_calls", ()) for c in kimi.chunks(request, ids))
    assert "".join(call["custom"]["input"] for calls in streamed for call in calls) == "a\nb"
    assert '{"input": "a\\nb"}' in kimi.text(request | {"messages": [*HELLO, message]})


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'é🌤\n"\\u0041/'}), 'é🌤\n"\\u0041/'),
        (' { "input" : "a\\ud83cb\\q\\u12z" , "other": 1}', "a\ufffdb\\q\\u12z"),
        ('{"input": "cut\\ud83c\\u', "cut"),
        ('{"patch": "other key"}', "other key"),
        ('{"n": 1, "input": "second"}', "second"),
        ("plain text", "plain text"),
    ],
)
def test_free_text_is_the_same_however_it_is_split(arguments, text):
    assert free_text(arguments) == text
    for step in (1, 2, 5):
        decoder, starts = FreeText(), range(0, len(arguments), step)
        assert (
            "".join(decoder.feed(arguments[i : i + step]) for i in starts) + decoder.close() == text
        )


@each_format
@pytest.mark.parametrize(
    ("tool", "field", "arguments"),
    [
        ({"type": "tool_search", "execution": "client"}, "arguments", {"query": "calendar"}),
        ({"type": "local_shell"}, "action", {"command": ["ls"]}),
        ({"type": "shell"}, "action", {"commands": ["ls"]}),
        ({"type": "apply_patch"}, "operation", {"type": "create_file", "path": "a", "diff": "+a"}),
    ],
)
def test_a_client_run_tool_gives_its_own_item(family, tool, field, arguments):
    kimi, request, kind = pipeline(family), {"input": HELLO, "tools": [tool]}, tool["type"]
    output, _ = output_of(kimi, request, kimi.turn_ids(kind, json.dumps(arguments)))
    assert output[1]["type"] == f"{kind}_call" and arguments.items() <= output[1][field].items()
    assert_round_trip(kimi, request, output, kind, json.dumps(arguments))


def test_tools_that_open_the_input_are_declared_at_the_top():
    added = {"type": "additional_tools", "role": "developer", "tools": [FIND]}
    expected = pipeline("k3").text({"input": HELLO, "tools": [FIND]}, "responses")
    assert pipeline("k3").text({"input": [added, *HELLO]}, "responses") == expected


def test_a_tool_that_is_loaded_again_with_another_schema_replaces_the_first():
    changed = FIND | {"description": "Newer"}
    request = {"input": [*HELLO, {"type": "additional_tools", "tools": [changed]}], "tools": [FIND]}
    (tool,) = pipeline("k3").constraints(request, "responses").tools
    assert tool.declaration["function"]["description"] == "Newer"
    assert pipeline("k3").job(request, "responses").adaptations == ["tool_redeclared"]


@each_format
@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_reasoning_survives_in_each_form_alone(family, kept):
    kimi, request = (
        pipeline(family),
        {"input": HELLO, "tools": [FIND], "reasoning": {"summary": "auto"}},
    )
    request["include"] = ["reasoning.encrypted_content"]
    (reasoning, call), events = output_of(kimi, request, kimi.turn_ids("find", "{}", "Zuerst 🌤."))
    assert "".join(deltas(events, "reasoning_summary_text")) == "Zuerst 🌤."
    items = [*HELLO, {"type": "reasoning", kept: reasoning[kept]}, call]
    assert "Zuerst 🌤." in kimi.text({"input": items}, "responses")


def test_unasked_forms_of_reasoning_are_not_sent():
    (reasoning,), _ = output_of(pipeline("k2.6"), {"input": "x"}, pipeline("k2.6").ids("Hm"))
    assert reasoning["summary"] == [] and "encrypted_content" not in reasoning


@pytest.mark.parametrize(
    ("item", "adaptation"),
    [
        ({"type": "item_reference", "id": "rs_1"}, "item_skipped"),
        ({"id": "msg_1"}, "item_skipped"),
        ({"type": "web_search_call", "id": "ws_1"}, "item_skipped"),
        ({"type": "reasoning", "encrypted_content": "gAAAA"}, "reasoning_unreadable"),
        ({"type": "reasoning", "encrypted_content": "kimi1.é"}, "reasoning_unreadable"),
    ],
)
def test_an_item_that_cannot_be_resolved_leaves_at_most_a_note(item, adaptation):
    kimi, rest = pipeline("k3"), exchange("responses", "a", "Rain")
    job = kimi.job({"input": [*HELLO, item, *rest]}, "responses")
    text = kimi.text({"input": [*HELLO, item, *rest]}, "responses")
    note = r'<\|open\|>message role="system"<\|sep\|>\[An item .*\n.*?<\|end_of_msg\|>'
    plain = kimi.text({"input": [*HELLO, *rest]}, "responses")
    assert re.subn(note, "", text) == (plain, adaptation == "item_skipped")
    assert job.adaptations == [adaptation]


@each_format
def test_automatic_truncation_drops_the_oldest_turns_and_seldom_moves_the_cut(family):
    kimi, rng, items, prompts = pipeline(family), Random(0), [user("The task.")], []
    for turn in range(60):
        items += exchange(
            "responses", f"c{turn}", f"result {turn} " + "word " * rng.randint(50, 150)
        )
        request = request_in("responses", *items, instructions="Be brief.", truncation="auto")
        job = kimi.job(request, "responses", context_length=4_000)
        prompts.append(job.generation.prompt)
    text = kimi.vocabulary.decode(memoryview(prompts[-1]).cast("i"))
    assert all(kept in text for kept in ("Be brief.", "The task.", "result 59 "))
    assert "result 0 " not in text and job.adaptations == ["history_truncated"]
    assert max(map(len, prompts)) // 4 < 4_000 and len(prompts[-1]) // 4 > 2_000
    assert sum(not b.startswith(a) for a, b in itertools.pairwise(prompts)) <= 10
    with pytest.raises(ApiError, match="too long"):
        kimi.job(request | {"truncation": "disabled"}, "responses", context_length=4_000)
