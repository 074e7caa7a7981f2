"""Strict calls and the repetition guard, on real vLLM. The replay script never changes."""

import json

from tests.e2e.client import post, scripted
from tests.support import WRITE, calls_of, fold_chunks, pipeline, sse_events, tool

TAG = tool("tag", {"ids": {"type": "array", "uniqueItems": True}}, ["ids"], strict=True)


def call(server, declaration, arguments, **fields):
    ids = pipeline("k2.6").turn_ids(declaration["function"]["name"], arguments)
    return post(server, scripted(ids, tools=[declaration], **fields))


def test_a_strict_call_is_delivered_only_if_it_is_valid(server):
    valid = call(server, TAG, '{"ids": [1, 2]}', stream=True, min_tokens=1)
    assert calls_of(fold_chunks(sse_events(valid.content))) == [("tag", '{"ids": [1, 2]}')]
    whole = call(server, TAG, '{"ids": [1, 1]}')
    assert whole.status_code == 422 and "attempts: 4" in whole.text
    streamed = call(server, TAG, '{"ids": [1, 1]}', stream=True)
    assert "attempts: 4" in streamed.text and '"tool_calls"' not in streamed.text


def test_a_call_writes_on_past_vllms_repetition_guard(server):
    arguments = json.dumps({"path": "zeros", "content": " zero" * 2_700})
    [choice] = call(server, WRITE, arguments).json()["choices"]
    assert calls_of(choice) == [("write_file", arguments)]
