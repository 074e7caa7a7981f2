"""Responses over a WebSocket."""

import json

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from app.protocol.errors import ApiError
from loadtest.harness.servers import wait_for

pytestmark = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def socket_to(server, key="mine", path="/v1/responses", **options):
    headers = {"authorization": f"Bearer {key}"}
    return connect(
        server.url.replace("http", "ws") + path, additional_headers=headers, proxy=None, **options
    )


def ask(socket, **fields):
    """The event that ends the reply."""
    socket.send(json.dumps({"type": "response.create", "store": False} | fields))
    ends = ("error", "response.completed", "response.failed")
    return next(event for event in map(json.loads, socket) if event["type"] in ends)


@pytest.mark.parametrize("store", [True, False])
def test_a_socket_remembers_its_last_response_without_storing_it(site, store):
    server = site.start(store=store)
    with socket_to(server) as socket:
        warm = ask(socket, input="Zero.", generate=False)["response"]
        assert (warm["output"], site.model.jobs) == ([], [])
        first = ask(socket, input="One.", previous_response_id=warm["id"])["response"]
        second = ask(socket, input="Two.", previous_response_id=first["id"])["response"]
    assert all(text in site.model.prompt for text in ("Zero.", "One.", "Thought 1.", "Two."))
    with socket_to(server) as socket:
        event = ask(socket, input="Three.", previous_response_id=second["id"])
    assert (event["status"], event["error"]["code"]) == (404, "previous_response_not_found")


def test_a_stored_response_holds_what_only_the_socket_remembered(site, server, client):
    with socket_to(server) as socket:
        first = ask(socket, input="One.")["response"]
        second = ask(socket, input="Two.", previous_response_id=first["id"], store=True)["response"]
    client.responses.create(model="kimi", input="Three.", previous_response_id=second["id"])
    assert all(text in site.model.prompt for text in ("One.", "Answer 1.", "Two.", "Answer 2."))


def test_a_failure_leaves_the_socket_open_and_forgets_the_last_response(site, server):
    with socket_to(server) as socket:
        first = ask(socket, input="One.")["response"]
        assert ask(socket, type="other")["error"]["param"] == "type"
        site.model.errors = [ApiError(429, "Full.")]
        refusal = ask(socket, input="Two.", previous_response_id=first["id"])
        assert (refusal["status"], refusal["headers"]["retry-after"]) == (429, "1")
        assert ask(socket, input="Two.", previous_response_id=first["id"])["status"] == 404
        assert ask(socket, input="Two.")["type"] == "response.completed"


def test_leaving_stops_the_generation(site, server):
    site.model.steps = 2
    with socket_to(server) as socket:
        socket.send(json.dumps({"type": "response.create", "input": "One."}))
        socket.recv()
        assert site.model.running
    wait_for(lambda: not site.model.running, 30, "it to stop")


@pytest.mark.parametrize(
    "wrong", [{"key": "other"}, {"origin": "https://page.example"}, {"path": "/health"}]
)
def test_a_socket_needs_a_key_and_an_allowed_origin(server, wrong):
    with pytest.raises(InvalidStatus, match="403"):
        socket_to(server, **wrong)
