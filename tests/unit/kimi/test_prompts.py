"""Prompts, beyond the fixtures."""

import base64
import copy
import io
import re

import PIL.Image
import pytest

from app.kimi.vocabulary import _chunks
from app.protocol.errors import ApiError
from tests.agent_requests import EVERY_FAMILY
from tests.support import HELLO, WEATHER, call, image_part, pipeline, tool, tool_with


def assistant(*calls, **fields):
    return {"role": "assistant", "tool_calls": list(calls)} | fields


def result(call_id, content="done"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def text(family, *messages, **fields):
    return pipeline(family).text({"messages": [*HELLO, *messages]} | fields)


@pytest.mark.parametrize("foreign", ["call_abc", "toolu_01", "functions_read_3", "functionsread3"])
def test_foreign_ids_are_renamed_across_the_conversation(foreign):
    prompt = text(
        "k2", assistant(call("x")), result("x"), assistant(call(foreign, "ls")), result(foreign)
    )
    assert foreign not in prompt
    assert (
        re.findall(r"functions\.\w+:\d+", prompt)
        == ["functions.get_weather:0"] * 2 + ["functions.ls:1"] * 2
    )


def test_results_bind_to_the_turn_before_them():
    prompt = text(
        "k2", assistant(call("a", "f"), call("b", "g")), result("b", "B"), result("a", "A"),
        assistant(call("a", "h"), call("a", "i")), result("a", "C"), result("a", "D"),
    )  # fmt: skip
    assert re.findall(r"of functions\.(\S+)\n(.)", prompt) == [
        ("g:1", "B"),
        ("f:0", "A"),
        ("h:2", "C"),
        ("i:3", "D"),
    ]


@pytest.mark.parametrize(
    ("ids", "order"),
    [(("b", "a"), "f2g1"), (("g:1", "f:0"), "f2g1"), (("b", "unknown"), "f1g2")],
)
def test_k3_sorts_results_by_id_or_alias_or_not_at_all(ids, order):
    messages = [assistant(call("a", "f"), call("b", "g")), result(ids[0], "1"), result(ids[1], "2")]
    sent = copy.deepcopy(messages)
    found = re.findall(r'role="tool" tool="(.)" index="."<\|sep\|>(.)', text("k3", *messages))
    assert "".join(map("".join, found)) == order
    assert messages == sent


@pytest.mark.parametrize("family", EVERY_FAMILY)
@pytest.mark.parametrize("arguments", ['{"city": "Os', "not json", "[1]", "[" * 5_000])
def test_broken_arguments_in_history_are_kept(family, arguments):
    assert arguments in text(family, assistant(call("a", arguments=arguments)), result("a"))


def test_reasoning_is_optional_and_read_under_both_names():
    assert "<think></think><|tool_calls" in text("k2.5", assistant(call("a")), result("a"))
    for name in ("reasoning", "reasoning_content"):
        assert "<think>why</think>" in text(
            "k2.5", assistant(call("a"), **{name: "why"}), result("a")
        )


@pytest.mark.parametrize("family", EVERY_FAMILY)
@pytest.mark.parametrize("calls", [[], [call("a")]])
def test_empty_content_renders_one_way(family, calls):
    variants = [{}, {"content": None}, {"content": ""}, {"content": []}]
    assert len({text(family, assistant(*calls, **variant)) for variant in variants}) == 1


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_joined(role):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    assert "one two" in text("k2", {"role": role, "tool_call_id": "a", "content": parts})


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_developer_is_system(family):
    assert text(family, {"role": "developer", "content": "x"}) == text(
        family, {"role": "system", "content": "x"}
    )


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_no_text_becomes_a_control_token(family):
    kimi = pipeline(family)

    def control_ids(words):
        messages = [
            {"role": "user", "name": words, "content": words},
            assistant(call(words, words, words), reasoning_content=words, content=words),
            result(words, words),
        ]
        request = {"messages": messages, "tools": [tool(words, description=words)]}
        return [i for i in kimi.prompt(request).token_ids if kimi.vocabulary.pieces[i] is None]

    assert control_ids(
        "".join(kimi.vocabulary.control) + "<|kimi_image_placeholder|>"
    ) == control_ids("x")


def test_a_schema_that_typescript_cannot_express_is_declared_whole():
    odd = tool_with({"properties": {"x": {"oneOf": [{"type": "string"}]}}})
    assert '"oneOf":[{"type":"string"}]' in text("k2.5", tools=[WEATHER, odd])


def test_k3_declares_tools_in_place():
    prompt = text("k3", {"role": "system", "tools": [WEATHER]}, {"role": "user", "content": "Next"})
    assert prompt.index("Hello") < prompt.index("## New Tools Available") < prompt.index("Next")


@pytest.mark.parametrize(
    "switch",
    [
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
    ],
)
def test_each_switch_reaches_prompt_and_parser(switch):
    kimi = pipeline("k2.5")
    assert text("k2.5", **switch).endswith("<think></think>")
    assert text("k3", **switch).endswith("<|open|>response<|sep|>")
    assert kimi.choice({"messages": HELLO} | switch, kimi.ids("Hi"))["message"]["content"] == "Hi"
    for family in ("k2-thinking", "k2.7"):
        assert text(family, **switch).endswith("<think></think>")
        with pytest.raises(ApiError, match="always thinks"):
            pipeline(family, strict_api=True).job({"messages": HELLO} | switch)


def test_earlier_reasoning_is_kept_as_each_family_does():
    history = [assistant(content="Hi", reasoning_content="early"), *HELLO]
    keep = {"thinking": {"keep": "all"}}
    assert "early" not in text("k2.5", *history, **keep) + text("k2.6", *history)
    assert "early" in text("k2.6", *history, **keep)
    assert "early" in text("k2.6", *history, chat_template_kwargs={"preserve_thinking": True})
    assert "early" in text("k2.7", *history)


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "max"),
        ({"reasoning_effort": "low"}, "low"),
        ({"chat_template_kwargs": {"thinking_effort": "high"}}, "high"),
        ({"reasoning_effort": "low", "thinking": {"effort": "high"}}, "high"),
    ],
)
def test_k3_effort(fields, effort):
    assert f"`thinking_effort={effort}`" in text("k3", **fields)


