"""Parsing only what is new in a request gives what parsing all of it would."""

import json
from random import Random

import pytest
from msgspec.structs import replace

from app.api.body import read_json
from app.api.reading import Reading
from app.api.registry import APIS
from app.config.limits import Limits
from app.protocol.errors import ApiError
from app.renderer import history
from tests.support import WEATHER, WRITE, anthropic_tools, call, image_part, responses_tools

LIMITS = Limits(messages=30)
COMMON = [
    {"role": "user", "content": '"}], "messages": [é'},
    {"role": "assistant", "content": "Well"},
    {"role": "user", "content": [image_part(2, 2), {"type": "input_audio"}]},
    {"role": "user", "content": "cut \ud83c"},
]
ITEMS = {
    "chat": [
        {"role": "assistant", "tool_calls": [call("a")]},
        {"role": "tool", "tool_call_id": "a", "content": "sunny"},
        {"role": "system", "tools": [WRITE]},
        {"role": "assistant", "content": "Well", "partial": True},
    ],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "is_error": True}],
        },
        {"role": "user", "content": [{"type": "tool_reference", "tool_name": "write_file"}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]},
    ],
    "responses": [
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "additional_tools", "tools": responses_tools([WRITE])},
        {"type": "item_reference", "id": "rs_1"},
    ],
}
TOOLS = {
    "chat": [WEATHER],
    "messages": [
        *anthropic_tools([WEATHER]),
        anthropic_tools([WRITE])[0] | {"defer_loading": True},
    ],
    "responses": [*responses_tools([WEATHER]), {"type": "web_search"}],
}
ENDINGS = ["}"] * 6 + [', "top_p": 0.5}', ', "top_p": 0}', ', "tools": null}', "", "]}"]


def outcome(read, *arguments):
    try:
        request = read(*arguments)
    except ApiError as error:
        return error.args
    return replace(request, adaptations=request.adaptations.kinds)


@pytest.mark.parametrize("name", ITEMS)
@pytest.mark.parametrize("seed", range(10))
def test_any_sequence_of_bodies_is_read_as_if_each_were_the_first(name, seed):
    rng, api, items, strict = Random(seed), APIS[name], COMMON[:1], seed == 0
    histories = history.Histories(LIMITS, 1 << 24)

    def read_plainly(body):
        return api.read(read_json(body), Reading(LIMITS, strict))

    for _ in range(40):
        sent = items + rng.choices(
            COMMON + ITEMS[name], [9, 9, 3, 1, 9, 9, 5, 5], k=rng.randint(0, 2)
        )
        items = sent if rng.random() < 0.8 else sent[rng.randrange(len(sent)) :]
        sent = sent + [{"role": "robot"}] * (rng.random() < 0.1)
        document = {api.history_field: sent, "tools": TOOLS[name]}
        body = (json.dumps(document, indent=seed % 2 or None)[:-1] + rng.choice(ENDINGS)).encode()
        assert outcome(histories.read, api, body, "", strict) == outcome(read_plainly, body)


@pytest.mark.parametrize("name", ITEMS)
def test_only_new_and_changed_items_are_parsed_and_only_for_the_same_key(name, monkeypatch):
    parsed, api, histories = [], APIS[name], history.Histories(LIMITS, 1 << 24)
    monkeypatch.setattr(history, "parse_json", lambda t: parsed.append(json.loads(t)) or parsed[-1])

    def parsed_for(items, salt="a"):
        parsed.clear()
        body = json.dumps({api.history_field: items, "tools": TOOLS[name]}).encode()
        histories.read(api, body, salt)
        return parsed

    first, reply = COMMON[:2]
    marked = first | {"cache_control": {"type": "ephemeral"}}
    parsed_for([first, reply, marked])
    assert parsed_for([first, reply, first, reply, marked]) == [first, reply, marked]
    assert len(parsed_for([first, reply], salt="b")) == 3
