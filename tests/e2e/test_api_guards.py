"""Limits, bad input, and clients that stall, leave or stop reading."""

import asyncio
import contextlib
import gzip
import json
import socket
from random import Random

import httpx
import pytest
import zstandard

from loadtest.harness.servers import wait_for
from loadtest.harness.wire import http_request, send
from tests.e2e.client import CHAT, KEYS, get, post, scripted, wait_until_idle
from tests.e2e.request_log import request_lines
from tests.support import HELLO, pipeline, tool, tool_with


def status_after(server, head):
    """The status that a request gets from its head alone."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(head.encode() + b"\r\nHost: localhost\r\n\r\n")
        return int(connection.recv(4096)[9:12])


def test_every_route_but_health_needs_a_key(server):
    assert get(server, "/health", key=None).status_code == 200
    assert httpx.head(f"{server.url}/health", trust_env=False).status_code == 200
    for path in ("/v1/models", "/metrics", "/version", "/openapi.json"):
        assert get(server, path, key=None).status_code == 401
        assert get(server, path, key=KEYS[1]).status_code == 200
    for path in (CHAT, "/tokenize", "/v1/messages", "/v1/messages/count_tokens", "/v1/responses"):
        response = post(server, {"messages": HELLO}, path, key="wrong-key")
        assert response.status_code == 401 and "wrong-key" not in response.text


def test_the_key_and_the_size_are_checked_before_the_body_comes(server):
    head = f"POST {CHAT} HTTP/1.1\r\nContent-Length: {1 << 30}"
    assert status_after(server, head) == 401
    assert status_after(server, f"{head}\r\nAuthorization: Bearer {KEYS[0]}") == 413


def test_an_upload_that_stops_halfway_gets_a_408(server):
    head = f"POST {CHAT} HTTP/1.1\r\nContent-Length: 100\r\nAuthorization: Bearer {KEYS[0]}"
    assert status_after(server, head) == 408


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)]
)
def test_a_compressed_body_is_read_like_a_plain_one_up_to_the_limit(server, encoding, compress):
    body, headers = json.dumps({"messages": HELLO}).encode(), {"content-encoding": encoding}
    plain = post(server, body, "/tokenize").json()
    assert (
        plain["count"]
        and post(server, compress(body), "/tokenize", headers=headers).json() == plain
    )
    assert post(server, compress(b" " * (33 << 20)), headers=headers).status_code == 413


def test_text_survives_tokenize_and_detokenize(server):
    ids = post(server, {"prompt": "Grüß dich"}, "/tokenize").json()["tokens"]
    assert post(server, {"tokens": ids}, "/detokenize").json() == {"prompt": "Grüß dich"}


def test_detokenize_refuses_a_huge_text(server):
    pieces = pipeline("k2.6").vocabulary.pieces
    longest = max(range(163_000), key=lambda token: len(pieces[token]))
    assert post(server, {"tokens": [longest] * 200_000}, "/detokenize").status_code == 413


def test_a_page_on_a_listed_origin_may_call_the_api(server):
    origin = {"origin": "https://app.example"}
    asking = origin | {"access-control-request-method": "POST"}
    preflight = httpx.options(server.url + CHAT, headers=asking, trust_env=False)
    reply = post(server, {"messages": HELLO, "max_tokens": 1, "stream": True}, headers=origin)
    for response in (preflight, reply):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == origin["origin"]


SLOW_PATTERN = {"type": "string", "pattern": "^(a{1,900}b?){1,900}(c{1,900}){1,900}$"}


@pytest.mark.parametrize(
    "body",
    [
        b'{"messages": [{"role": "user", "content": "\xff"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "top_p": NaN}',
        b"[" * 100_000,
        b"",
    ],
    ids=lambda body: str(body)[-30:],
)
def test_a_body_that_is_not_json_gets_a_400_that_says_so(server, body):
    response = post(server, body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "body") and "JSON" in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": "\ud83d"}]},
        {"messages": [{"role": "user", "content": "a" * (1 << 20)}]},
        {"max_tokens": 10**40},
        {"thinking_token_budget": 10**40},
        {"temperature": 1e-300, "top_p": 1e-300, "top_k": -1, "seed": -(2**63)},
        {"tools": [tool_with({"$ref": "#"})]},
        {"tools": [tool("f", {"a": SLOW_PATTERN})]},
        {"tools": [tool("f", {"a": {"maximum": 10**400, "minLength": 10**30}})]},
    ],
    ids=lambda fields: ascii(fields)[:60],
)
def test_an_odd_but_legal_request_gets_the_models_reply(server, fields):
    response = post(server, scripted(pipeline("k2.6").ids("Hm.", "</think>", "Done."), **fields))
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Done.", "stop")


def endless(token, **fields):
    """Runs for minutes, unless it is aborted."""
    return scripted([token] * 60_000, repetition_detection={}, **fields)


@pytest.mark.parametrize("each", [5, pytest.param(50, marks=pytest.mark.soak)])
def test_disconnects_in_every_phase_leave_nothing_behind(server, each):
    (token,) = pipeline("k2.6").ids(" on")
    requests = [http_request(endless(token, stream=s), key=KEYS[0]) for s in (True, False)]
    rng, earlier = Random(0), len(request_lines(server))

    async def client():
        for _ in range(each):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    send(server.port, rng.choice(requests)), rng.random() ** 2 * 3
                )

    async def crowd():
        await asyncio.gather(*(client() for _ in range(20)))

    asyncio.run(crowd())
    wait_until_idle(server)
    lines = request_lines(server)[earlier:]
    assert {line["outcome"] for line in lines} == {"disconnected"}
    assert any(line.get("tokens", {}).get("completion") for line in lines), "none had reached vLLM"
    assert "never retrieved" not in server.log() + server.replica_logs()


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(server):
    pieces = pipeline("k2.6").vocabulary.pieces
    longest = max(range(163_000), key=lambda token: len(pieces[token]))
    body = endless(longest, stream=True, n=8, logprobs=True, top_logprobs=20)
    earlier = len(request_lines(server))
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(http_request(body, key=KEYS[0]))

        def dropped():
            assert post(server, {"messages": HELLO, "max_tokens": 5}).status_code == 200
            return any(line["outcome"] == "slow_client" for line in request_lines(server)[earlier:])

        wait_for(dropped, 120, "the client to be dropped")
        wait_until_idle(server)
