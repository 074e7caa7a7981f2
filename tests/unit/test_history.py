"""Reading only a request's new messages gives what reading all of it would."""

import json
from random import Random

import pytest

from app.api.body import read_json
from app.api.chat.request import read_request
from app.config.limits import Limits
from app.protocol.errors import ApiError
from app.renderer.history import SMALLEST_BYTES, Histories
from tests.support import WEATHER, call, image_part

LIMITS = Limits(messages=30)
OPENING = [{"role": "user", "content": "x" * SMALLEST_BYTES}]
ADDITIONS = [
    {"role": "user", "content": '"}], "messages": [é'},
    {"role": "assistant", "tool_calls": [call("a")]},
    {"role": "tool", "tool_call_id": "a", "content": "sunny"},
    {"role": "user", "content": [image_part(2, 2)]},
    {"role": "system", "tools": [WEATHER]},
    {"role": "assistant", "content": "Well", "partial": True},
]
ENDINGS = ["}", "}", ', "n": 2}', ', "n": 0}', ', "messages": [{"role": "user"}]}', "", "]}"]


def read_plainly(body):
    return read_request(read_json(body), LIMITS)


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except ApiError as error:
        return error.args


@pytest.mark.parametrize("seed", range(30))
def test_any_sequence_of_bodies_is_read_as_if_each_were_the_first(seed):
    rng, messages = Random(seed), OPENING
    histories = Histories(read_plainly, LIMITS.messages, 1 << 24)
    for _ in range(40):
        sent = messages + rng.choices(ADDITIONS, [5, 5, 5, 1, 1, 1], k=rng.randint(0, 2))
        messages = sent if rng.random() < 0.8 else sent[: rng.randint(1, len(sent))]
        sent = sent + [{"role": "robot"}] * (rng.random() < 0.1)
        decoy = {"metadata": sent} if seed % 5 == 0 else {}
        text = json.dumps({"model": "kimi"} | decoy | {"messages": sent})
        body = (text[:-1] + rng.choice(ENDINGS)).encode()
        assert outcome(histories.read, body, "") == outcome(read_plainly, body)


def test_only_the_new_messages_are_read_and_only_for_the_same_key():
    sizes = []
    histories = Histories(lambda body: sizes.append(len(body)) or read_plainly(body), 30, 1 << 24)
    for turns, salt in enumerate(["a", "a", "a", "b"]):
        histories.read(json.dumps({"messages": OPENING + ADDITIONS[:turns]}).encode(), salt)
    assert [size > SMALLEST_BYTES for size in sizes] == [True, False, False, True]
