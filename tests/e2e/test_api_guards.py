"""Keys, limits, bad input, and clients that go away or stop reading."""

import asyncio
import contextlib
import socket
from random import Random

import pytest

from loadtest.servers import wait_for
from loadtest.wire import http_request, send
from tests.e2e.client import CHAT, KEYS, get, post, scripted, total, wait_until_idle
from tests.support import HELLO, pipeline, tool, tool_with


def status_after(server, head):
    """The status that a request gets from its head alone."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(head.encode() + b"\r\nHost: localhost\r\n\r\n")
        return int(connection.recv(4096)[9:12])


def test_every_route_but_health_needs_a_key(server):
    assert get(server, "/health", key=None).status_code == 200
    assert get(server, "/v1/models", key=None).status_code == 401
    for path in (CHAT, "/tokenize", "/v1/messages", "/v1/messages/count_tokens", "/v1/responses"):
        response = post(server, {"messages": HELLO}, path, key="wrong-key")
        assert response.status_code == 401 and "wrong-key" not in response.text
    assert get(server, "/v1/models", key=KEYS[1]).status_code == 200


def test_the_key_and_the_size_are_checked_before_the_body_comes(server):
    head = f"POST {CHAT} HTTP/1.1\r\nContent-Length: {1 << 30}"
    assert status_after(server, head) == 401
    assert status_after(server, f"{head}\r\nAuthorization: Bearer {KEYS[0]}") == 413


def test_one_key_cannot_see_anothers_cache_hits(server):
    request = {"messages": [{"role": "user", "content": "private " * 200}], "max_tokens": 1}
    keys = (KEYS[0], KEYS[1], KEYS[0])
    hits = [post(server, request, key=key).json()["usage"]["cached_tokens"] for key in keys]
    assert hits[:2] == [0, 0] and hits[2] > 150


def test_the_request_id_is_in_every_log_and_the_callers_text_in_none(server):
    secret = "confidential-9f3a"
    odd = tool(secret, {secret: {"type": "integer", "multipleOf": 7}})
    request = {"messages": [{"role": "user", "content": secret}], "tools": [odd]}
    assert post(server, request | {"top_p": secret}).status_code == 400
    response = post(server, request, headers={"x-request-id": secret})
    request_id = response.headers["x-request-id"]
    assert secret not in str(response.headers)
    for stage in ("Ingress", "Renderer", "Parser", "Engine"):
        wait_for(lambda stage=stage: request_id in server.replica_logs(stage), 20, stage)
    everything = server.log() + server.replica_logs() + server.metrics()
    assert secret not in everything and KEYS[0] not in everything


SLOW_PATTERN = {"type": "string", "pattern": "^(a{1,900}b?){1,900}(c{1,900}){1,900}$"}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', 400),
        (b'{"messages": [{"role": "user", "content": "\\ud83d"}], "max_tokens": 2}', 200),
        (b'{"messages": [{"role": "user", "content": "a"}], "top_p": NaN}', 400),
        (b"[" * 100_000, 400),
        (b"", 400),
        ({"max_tokens": 10**40}, 200),
        ({"thinking_token_budget": 10**40}, 200),
        ({"temperature": 1e-300, "top_p": 1e-300, "top_k": -1, "seed": -(2**63)}, 200),
        ({"tools": [tool_with({"$ref": "#"})]}, 200),
        ({"tools": [tool("f", {"a": SLOW_PATTERN})], "max_tokens": 200}, 200),
        ({"tools": [tool("f", {"a": {"maximum": 10**400, "minLength": 10**30}})]}, 200),
        ({"messages": [{"role": "user", "content": "a" * (1 << 20)}], "max_tokens": 1}, 200),
    ],
    ids=lambda value: str(value)[:60],
)
def test_odd_input_gets_a_reply_or_a_400(server, body, status):
    response = post(server, {"messages": HELLO} | body if isinstance(body, dict) else body)
    assert response.status_code == status, response.text


def test_r39_a_thousand_disconnects_leave_nothing_behind(server):
    endless = pipeline("k2.6").ids(" on") * 60_000  # four minutes, unless it is aborted
    requests = [http_request(scripted(endless, stream=s), key=KEYS[0]) for s in (True, False)]
    rng, before = Random(0), total(server, "vllm_generation_tokens_total")

    async def client():
        for _ in range(50):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    send(server.port, rng.choice(requests)), rng.random() ** 2 * 3
                )

    async def crowd():
        await asyncio.gather(*(client() for _ in range(20)))

    asyncio.run(crowd())
    assert total(server, "vllm_generation_tokens_total") > before, "some had reached vLLM"
    wait_until_idle(server)


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(server):
    kimi = pipeline("k2.6")
    longest = max(range(163_000), key=lambda token: len(kimi.vocabulary.pieces[token]))
    body = scripted([longest] * 60_000, stream=True, n=8, logprobs=True, top_logprobs=20)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(http_request(body, key=KEYS[0]))

        def dropped():
            assert post(server, {"messages": HELLO, "max_tokens": 5}).status_code == 200
            return total(server, "kimi_requests_total", outcome="slow_client")

        wait_for(dropped, 120, "the client to be dropped")
        wait_until_idle(server)
