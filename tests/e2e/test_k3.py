"""K3 on the replay worker, and what a small batch and a small cache bring out."""

import asyncio
import json

from loadtest.chaos import victims
from loadtest.harness.servers import wait_for
from loadtest.harness.wire import RawReply, http_request, send
from tests.e2e.client import TOOLS, assert_fits, disturbed, post, scripted, total
from tests.support import (
    HELLO,
    WEATHER,
    WRITE,
    calls_of,
    fold_chunks,
    pipeline,
    sse_events,
)


def test_a_tool_loop_with_tools_declared_on_a_message(k3):
    messages, ids = [*HELLO, {"role": "system", "tools": TOOLS}], []
    for _ in range(4):
        request = {"messages": messages, "tool_choice": "required"}
        reply = post(k3, request).json()
        choice = reply["choices"][0]
        streamed = fold_chunks(sse_events(post(k3, request | {"stream": True}).content))
        assert calls_of(streamed) == calls_of(choice) != []
        assert reply["usage"]["prompt_tokens"] == len(pipeline("k3").prompt(request).token_ids) - 3
        messages.append(choice["message"])
        for call in choice["message"]["tool_calls"]:
            assert_fits(**call["function"])
            ids.append(call["id"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "done"})
    assert len(set(ids)) == len(ids)


def test_strict_api_refuses_what_moonshot_does(k3):
    assert post(k3, {"messages": HELLO, "top_p": 0.5}).json()["error"]["param"] == "top_p"


def test_tool_calls_are_counted_by_outcome(k3):
    def turn(arguments):
        return pipeline("k3").turn_ids("get_weather", arguments)

    clean = turn('{"city": "Oslo"}')
    requests = {
        "clean": scripted(clean),
        "coerced": scripted(turn('{"city": "Oslo", "days": "3"}')),
        "recovered": scripted(clean[:-10] + clean[-1:]),
        "invalid": scripted(turn('{"days": 3}')),
        "truncated": scripted(clean, max_tokens=len(clean) - 11),
    }

    def counted(outcome):
        return total(k3, "kimi_tool_calls_total", outcome=outcome)

    before = {outcome: counted(outcome) for outcome in requests}
    for request in requests.values():
        assert post(k3, request | {"tools": [WEATHER]}).status_code == 200
    for outcome in requests:
        wait_for(lambda o=outcome: counted(o) > before[o], 60, outcome)


def test_past_capacity_is_a_429_and_the_admitted_finish(k3):
    request = http_request(scripted(pipeline("k3").ids(" on") * 300, max_tokens=300, stream=True))

    async def flood():
        return await asyncio.gather(*(send(k3.port, request) for _ in range(30)))

    replies = asyncio.run(flood())
    refused = [reply for reply in replies if reply.status == 429]
    assert len(refused) == 24
    assert all(b"retry-after: 1" in reply.arrivals[0][1].lower() for reply in refused)
    assert [reply.turn.finish for reply in replies if reply.status != 429] == ["length"] * 6


def test_a_k3_call_keeps_its_id_when_the_only_parser_dies(k3):
    arguments = json.dumps({"path": "a", "content": "line\n" * 200})
    body = scripted(pipeline("k3").turn_ids("write_file", arguments), tools=[WRITE], stream=True)
    (reply,) = disturbed(k3, [body], b"line", victims(k3, "Parser")[0].kill)
    assert [(call.name, call.arguments) for call in reply.turn.calls] == [("write_file", arguments)]
    assert reply.body.count(b'"id":"call_') == 1


def test_a_short_prompt_passes_a_long_prefill(k3):
    def request(text):
        messages = [{"role": "user", "content": text}]
        return http_request({"messages": messages, "max_tokens": 1, "stream": True})

    async def race():
        long = RawReply()
        prefill = asyncio.create_task(send(k3.port, request(" long" * 6_000), long))
        while not long.arrivals:
            await asyncio.sleep(0.01)
        short = await send(k3.port, request("Short."))
        assert short.turn.finish == "length" and not prefill.done()
        assert (await prefill).turn.finish == "length"

    asyncio.run(race())


def test_a_new_session_is_refused_and_the_live_ones_stay_cached_when_the_owner_dies(k3):
    ids = pipeline("k3").turn_ids("get_weather", '{"city": "Oslo"}')
    histories = {name: [{"role": "user", "content": f" {name}" * 10_000}] for name in "abcd"}

    def turn(name, **fields):
        body = scripted(ids, messages=histories[name], tools=[WEATHER], **fields)
        return post(k3, body, headers={"x-session-id": name})

    for name in "ab":
        reply = turn(name).json()["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Sun"}
        histories[name] += [reply, result]
        assert turn(name).status_code == 200

    for name, place in ("c", "number 1"), ("d", "number 2"):
        refusal = turn(name, stream=True)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "server_full")
        assert place in refusal.text and int(refusal.headers["retry-after"]) <= 30
    assert post(k3, {"messages": HELLO, "max_tokens": 2}).status_code == 200
    wait_for(lambda: total(k3, "kimi_conversations", state="waiting") == 2, 60, "the metric")
    assert total(k3, "kimi_conversation_cache_usage") > 0.6

    (owner,) = k3.processes("ray::SessionOwner")
    owner.kill()
    for name in "ab":
        assert turn(name).json()["usage"]["cached_tokens"] > 10_000
    assert "number 2" in turn("d").text
