"""A server without keys answers only its own machine, and no site's page."""

import socket

import pytest

from app.config.settings import load_settings
from app.ingress.access.anonymous import AnonymousAccess
from app.protocol.errors import ApiError
from tests.unit.ingress.harness import Ingress

REMOTE, NODE = "203.0.113.7", "203.0.113.8"


async def status(path="/v1/models", peer="127.0.0.1", args=None, **headers):
    ingress = Ingress(**args or {})
    ingress.peer = peer
    return (await ingress.get(path, **headers)).status


@pytest.mark.parametrize(
    ("peer", "headers", "expected"),
    [
        ("127.0.0.1", {}, 200),
        ("::ffff:127.0.0.1", {"x_kimi_client": "::1"}, 200),
        ("127.0.0.1", {"x_kimi_client": REMOTE}, 403),
        ("127.0.0.1", {"x_kimi_client": "localhost"}, 403),
        (REMOTE, {}, 403),
        (REMOTE, {"x_kimi_client": "127.0.0.1"}, 403),
        ("", {}, 403),
    ],
)
async def test_only_its_own_machine_is_answered(peer, headers, expected):
    assert await status(peer=peer, **headers) == expected
    assert await status(peer=peer, args={"allow_anonymous": True}, **headers) == 200
    assert await status("/health", peer, **headers) == 200


async def test_with_keys_any_machine_is_answered(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "secret")
    assert await status(peer=REMOTE, key="secret", host="kimi.example") == 200


def test_the_clusters_nodes_are_its_own_and_a_proxy_that_hides_clients_is_not_trusted():
    settings = load_settings({"model": "moonshotai/Kimi-K2.6"})
    access = AnonymousAccess(settings, lambda: [NODE])
    access.check(NODE, {b"x-kimi-client": b"127.0.0.1"}, False)
    with pytest.raises(ApiError, match="only its own machine"):
        access.check(NODE, {b"x-kimi-client": REMOTE.encode()}, False)
    with pytest.raises(ApiError, match="cannot tell where a client is"):
        AnonymousAccess(settings, clients_are_hidden=True).check("127.0.0.1", {}, False)


@pytest.mark.parametrize(
    ("headers", "by_default", "when_open"),
    [
        ({"origin": "https://evil.example", "host": "localhost"}, 403, 403),
        ({"origin": "null", "host": "localhost"}, 403, 403),
        ({"origin": "http://localhost:3000", "host": "localhost"}, 403, 403),
        ({"origin": "http://rebound.example", "host": "rebound.example"}, 403, 403),
        ({"host": "rebound.example:8000", "user_agent": "Mozilla/5.0"}, 403, 403),
        ({"host": "kimi.internal"}, 403, 200),
        ({"origin": "http://localhost", "host": "localhost"}, 200, 200),
        ({"origin": "http://[::1]:8000", "host": "[::1]:8000"}, 200, 200),
        ({"host": f"{socket.gethostname()}:8000"}, 200, 200),
    ],
)
async def test_no_other_site_reaches_it(headers, by_default, when_open):
    assert await status(**headers) == by_default
    assert await status(args={"allow_anonymous": True}, **headers) == when_open


async def test_an_open_server_shows_its_callers_only_under_a_name_that_cannot_be_rebound():
    assert await status("/admin/sessions", args={"allow_anonymous": True}, host="a.example") == 403