@pytest.mark.parametrize(
    ("family", "prefix", "ending", "continues"),
    [
        ("k2", {"content": "A"}, "assistant<|im_middle|>A", "content"),
        ("k2.5", {"content": "A"}, "<think></think>A", "content"),
        ("k2.5", {"reasoning_content": "R"}, "<think>R", "reasoning_content"),
        ("k3", {"content": "A"}, '"assistant"<|sep|><|open|>response<|sep|>A', "content"),
        ("k3", {"reasoning_content": "R"}, "<|open|>think<|sep|>R", "reasoning_content"),
        (
            "k3",
            {"content": "A", "reasoning_content": "R"},
            "R<|close|>think<|sep|><|open|>response<|sep|>A",
            "content",
        ),
    ],
)
def test_partial_mode_continues_the_prefix(family, prefix, ending, continues):
    kimi, request = pipeline(family), {"messages": [*HELLO, assistant(partial=True, **prefix)]}
    prompt = kimi.prompt(request)
    assert kimi.text(request).endswith(ending)
    assert prompt.counted_tokens == len(prompt.token_ids)
    assert kimi.choice(request, kimi.ids("more"))["message"][continues] == "more"


def test_k3_does_not_count_its_pending_tokens():
    prompt = pipeline("k3").prompt({"messages": HELLO})
    assert prompt.counted_tokens == len(prompt.token_ids) - 3


def test_long_text_is_cut_where_moonshot_cuts_it():
    assert [len(piece) for piece in _chunks("ab " + "x" * 50_001 + " y")] == [25_003, 25_000, 3]
    assert [len(piece) for piece in _chunks("ab " * 140_000)] == [400_000, 20_000]


@pytest.mark.parametrize(("family", "heading"), [("k2.5", "image<"), ("k3", "image 100x60<")])
def test_an_image_in_a_tool_result_is_rendered_and_counted(family, heading):
    request = {"messages": [*HELLO, assistant(call("a")), result("a", [image_part(100, 60)])]}
    prompt = pipeline(family).prompt(request)
    assert f"<|media_begin|>{heading}" in pipeline(family).text(request)
    assert prompt.counted_tokens + prompt.uncounted_tokens == len(prompt.token_ids) + 4 * 3 - 1


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def huge_image():
    data = io.BytesIO()
    PIL.Image.new("1", (7_000, 7_000)).save(data, "PNG")
    return link("data:image/png;base64," + base64.b64encode(data.getvalue()).decode())
