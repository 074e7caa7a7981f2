"""What is left out or replaced so that a conversation is never stuck, in every API and family."""

import re

import pytest

from app.protocol.adaptations import Adaptation
from app.protocol.errors import ApiError
from tests.agent_requests import (
    CONVERSATION_APIS,
    EVERY_FAMILY,
    exchange,
    request_in,
    result_item,
    user,
)
from tests.support import HELLO, ROOT, WEATHER, call, pipeline

each_api = pytest.mark.parametrize("api", CONVERSATION_APIS)
each_family = pytest.mark.parametrize("family", EVERY_FAMILY)


def served(kimi, request, api="chat"):
    """The prompt's text, and the adaptations."""
    job = kimi.job(request, api)
    return kimi.vocabulary.decode(memoryview(job.generation.prompt).cast("i")), job.adaptations


def refusal(kimi, request, api="chat"):
    with pytest.raises(ApiError) as caught:
        kimi.job(request, api)
    assert caught.value.status == 400
    return caught.value.message


def test_every_adaptation_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(Adaptation) <= set(documented)


@each_api
@each_family
@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "image_url", "image_url": {"url": "ms://file-1"}},
        {"type": "image", "source": {"type": "file", "file_id": "f"}},
        {"type": "input_image", "image_url": "data:image/svg+xml;base64,PHN2Zy8+"},
        {"type": "input_file", "file_url": "file:///a.pdf"},
        {"type": "document", "source": {"type": "base64", "data": "/w=="}},
    ],
    ids=lambda part: part["type"],
)
def test_an_unreadable_part_becomes_a_note_in_its_place(api, family, part):
    before, after = ({"type": "text", "text": text} for text in ("before", "after"))
    request = request_in(api, *HELLO, *exchange(api, "a", [before, part, after]), user("Go on."))
    text, adaptations = served(pipeline(family), request, api)
    assert re.search(r"before\n?\[.* was left out: .*\]\nafter", text)
    assert "part_replaced" in adaptations
    assert re.match(
        r"(messages|input)\[\d\]", refusal(pipeline(family, strict_api=True), request, api)
    )
    # In the user's newest message it is refused, but not once the user has written again.
    newest = request_in(api, *HELLO, {"role": "assistant", "content": "Hi"}, user([before, part]))
    assert re.match(
        r"(messages|input)\[2\].content\[1\]: \w", refusal(pipeline(family), newest, api)
    )
    for messages in (
        [user([part]), user("Never mind.")],
        [*HELLO, *exchange(api, "a", "The file follows."), user([part])],
    ):
        assert "part_replaced" in served(pipeline(family), request_in(api, *messages), api)[1]


@each_api
@each_family
def test_a_result_whose_call_was_compacted_away_is_rendered(api, family):
    request = request_in(api, user("Summary."), result_item(api, "gone", "kept"), user("Go on."))
    text, adaptations = served(pipeline(family), request, api)
    assert text.index("Summary.") < text.index("kept") < text.index("Go on.")
    assert adaptations == ["orphan_tool_result"]


def thinking_fields(api, effort):
    if api == "messages":
        on = {
            "thinking": {"type": "enabled", "budget_tokens": 99},
            "output_config": {"effort": effort},
        }
        return {"thinking": {"type": "disabled"}} if effort == "none" else on
    return {"reasoning_effort": effort} if api == "chat" else {"reasoning": {"effort": effort}}


@each_api
@pytest.mark.parametrize(
    ("family", "effort", "ending"),
    [
        ("k2.7", "none", "<think></think>"),
        ("k2-thinking", "none", "<think></think>"),
        ("k2", "high", "<|im_middle|>"),
    ],
)
def test_a_thinking_switch_that_the_model_lacks_gets_the_nearest(api, family, effort, ending):
    kimi, request = pipeline(family), request_in(api, *HELLO, **thinking_fields(api, effort))
    text, adaptations = served(kimi, request, api)
    assert text.endswith(ending) and adaptations == ["thinking_replaced"]
    assert not re.search(
        rb'"(reasoning|thinking|reasoning_content)"(,|:")',
        kimi.raw_reply(request, kimi.ids("Hi"), api=api),
    )
    assert "thinks" in refusal(pipeline(family, strict_api=True), request, api)


@each_api
@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("medium", "high"), ("xhigh", "max"), ("ultra", "max")]
)
def test_an_effort_that_k3_lacks_gets_the_nearest(api, asked, given):
    request = request_in(api, *HELLO, **thinking_fields(api, asked))
    text, adaptations = served(pipeline("k3"), request, api)
    assert f"`thinking_effort={given}`" in text and adaptations == ["effort_replaced"]


