"""Other servers' and other APIs' ways to say a thing, in each API."""

import json
from array import array

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from app.protocol.context import Caller, RequestContext
from app.protocol.errors import ApiError
from tests.agent_requests import CONVERSATION_APIS, EVERY_FAMILY, exchange, request_in, user
from tests.support import HELLO, WEATHER, pipeline, tool_with

each_api = pytest.mark.parametrize("api", CONVERSATION_APIS)
SCHEMA = {"type": "object", "properties": {"time": {"type": "integer", "description": "Minutes"}}}
ANSWER = {"role": "assistant", "content": "Hi"}
HOSTED = {
    "chat": {"web_search_options": {}},
    "messages": {"mcp_servers": [{"type": "url", "name": "docs"}]},
    "responses": {"tools": [{"type": "file_search"}]},
}


def job(api, *items, family="k2.6", **fields):
    return pipeline(family).job(request_in(api, *(items or HELLO), **fields), api)


def text(api, *items, family="k2.6", **fields):
    return pipeline(family).text(request_in(api, *(items or HELLO), **fields), api)


@each_api
@pytest.mark.parametrize(
    "switch",
    [
        lambda on: {"reasoning": {"enabled": on}},
        lambda on: {"reasoning": {"effort": "low" if on else "none"}},
        lambda on: {"reasoning_effort": "low" if on else "none"},
        lambda on: {"thinking": {"type": "enabled" if on else "disabled"}},
        lambda on: {"thinking": on},
        lambda on: {"think": on},
        lambda on: {"enable_thinking": on},
        lambda on: {"chat_template_kwargs": {"thinking": on}},
    ],
)
def test_every_thinking_switch_works_in_every_api(api, switch):
    assert text(api, **switch(True)).endswith("<think>")
    assert text(api, **switch(False)).endswith("<think></think>")


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_messages_thinks_only_on_request(family):
    kimi = pipeline(family, strict_api=True)
    ids = kimi.ids("Hi")
    assert kimi.whole({"messages": HELLO}, ids, "messages")["content"][0]["type"] == "text"


@each_api
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_left_out_of_the_reply(api, fields):
    kimi, request = pipeline("k2.6"), request_in(api, *HELLO, thinking=True, **fields)
    for stream in (True, False):
        ids = kimi.ids("Ponder", "</think>", "Hi")
        reply = kimi.raw_reply(request | {"stream": stream}, ids, api=api)
        assert b"Hi" in reply and b"Ponder" not in reply


@each_api
@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
        {"json_schema": SCHEMA},
    ],
)
def test_an_answer_schema_is_read_wherever_it_is(api, fields):
    assert (
        pipeline("k2.6").constraints(request_in(api, *HELLO, **fields), api).answer.schema == SCHEMA
    )


@each_api
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_an_answer_schema_is_shown_once_after_the_last_message(api, family):
    format = {"type": "json_schema", "schema": SCHEMA, "description": "A trip"}
    plain, shown = text(api, family=family), text(api, family=family, text={"format": format})
    before, _, after = shown.partition("Hello")
    assert plain.startswith(before) and after.count("Minutes") == after.count("A trip") == 1


@pytest.mark.parametrize("strict", [True, False])
def test_the_replay_worker_knows_only_a_schema_that_the_model_is_shown(strict):
    kimi, schema = pipeline("k2.6", worker="replay"), SCHEMA | {"required": ["time"]}
    format = {"type": "json_schema", "json_schema": {"name": "trip", "schema": schema}}
    context = RequestContext("id", Caller(strict_api=strict))
    generation = kimi.job(
        {"messages": HELLO, "response_format": format}, context=context
    ).generation
    for ids in (generation.prompt, generation.choices[0].worker_args["script"]):
        assert ('"time"' in kimi.vocabulary.decode(array("i", ids))) != strict


def test_a_keys_strictness_is_its_own():
    request = {"messages": [user([{"type": "input_audio"}]), ANSWER, *HELLO]}
    assert pipeline("k2.6").job(request).adaptations == ["part_replaced"]
    with pytest.raises(ApiError, match="input_audio"):
        pipeline("k2.6").job(request, context=RequestContext("id", Caller(strict_api=True)))


@each_api
def test_a_hosted_tool_is_refused_alone_and_else_named_to_the_model(api):
    with pytest.raises(ApiError, match="cannot search"):
        job(api, **{"tools": []} | HOSTED[api])
    fields = HOSTED[api] | {"tools": [WEATHER, *HOSTED[api].get("tools", ())]}
    first, later = text(api, **fields), text(api, *HELLO, ANSWER, user("And?"), **fields)
    assert "cannot run here" in first and later.startswith(first.rpartition("<|im_assistant|>")[0])
    assert "hosted_tool_dropped" in job(api, **fields).adaptations


