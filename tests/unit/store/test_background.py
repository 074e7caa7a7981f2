"""Responses that outlive their connection and their Ingress."""

import itertools
import math

import openai
import pytest

from app.ingress.stored import background
from app.protocol.errors import ApiError, ErrorCode
from loadtest.harness.servers import wait_for
from tests.unit.store.test_responses import create


@pytest.fixture(autouse=True)
def short_periods(monkeypatch):
    monkeypatch.setattr(background, "SAVE_PERIOD_S", 0.02)
    monkeypatch.setattr(background, "POLL_PERIOD_S", 0.02)


def rest_of(client, id, after=-1):
    return list(client.responses.retrieve(id, stream=True, starting_after=after))


def take_over(site, server):
    site.skipped_s += 60
    server.call(server.application.stored.background.claim())


def test_it_is_polled_to_its_end_and_then_continued(site, client):
    site.model.steps, talk = 0, client.conversations.create()
    response = create(client, "One.", background=True, conversation=talk.id)
    assert (response.status, response.background) == ("queued", True)
    with pytest.raises(openai.BadRequestError, match="is queued"):
        create(client, "Two.", previous_response_id=response.id)
    site.model.steps = math.inf
    ended = rest_of(client, response.id)[-1].response
    assert client.responses.retrieve(response.id) == ended and ended.output_text == "Answer 1."
    assert len(client.conversations.items.list(talk.id).data) == 3
    assert create(client, "Two.", previous_response_id=response.id).output_text == "Answer 2."


@pytest.mark.parametrize("first_replica", ["dies", "stalls"])
def test_another_ingress_goes_on_with_no_event_lost_or_repeated(site, first_replica):
    first, second = site.start(), site.start()
    expected = [
        e.type for e in first.openai().responses.create(model="kimi", input="x", stream=True)
    ]
    site.model.steps = 3
    with first.openai().responses.create(
        model="kimi", input="x", stream=True, background=True
    ) as stream:
        events = list(itertools.islice(stream, 5))
    if first_replica == "dies":
        first.stop()
    wait_for(lambda: take_over(site, second) or len(site.model.jobs) > 2, 30, "another to begin")
    site.model.steps = math.inf
    events += rest_of(second.openai(), events[0].response.id, after=4)
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(expected))
    assert "".join(e.delta for e in events if hasattr(e, "delta")) == "Thought 1.Answer 1."


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_any_ingress_can_stop_it(site, client, action):
    site.model.steps, other = 3, site.start().openai()
    response = create(client, "One.", background=True)
    wait_for(lambda: site.model.running, 30, "it to begin")
    getattr(other.responses, action)(response.id)
    wait_for(lambda: not site.model.running, 30, "it to stop")
    if action == "cancel":
        assert client.responses.retrieve(response.id).status == "cancelled"
        assert rest_of(client, response.id)[-1].type != "response.completed"
        client.responses.delete(response.id)
    assert site.is_empty()


def test_it_waits_for_a_full_server(site, server, client):
    site.model.errors = [ApiError(429, "Full.", code=ErrorCode.SERVER_FULL)]
    response = create(client, "One.", background=True)
    wait_for(lambda: not server.application.stored.background.tasks, 30, "the refusal")
    assert client.responses.retrieve(response.id).status == "queued"
    take_over(site, server)
    assert rest_of(client, response.id)[-1].type == "response.completed"


def test_a_failure_is_kept_and_ends_its_stream(site, client):
    site.model.errors = [ApiError(503, "It killed two.", code=ErrorCode.FAILOVER_EXHAUSTED)]
    response = create(client, "One.", background=True)
    with pytest.raises(openai.APIError, match="It killed two"):
        rest_of(client, response.id)
    failed = client.responses.retrieve(response.id)
    assert (failed.status, failed.error.message) == ("failed", "It killed two.")
