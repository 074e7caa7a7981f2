"""The load test's reader, on streams that other servers send."""

import json

import pytest
from jsonschema import Draft202012Validator

from app.cli.client.chat_reply import ChatReply, ReceivedCall
from loadtest.agents.faults import faults_of

VALIDATORS = {"f": Draft202012Validator({"type": "object", "required": ["a"]})}


def read(*fragments):
    turn = ChatReply()
    for index, call_id, name, arguments in fragments:
        call = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
        turn.read_line(
            b"data:"
            + json.dumps({"choices": [{"delta": {"tool_calls": [call]}}]}).encode()
            + b"\r\n"
        )
    return turn.calls


def test_index_zero_and_a_fresh_id_in_every_fragment():
    calls = read((0, "1", "f", "{"), (0, "2", None, "}"), (0, "3", "g", "["), (0, "4", "", "]"))
    assert calls == [ReceivedCall("1", "f", "{}"), ReceivedCall("3", "g", "[]")]


def test_interleaved_calls():
    calls = read((0, "1", "f", "{"), (1, "2", "g", "["), (0, None, None, "}"), (1, None, None, "]"))
    assert calls == [ReceivedCall("1", "f", "{}"), ReceivedCall("2", "g", "[]")]


@pytest.mark.parametrize(
    ("turn", "faults", "valid"),
    [
        (ChatReply(calls=[ReceivedCall("1", "f", '{"a": 1}')], finish="tool_calls"), [], 1),
        (ChatReply(calls=[ReceivedCall("1", "f", '{"a"')], finish="length"), [], 0),
        (
            ChatReply(calls=[ReceivedCall("1", "f", "{}")], finish="tool_calls"),
            ["arguments that break the schema"],
            0,
        ),
        (
            ChatReply(calls=[ReceivedCall("1", "g", "{}")], finish="tool_calls"),
            ["an undeclared tool"],
            0,
        ),
        (
            ChatReply(calls=[ReceivedCall("old", "f", '{"a": 1}')], finish="tool_calls"),
            ["a repeated id"],
            0,
        ),
        (ChatReply(content="<|tool_call_begin|>", finish="stop"), ["a marker in text"], 0),
        (ChatReply(content="Hi"), ["a stream with no finish"], 0),
    ],
)
def test_faults_are_named(turn, faults, valid):
    assert faults_of(turn, VALIDATORS, {"old"}) == (faults, valid)