def test_an_item_that_cannot_be_read_is_named_to_the_model_or_refused_if_it_is_last():
    reference = {"type": "item_reference", "id": "msg_1"}
    assert "item_reference was left out" in text("responses", *HELLO, reference, user("And?"))
    with pytest.raises(ApiError, match=r"input\[1\]: .*item_reference"):
        job("responses", *HELLO, reference)


@each_api
@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
def test_a_limit_has_any_of_its_names_and_minus_one_is_none(api, limit):
    limits = [job(api, **{limit: value}).generation.sampling.max_tokens for value in (7, -1)]
    assert limits == [7, None]


@each_api
def test_values_that_mean_no_setting_are_absent(api):
    unset = {"stop": "", "seed": -1, "tool_choice": "", "response_format": {}, "model": ""}
    assert job(api, **unset).generation == job(api).generation


@each_api
def test_another_apis_fields_and_messages_are_read(api):
    fields = {"thinking": True, "stop_sequences": ["END"], "top_k": 3}
    history = [*HELLO, *exchange("chat", "a", "Rain")]
    own = text("chat", {"role": "system", "content": "Be brief."}, *history)
    for name in ("system", "instructions"):
        assert text(api, *history, **{name: "Be brief."}, **fields, tools=[WEATHER]) == own
    served = job(api, **fields)
    assert (served.reply.stop, served.generation.sampling.top_k) == (["END"], 3)


@each_api
def test_think_tags_in_the_history_are_reasoning(api):
    tagged = {"role": "assistant", "content": "<think>Why</think>\nHi"}
    prompt = text(api, *HELLO, tagged, user("And?"), family="k3", thinking=True)
    assert "<|open|>think<|sep|>Why<|close|>" in prompt and "response<|sep|>Hi<" in prompt


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_text_blocks_do_not_run_together(api):
    blocks = [{"type": "text", "text": words} for words in ("One", "Two ", "three")]
    assert "One\nTwo three" in text(api, user(blocks))


@each_api
def test_upper_case_types_are_lowered_but_not_in_data(api):
    kind = {"type": "STRING", "default": {"type": "STRING"}}
    tools = [tool_with({"type": "OBJECT", "properties": {"default": kind}})]
    (read,) = pipeline("k2.6").constraints(request_in(api, *HELLO, tools=tools), api).tools
    assert read.parameters == {
        "type": "object",
        "properties": {"default": kind | {"type": "string"}},
    }


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_token_ids_are_returned(api):
    kimi, request = pipeline("k2"), {"messages": HELLO, "prompt": "Hi", "return_token_ids": True}
    ids, prompt = [*kimi.ids("One two"), kimi.stop], kimi.prompt(request, api).token_ids
    (choice,) = kimi.whole(request, ids, api)["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt, ids)
    parts = [c for chunk in kimi.chunks(request, ids, api=api) for c in chunk["choices"]]
    assert [token for part in parts for token in part.get("token_ids", ())] == ids
    assert [part["prompt_token_ids"] for part in parts if "prompt_token_ids" in part] == [prompt]


def test_a_compaction_gives_one_item_that_restores_its_summary():
    kimi = pipeline("k2.6")
    request = request_in("responses", *HELLO, ANSWER, {"type": "compaction_trigger"})
    assert kimi.constraints(request, "responses").forbids_calls
    ids = [*kimi.ids("Hm", "</think>", "We said hello."), kimi.stop]
    events = kimi.chunks(request, ids, api="responses")
    (item,) = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert item["type"] == "compaction" and "We said hello." in text("responses", item, *HELLO)


@pytest.mark.parametrize(("api", "model"), [("chat", ChatCompletion), ("responses", Response)])
def test_a_whole_reply_fits_openais_type(api, model):
    kimi = pipeline("k2.6")
    ids = kimi.turn_ids("get_weather", '{"city": "Oslo"}')
    model.model_validate_json(kimi.raw_reply(request_in(api, *HELLO), ids, api=api), strict=True)


def test_what_an_agent_appends_to_a_request_is_adapted():
    unknown = {"type": "from_a_newer_client"}
    assert job("responses", *HELLO, unknown).adaptations == ["item_skipped"]
    system = {"role": "system", "content": [unknown, {"type": "image_url", "image_url": "AAAA"}]}
    assert job("messages", *HELLO, system).adaptations == ["part_replaced"]
