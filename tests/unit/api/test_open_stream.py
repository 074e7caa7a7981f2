"""A stream that waits and then goes on or fails, as the Ingress sends it and the SDKs read it."""

import anthropic
import httpx2
import openai
import pytest

from app.api.registry import APIS
from app.protocol.errors import ApiError, ErrorCode
from tests.support import HELLO, pipeline, sse_events
from tests.unit.ingress.harness import Ingress, settle

REQUESTS = {
    "chat": {"messages": HELLO},
    "messages": {"messages": HELLO, "max_tokens": 100},
    "responses": {"input": "Hello"},
}
TEXT = 'One\ndata: {"sequence_number": 99}'
FULL = ApiError(429, "It is full.", code=ErrorCode.SERVER_FULL)
DOWN = ApiError(503, "It is down.", code=ErrorCode.UNAVAILABLE)


async def waiting_stream(api, error=None, seconds=60):
    """The bytes of a reply that waits after each of its first two events."""
    kimi, request = pipeline("k2"), REQUESTS[api] | {"stream": True}
    reply = kimi.raw_reply(request, [*kimi.ids(TEXT), kimi.stop], 1, api)
    *first, rest = reply.split(b"\n\n", 2)
    ingress = Ingress()
    client = await ingress.request(request, APIS[api].path)
    for event in first:
        client.turn.write(event + b"\n\n")
        await settle()
        for _ in range(seconds):
            await ingress.tick()
    await (client.turn.fail(error) if error else client.turn.finish(rest))
    assert client.ended
    return client.body


def accumulated_text(api, body):
    """What the API's own SDK makes of a stream."""
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=body))
    options = {"api_key": "none", "http_client": httpx2.Client(transport=transport)}
    request = REQUESTS[api] | {"model": "kimi"}
    if api == "messages":
        with anthropic.Anthropic(**options).messages.stream(**request) as stream:
            return stream.get_final_text()
    if api == "responses":
        with openai.OpenAI(**options).responses.stream(**request) as stream:
            return stream.get_final_response().output_text
    with openai.OpenAI(**options).chat.completions.stream(**request) as stream:
        return stream.get_final_completion().choices[0].message.content


@pytest.mark.parametrize("api", REQUESTS)
async def test_keep_alives_do_not_change_what_an_sdk_reads(api):
    assert accumulated_text(api, await waiting_stream(api)) == TEXT


@pytest.mark.parametrize(("api", "name"), [("messages", "ping"), ("responses", "keepalive")])
async def test_only_a_long_wait_gets_events_beside_its_comments(api, name):
    short, long = await waiting_stream(api, seconds=29), await waiting_stream(api, seconds=60)
    assert b": waiting" in short and name.encode() not in short
    assert [event["type"] for event in sse_events(long)].count(name) == 4


@pytest.mark.parametrize("api", REQUESTS)
async def test_an_error_makes_the_sdk_raise_with_its_message(api):
    body = await waiting_stream(api, DOWN)
    with pytest.raises((openai.APIError, anthropic.APIError), match=DOWN.message):
        accumulated_text(api, body)


@pytest.mark.parametrize("error", [FULL, DOWN])
async def test_a_message_fails_with_the_type_that_claude_code_retries(error):
    last = sse_events(await waiting_stream("messages", error))[-1]
    assert last["error"]["type"] == "overloaded_error"


@pytest.mark.parametrize(("error", "code"), [(FULL, "rate_limit_exceeded"), (DOWN, "server_error")])
async def test_a_response_fails_under_its_own_id_and_numbers(error, code):
    events = sse_events(await waiting_stream("responses", error))
    assert [event["sequence_number"] for event in events] == [0, 0, 0, 1, 1, 1, 2, 3]
    assert events[-2]["error"]["retry_after"] >= 1
    assert events[-1]["type"] == "response.failed"
    failure = {"status": "failed", "error": {"code": code, "message": error.message}}
    assert events[-1]["response"] == events[0]["response"] | failure


@pytest.mark.parametrize(
    ("agent", "status"),
    [("codex_exec/0.177.3", 503), ("claude-cli/2.1.358", 503), ("OpenAI/Python", 429)],
)
async def test_a_full_server_refuses_each_client_with_the_status_that_it_waits_well_on(
    agent, status
):
    client = await Ingress().request(user_agent=agent)
    await client.turn.fail(FULL)
    assert (client.status, client.json()["error"]["message"]) == (status, FULL.message)
    assert "retry-after" in client.headers
