"""A conversation's next turn keeps the cached prefix, and is recognized as its next turn."""

import itertools

import pytest

from tests.agent_requests import CONVERSATION_APIS, EVERY_FAMILY, exchange, request_in, user
from tests.support import HELLO, WRITE, anthropic_tools, pipeline, responses_tools

each_api = pytest.mark.parametrize("api", CONVERSATION_APIS)
each_family = pytest.mark.parametrize("family", EVERY_FAMILY)
ANSWER = {"role": "assistant", "content": "Rain."}


def assert_follows(kimi, api, *requests):
    jobs = [kimi.job(request, api) for request in requests]
    for earlier, later in itertools.pairwise(jobs):
        assert later.generation.prompt.startswith(earlier.generation.prompt)
        assert (
            later.affinity.previous_turn == earlier.affinity.this_turn != later.affinity.this_turn
        )
        assert later.affinity.conversation == earlier.affinity.conversation


@each_api
@each_family
@pytest.mark.parametrize("separator", ["\n", "", None], ids=["line", "joined", "block"])
def test_the_billing_line_reaches_neither_the_prompt_nor_the_keys(api, family, separator):
    def turn(nonce, *items):
        texts = [f"x-anthropic-billing-header: cc_version=1.2; cch={nonce};", "Be brief."]
        texts = texts if separator is None else [separator.join(texts)]
        system = [{"type": "text", "text": text} for text in texts]
        if api == "messages":
            return request_in(api, *items, system=system)
        return request_in(api, {"role": "system", "content": system}, *items)

    kimi, second = pipeline(family), turn("b2", *HELLO, *exchange(api, "a", "Rain"))
    assert_follows(kimi, api, turn("a1", *HELLO), second)
    assert "Be brief." in kimi.text(second, api) and "cch" not in kimi.text(second, api)
    assert kimi.job(second, api).adaptations == ["billing_line_dropped"]


def clearing(keep):
    return {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}}


@pytest.mark.parametrize(
    ("api", "keep", "drop"),
    [
        (
            "chat",
            {"thinking": {"keep": "all"}},
            {"chat_template_kwargs": {"preserve_thinking": False}},
        ),
        ("messages", clearing("all"), clearing({"type": "thinking_turns", "value": 1})),
        ("messages", clearing({"type": "all"}), clearing(None)),
        (
            "responses",
            {"reasoning": {"context": "all_turns"}},
            {"reasoning": {"context": "current_turn"}},
        ),
    ],
)
def test_the_request_or_else_the_operator_keeps_earlier_reasoning(api, keep, drop):
    items = [*HELLO, *exchange(api, "a", "Rain", reasoning="early"), ANSWER, user("More")]

    def kept(fields, **args):
        return "early" in pipeline("k2.6", **args).text(request_in(api, *items, **fields), api)

    assert kept(keep) and kept({}, keep_reasoning=True)
    assert not kept({}) and not kept(drop, keep_reasoning=True)


@each_family
@pytest.mark.parametrize("sent_from_the_start", [False, True])
def test_a_deferred_tool_is_declared_where_it_is_referenced(family, sent_from_the_start):
    kimi, first = pipeline(family), request_in("messages", *HELLO)
    tools = [*first["tools"], anthropic_tools([WRITE])[0] | {"defer_loading": True}]
    first |= {"tools": tools} if sent_from_the_start else {}
    found = [{"type": "tool_reference", "tool_name": "write_file"}]
    history = [*HELLO, *exchange("messages", "a", found)]
    second = request_in("messages", *history, tools=tools)
    third = request_in("messages", *history, *exchange("messages", "b", found), tools=tools)
    assert_follows(kimi, "messages", first, second, third)
    assert "write_file" not in kimi.text(first, "messages")
    assert (
        kimi.text(third, "messages").count("path")
        == kimi.text(second, "messages").count("path")
        > 0
    )
    assert [t.name for t in kimi.constraints(third, "messages").tools] == [
        "get_weather",
        "write_file",
    ]


def test_a_deferred_tool_that_nothing_can_load_is_declared_at_the_top():
    deferred = anthropic_tools([WRITE])[0] | {"defer_loading": True}
    request = request_in("messages", *HELLO)
    request["tools"] += [deferred, {"type": "tool_search_tool_bm25_20251119", "name": "search"}]
    text = pipeline("k3").text(request, "messages")
    assert text.index("write_file") < text.index("Hello")


@each_family
@pytest.mark.parametrize(
    ("api", "loading"),
    [
        ("chat", [{"role": "system", "tools": [WRITE]}]),
        ("responses", [{"type": "additional_tools", "tools": responses_tools([WRITE])}] * 2),
        (
            "responses",
            [{"type": "tool_search_output", "call_id": "a", "tools": responses_tools([WRITE])}],
        ),
    ],
)
def test_a_tool_loaded_later_keeps_the_prefix(family, api, loading):
    kimi, later = pipeline(family), request_in(api, *HELLO, *exchange(api, "a", "Rain"), *loading)
    assert_follows(kimi, api, request_in(api, *HELLO), later)
    assert [tool.name for tool in kimi.constraints(later, api).tools] == [
        "get_weather",
        "write_file",
    ]
    assert kimi.text(later, api).index("Rain") < kimi.text(later, api).index("path")


REMINDER = "<system-reminder>Mind the plan.</system-reminder>"


@each_api
@pytest.mark.parametrize("fields", [{}, {"prompt_cache_key": "k"}])
def test_turns_chain_although_the_agent_edits_its_history(api, fields):
    marked = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    first, second = exchange(api, "a", "Rain"), exchange(api, "b", "Snow")
    histories = [
        [user([marked, {"type": "text", "text": REMINDER}]), {"role": "system", "content": "Now"}],
        [*HELLO, *exchange(api, "a", f"Rain\n\n{REMINDER}"), user("Keep going.")],
        [*HELLO, *first, *second, user(REMINDER)],
        [*HELLO, *exchange(api, "a", "[cleared]", reasoning=""), *second, ANSWER, user("More")],
        [*HELLO, *first, *second, ANSWER, user("More"), ANSWER, user("More")],
    ]
    keys = [pipeline("k2.6").job(request_in(api, *h, **fields), api).affinity for h in histories]
    turns = [key.this_turn for key in keys]
    assert [key.previous_turn for key in keys] == [0, *turns[:-1]]
    assert len({0, *turns}) == 6 and len({key.conversation for key in keys}) == 1


@each_api
def test_conversations_that_share_an_opening_and_a_cache_key_differ(api):
    histories = [
        [*HELLO, user("one")],
        [*HELLO, user("two")],
        [*HELLO, *exchange(api, "a", "one")],
        [*HELLO, *exchange(api, "a", "two")],
        [*HELLO, ANSWER, user("one"), *exchange(api, "a", "same"), *exchange(api, "b", "same")],
        [*HELLO, ANSWER, user("two"), *exchange(api, "a", "same"), *exchange(api, "b", "same")],
    ]
    requests = [request_in(api, *history, prompt_cache_key="k") for history in histories]
    turns = {pipeline("k2").job(r, api, salt).affinity.this_turn for r in requests for salt in "ab"}
    assert len(turns) == 12