@pytest.mark.parametrize(
    ("api", "hosted", "choice"),
    [
        (
            "chat",
            {"type": "builtin_function", "function": {"name": "$web_search"}},
            {"type": "function", "function": {"name": "$web_search"}},
        ),
        (
            "messages",
            {"type": "web_search_20250305", "name": "web"},
            {"type": "tool", "name": "web"},
        ),
        ("responses", {"type": "web_search"}, {"type": "web_search"}),
        (
            "responses",
            {"type": "shell", "environment": {"type": "container_auto"}},
            {"type": "shell"},
        ),
    ],
)
def test_a_hosted_tool_is_left_out_but_cannot_be_forced(api, hosted, choice):
    kimi, plain = pipeline("k2.6"), request_in(api, *HELLO)
    request = plain | {"tools": [*plain["tools"], hosted]}
    text, adaptations = served(kimi, request, api)
    assert text.startswith(kimi.text(plain, api).rpartition("<|im_assistant|>")[0])
    assert adaptations == ["hosted_tool_dropped"]
    assert "run here" in refusal(kimi, request | {"tool_choice": choice}, api)
    required = {"type": "any"} if api == "messages" else "required"
    assert "run here" in refusal(kimi, plain | {"tools": [hosted], "tool_choice": required}, api)


@pytest.mark.parametrize(
    ("kind", "name", "argument"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit"),
        ("computer_20250124", "computer", "scroll_direction"),
        ("memory_20250818", "memory", "new_path"),
    ],
)
def test_anthropics_client_run_tools_are_declared_with_their_arguments(kind, name, argument):
    request = {"messages": HELLO, "tools": [{"type": kind, "name": name}]}
    request["tool_choice"] = {"type": "tool", "name": name}
    text, adaptations = served(pipeline("k2.6"), request, "messages")
    assert f"type {name} = " in text and argument in text and not adaptations


@each_family
def test_anthropics_shapes_in_chat_give_the_prompt_of_chats_own(family):
    own, foreign = (
        request_in(api, *HELLO, *exchange(api, "a", "Rain")) for api in ("chat", "messages")
    )
    del foreign["thinking"]
    foreign["tool_choice"] = {"type": "auto"}
    assert served(pipeline(family), foreign) == (pipeline(family).text(own), ["shape_converted"])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "why"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "why"}]},
        {"type": "think", "think": "why"},
        {"type": "reasoning", "text": "why"},
    ],
)
def test_a_thinking_part_in_chat_is_that_messages_reasoning(part):
    turn = {"role": "assistant", "content": [part], "tool_calls": [call("a")]}
    assert "<think>why</think><|tool_calls" in pipeline("k2.6").text({"messages": [*HELLO, turn]})


def test_unknown_template_switches_and_hints_are_ignored():
    fields = {"chat_template_kwargs": {"enable_thinking": False, "other": 1}, "verbosity": "low"}
    text, adaptations = served(pipeline("k2.6"), {"messages": HELLO} | fields)
    assert text.endswith("<think></think>") and adaptations == ["field_ignored"]


@each_api
def test_a_whole_number_may_have_a_point(api):
    field = "max_output_tokens" if api == "responses" else "max_tokens"
    limit = (
        pipeline("k2")
        .job(request_in(api, *HELLO, **{field: 20.0}), api)
        .generation.sampling.max_tokens
    )
    assert (limit, type(limit)) == (20, int)


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (
            "chat",
            lambda mode, names: {
                "allowed_tools": {
                    "mode": mode,
                    "tools": [{"type": "function", "function": {"name": n}} for n in names],
                }
            },
        ),
        (
            "responses",
            lambda mode, names: {
                "mode": mode,
                "tools": [{"type": "function", "name": n} for n in names],
            },
        ),
    ],
)
def test_allowed_tools_narrows_the_grammar_and_leaves_the_prompt(api, choice):
    kimi, request = pipeline("k2.6", enforce_schemas=False), request_in(api, *HELLO)
    other = {"type": "function", "name": "erase", "parameters": WEATHER["function"]["parameters"]}
    request["tools"].append(other)

    def allowing(mode, *names):
        return request | {"tool_choice": {"type": "allowed_tools"} | choice(mode, names)}

    for mode in ("auto", "required"):
        constraints = kimi.constraints(allowing(mode, "erase"), api)
        assert [tool.name for tool in constraints.tools] == ["erase"] and constraints.need_grammar
        assert constraints.must_call == (mode == "required")
    assert kimi.text(allowing("auto", "erase"), api) == kimi.text(request, api)
    assert kimi.constraints(allowing("auto"), api).forbids_calls
    assert "'missing'" in refusal(kimi, allowing("auto", "missing"), api)
    assert "required" in refusal(kimi, allowing("required"), api)
