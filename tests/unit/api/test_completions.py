"""/v1/completions, and the routes that turn text into ids and back."""

import json

import openai
import pytest

from app.api.tokens import DETOKENIZE, tokenizer_info
from app.parser.reply import Reply
from app.protocol.errors import ApiError
from app.protocol.stream import Step
from tests.support import HELLO, WEATHER, pipeline, sse_events


def job(fields, family="k2.6"):
    return pipeline(family).job(fields, "completions")


def choice(fields, *parts, family="k2.6"):
    kimi, request = pipeline(family), {"prompt": "x"} | fields
    whole = kimi.whole(request, kimi.ids(*parts), "completions")
    chunks = [c["choices"][0] for c in kimi.chunks(request, kimi.ids(*parts), 1, "completions")]
    (result,) = openai.types.Completion.model_validate(whole).choices
    assert "".join(chunk["text"] for chunk in chunks) == result.text
    assert chunks[0]["text"], "a benchmark takes the first chunk for the first token"
    return result.text, result.finish_reason


def test_every_form_of_one_prompt_gives_its_ids_and_nothing_more():
    ids = pipeline("k2.6").ids("<|im_user|>", "Hi", "<think>")
    text = "<|im_user|>Hi<think>"
    for prompt in (text, [text], ids, [ids]):
        generation = job({"prompt": prompt}).generation
        assert (memoryview(generation.prompt).cast("i").tolist(), generation.grammar) == (ids, None)


def test_the_defaults_are_openais():
    sampling = job({"prompt": "x"}).generation.sampling
    assert (sampling.max_tokens, sampling.temperature, sampling.top_p) == (16, None, None)
    assert job({"prompt": "x", "max_tokens": None}).generation.sampling.max_tokens is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "prompt: Field required"),
        ({"prompt": ""}, "not empty"),
        ({"prompt": [[]]}, "not empty"),
        ({"prompt": ["a", "b"]}, "list of prompts"),
        ({"prompt": [1, "a"]}, r"prompt\[1\]"),
        ({"prompt": [200_000]}, "outside the vocabulary"),
        ({"prompt": "x", "suffix": "y"}, "suffix"),
        ({"prompt": [1] * 16_385, "echo": True, "logprobs": 1}, "limits.prompt_logprobs"),
    ],
)
def test_a_bad_request_names_its_cause(fields, cause):
    with pytest.raises(ApiError, match=cause):
        job(fields)


def test_markers_are_spelled_and_other_control_tokens_only_on_request():
    parts = ("a", "</think>", "b", "<|im_user|>", "<|im_end|>")
    assert choice({}, *parts) == ("a</think>b", "stop")
    assert choice({"skip_special_tokens": False}, *parts) == ("a</think>b<|im_user|>", "stop")
    assert (
        choice({}, "a", "<|close|>", "think", "<|sep|>", family="k3")[0] == "a<|close|>think<|sep|>"
    )


def test_stop_strings_wait_for_min_tokens_and_ignore_eos_passes_the_stop_token():
    assert choice({"stop": " two"}, "one two one two one") == ("one", "stop")
    assert choice({"stop": " two", "min_tokens": 2}, "one two one two one")[0] == "one two one"
    assert choice({"ignore_eos": True}, "a", "<|im_end|>", "b") == ("ab", "length")


def test_ignore_eos_in_chat_goes_on_without_the_grammar_or_repetition_detection():
    kimi, request = pipeline("k2"), {"messages": HELLO, "tools": [WEATHER], "ignore_eos": True}
    made = kimi.job(request)
    assert (made.generation.grammar, made.adaptations) == (None, ["grammar_dropped"])
    assert made.generation.sampling.repetition_detection is None
    assert kimi.choice(request, kimi.ids("a", "<|im_end|>", "b"))["message"]["content"] == "ab"


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_as_lm_eval_reads_it(stream):
    kimi = pipeline("k2.6")
    ids, (other,) = kimi.ids("Sun", "🌤"), kimi.ids(" set")
    made = job({"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": 1, "stream": stream})
    assert made.generation.sampling.prompt_logprobs == 1
    rows = [([token, other], [-2.0, -1.0]) for token in ids[1:]]
    step = Step(0, 0, [kimi.stop], "stop", [([kimi.stop] * 2, [-0.5] * 2)], rows)
    data = Reply(kimi.replying, made.reply).feed(step)
    choices = [
        chunk["choices"][0] for chunk in (sse_events(data) if stream else [json.loads(data)])
    ]

    def column(name):
        return [value for c in choices if c["logprobs"] for value in c["logprobs"][name]]

    assert "".join(c["text"] for c in choices) == "Sun🌤"
    assert column("token_logprobs") == [None, -2, -2, -2, -0.5]
    assert column("top_logprobs")[1] == {" set": -1, "bytes:\\xf0\\x9f": -2}
    assert (column("tokens")[-1], column("text_offset")) == ("<|im_end|>", [0, 3, 4, 4, 4])


@pytest.mark.parametrize("family", ["k2.6", "k3"])
def test_a_remote_tokenizer_finds_the_end_token_and_gets_its_text_back(family):
    kimi = pipeline(family)

    def ask(api, **body):
        return kimi.tokenize(body, api)

    end = tokenizer_info(kimi.family)["eos_token"]
    ids = ask("chat", prompt=f"{end}é", add_special_tokens=False)["tokens"]
    assert ids[0] == kimi.stop and ask(DETOKENIZE, tokens=ids) == {"prompt": f"{end}é"}
    assert ask("chat", prompt=end)["tokens"] == [kimi.stop]
    with pytest.raises(ApiError, match="outside the vocabulary"):
        ask(DETOKENIZE, tokens=[200_000])
