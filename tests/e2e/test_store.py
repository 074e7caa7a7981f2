"""The store on real Ray Serve and vLLM: two Ingress replicas, `kill -9`, and a restart."""

import itertools

import psutil
import pytest

from loadtest.harness.servers import shipped_config, wait_for
from tests.e2e.client import KEYS, get, sdk
from tests.support import pipeline, tokenizer_for
from tests.unit.store.postgres import running_postgres

pytestmark = pytest.mark.soak


def test_responses_outlive_every_ingress_and_the_server(launcher):
    kimi = pipeline("k2.6")
    config = shipped_config(
        "replay",
        {"Ingress": {"num_replicas": 2}},
        tokenizer=tokenizer_for("k2.6"),
        replay_step_ms=10,
    )
    text = " ".join(map(str, range(600)))
    script = {"replay": {"token_ids": [*kimi.ids("Hm.", "</think>", text), kimi.stop]}}
    with running_postgres() as postgres:
        environment = {"KIMI_API_KEYS": KEYS[0], "KIMI_STORE_URL": str(postgres.new_database())}
        (server := launcher.fresh(environment)).start(config)
        responses = sdk(server).responses
        first = responses.create(model="kimi", input="Hello.")
        fields = {"model": "kimi", "input": "Count.", "previous_response_id": first.id}
        with responses.create(**fields, background=True, stream=True, extra_body=script) as stream:
            events = list(itertools.islice(stream, 50))
            id = events[0].response.id
            assert responses.retrieve(id).status == "in_progress"
            for replica in server.replicas("Ingress"):
                psutil.Process(replica["pid"]).kill()
        wait_for(lambda: get(server, f"/v1/responses/{id}").status_code == 200, 300, "an Ingress")
        events += (
            sdk(server)
            .with_options(max_retries=20)
            .responses.retrieve(id, stream=True, starting_after=49)
        )
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == events[-1].response.output_text == text

        (server := launcher.fresh(environment)).start(config)
        responses = sdk(server).responses
        assert responses.retrieve(id) == events[-1].response
        fields = {"model": "kimi", "input": "Again.", "previous_response_id": id}
        assert responses.input_tokens.count(**fields).input_tokens > len(kimi.ids(text))
        launcher.close()
