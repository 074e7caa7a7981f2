"""What every API shares: the model's names, priority, long prompts and the model's faults."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from app.api.json_object import readable_object
from app.api.openapi import openapi_document
from app.api.registry import APIS
from app.parser.reply import Reply
from app.protocol.context import Caller, RequestContext
from app.protocol.errors import ApiError, ConfigError
from app.protocol.stream import Step
from tests.agent_requests import request_in, user
from tests.support import HELLO, WEATHER, Pipeline, calls_of, fold_chunks, image_part, pipeline

each_api = pytest.mark.parametrize("api", APIS)


def saying(api, text="Hello", **fields):
    return (
        {"prompt": text} | fields if api == "completions" else request_in(api, user(text), **fields)
    )


@each_api
def test_any_listed_name_is_served_and_repeated_in_the_reply(api):
    kimi = Pipeline("k2", served_model_name=["claude-*", "kimi", "a[1m]?"])
    for name in ("kimi", "claude-haiku-4-5[1m]", "a[1m]?"):
        assert kimi.job(saying(api, model=name), api).reply.model == name
    assert kimi.job(saying(api), api).reply.model == "kimi"
    for name in ("claude", "a1b", "claude-" + "x" * 300):
        with pytest.raises(ApiError, match=r"'claude-\*', 'kimi'") as refusal:
            kimi.job(saying(api, model=name), api)
        assert refusal.value.status == 404


def test_a_list_of_names_cannot_be_empty():
    with pytest.raises(ConfigError, match=r"served_model_name.*at least one"):
        Pipeline("k2", served_model_name=[])


@each_api
def test_a_requests_priority_can_only_lower_the_callers(api):
    context = RequestContext("id", Caller(priority=5))
    asked = [None, 9, 2, -(2**62)]
    jobs = [pipeline("k2").job(saying(api, priority=p), api, context=context) for p in asked]
    assert [job.priority for job in jobs] == [5, 5, 2, -1_000]


@each_api
def test_a_prompt_is_refused_with_its_exact_length_when_it_leaves_no_room(api):
    kimi, request = pipeline("k3"), saying(api, "word " * 500)
    length = kimi.prompt(request, api).length
    assert kimi.job(request, api, context_length=length + 1).generation.prompt_tokens == length
    with pytest.raises(ApiError, match=f"prompt is too long: {length} tokens > {length - 1} max"):
        kimi.job(request, api, context_length=length)


@each_api
def test_a_huge_prompt_is_refused_without_being_tokenized(api, monkeypatch):
    kimi, encoded = Pipeline("k2"), []
    encode = kimi.vocabulary.encode
    monkeypatch.setattr(kimi.vocabulary, "encode", lambda t: encoded.append(len(t)) or encode(t))
    with pytest.raises(ApiError, match="too long") as refusal:
        kimi.job(saying(api, " word" * 1_000_000), api, context_length=8_192)
    assert sum(encoded) < 500_000
    assert int(re.search(r"\d+", refusal.value.message)[0]) == pytest.approx(1e6, rel=0.01)


def test_a_refused_prompt_leaves_nothing_partial_in_the_cache():
    request = {"messages": [user(f"{n} " * 300) for n in range(9)]}
    kimi = Pipeline("k3")
    with pytest.raises(ApiError, match="too long"):
        kimi.job(request, context_length=500)
    assert kimi.prompt(request).ids == Pipeline("k3").prompt(request).ids


@each_api
def test_repetition_detection_is_the_requests_or_else_the_operators(api):
    def detection(kimi, **fields):
        found = kimi.job(saying(api, **fields), api).generation.sampling.repetition_detection
        return found["max_pattern_size"], found["min_count"]

    own = {"max_pattern_size": 8, "min_count": 30}
    assert detection(pipeline("k2")) == (100, 2_500)
    assert detection(pipeline("k2"), repetition_detection=own) == (8, 30)
    assert detection(pipeline("k2"), repetition_detection={}) == (0, 0)
    assert detection(Pipeline("k2", repetition_detection=own)) == (8, 30)


@pytest.mark.parametrize(
    ("parts", "finish", "counted", "ending"),
    [
        (["Hm", "</think>", "Yes"], "stop", "stop", ("stop", None)),
        (["Hm", "</think>", " \n"], "stop", "empty", ("stop", None)),
        (["a a a"], "repetition", "repetition", ("length", "repetition_detected")),
    ],
)
def test_empty_and_repeating_turns_are_counted(parts, finish, counted, ending):
    kimi = pipeline("k2.6")
    reply = Reply(kimi.replying, kimi.job({"messages": HELLO}).reply)
    (choice,) = json.loads(reply.feed(Step(0, 0, kimi.ids(*parts), finish)))["choices"]
    assert reply.finishes == [counted]
    assert (choice["finish_reason"], choice.get("stop_reason")) == ending


def closing(*tags):
    return [part for tag in tags for part in ("<|close|>", tag, "<|sep|>")]


@pytest.mark.parametrize(
    ("family", "parts", "content"),
    [
        ("k3", ["March.", *closing("response", "message"), "<|end_of_msg|>"], "March."),
        ("k3", ["March.", *closing("message"), "<|end_of_msg|>"], "March."),
        ("k3", ["March.", "<|end_of_msg|>"], "March."),
        ("k2.6", ["March.", "<|im_end|>"], "March."),
        ("k3", ["March.", *closing("think", "message"), "<|end_of_msg|>"], ""),
        ("k3", ["March."], ""),
    ],
)
def test_an_answer_written_in_unclosed_reasoning_is_sent_as_content(family, parts, content):
    kimi, request = pipeline(family), {"messages": HELLO}
    choice = kimi.choice(request, kimi.ids(*parts))
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
        "March.",
        content,
    )
    assert fold_chunks(kimi.chunks(request, kimi.ids(*parts))) == choice


def test_an_answer_written_in_reasoning_may_be_followed_by_calls():
    kimi = pipeline("k3")
    ids = [*kimi.ids("Wait.", *closing("response")), *kimi.call_ids("get_weather", "{}"), kimi.stop]
    choice = kimi.choice({"messages": HELLO, "tools": [WEATHER]}, ids)
    assert (choice["message"]["content"], calls_of(choice)) == ("Wait.", [("get_weather", "{}")])


@each_api
def test_the_openapi_document_describes_real_requests(api):
    document = json.loads(json.dumps(openapi_document("1")))
    body = document["paths"][APIS[api].path]["post"]["requestBody"]["content"]["application/json"]
    request = Draft202012Validator(body["schema"] | {"components": document["components"]})
    request.validate(saying(api, stream=True))
    assert not request.is_valid({}) and not request.is_valid(saying(api, top_p=7))


@pytest.mark.parametrize("family", ["k2.6", "k3"])
def test_tokenize_counts_an_image_as_usage_does(family):
    kimi, request = pipeline(family), {"messages": [user([image_part(280, 280)])]}
    job, answer = kimi.job(request), kimi.tokenize(request)
    assert answer["counted"] == job.generation.prompt_tokens - job.reply.uncounted_tokens
    assert answer["tokens"].count(kimi.vocabulary.control["<|media_pad|>"]) == 100


@pytest.mark.parametrize(
    "end", [r"\u", r"\ud8", r"\ud83d", "\\ud83d\\", r"\ud83d\ude", r'\ud83d"}']
)
def test_a_call_cut_inside_an_escaped_emoji_keeps_its_arguments(end):
    arguments = readable_object('{"path": "a", "content": "hi ' + end)
    assert (arguments["path"], arguments["content"].rstrip("\ufffd")) == ("a", "hi ")
