"""Named keys and quotas on a running server, and what its log, metrics and traces then show."""

import uuid

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from loadtest.harness.servers import wait_for
from tests.e2e.client import KEYS, get, post, scripted, sdk
from tests.e2e.request_log import line_of
from tests.support import HELLO, pipeline, tool

FILE = """
- {name: placeholder, key: placeholder-key, admin: true}
- {name: 'Zoë "Z" \\ x', key: zoe-key, cache_group: team}
- {name: bob, key: bob-key, cache_group: team}
- {name: metered, key: metered-key, tokens_per_minute: 10}
"""


def accepts(server, key):
    return get(server, "/v1/models", key=key).status_code == 200


@pytest.fixture
def named(server, keys_file):
    keys_file.write_text(FILE, encoding="utf-8-sig", newline="\r\n")
    wait_for(lambda: accepts(server, "bob-key"), 15, "the keys to load")
    return server


def metric(server, name, **labels):
    """The sum of a metric's samples, as `GET /metrics` has them."""
    families = text_string_to_metric_families(get(server, "/metrics", "placeholder-key").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def long_reply(**fields):
    return scripted(pipeline("k2.6").ids(" on") * 60_000, repetition_detection={}, **fields)


def test_keys_change_under_a_stream_and_a_broken_file_changes_nothing(named, keys_file):
    keys_file.write_text(FILE + "- {name: leaver, key: leaver-key}")
    wait_for(lambda: accepts(named, "leaver-key"), 15, "a new key to work")
    create = sdk(named, "leaver-key").chat.completions.create
    with create(model="kimi", messages=HELLO, stream=True, extra_body=long_reply()) as stream:
        keys_file.write_text(FILE)
        wait_for(lambda: not accepts(named, "leaver-key"), 15, "a removed key to stop working")
        keys_file.write_text(FILE + "- name: oops\n  key: [unlogged-key\n")
        wait_for(lambda: metric(named, "ray_kimi_keys_file_broken"), 60, "the alert's metric")
        assert accepts(named, "bob-key") and not accepts(named, None)
        keys_file.write_text(FILE)
    assert line_of(named, stream.response)["outcome"] == "disconnected", "it ended by itself"
    logs = named.replica_logs("Ingress")
    assert "Keeping the last good API keys" in logs and "unlogged-key" not in logs


def test_only_keys_in_one_cache_group_see_each_others_cache_hits(named):
    messages = [{"role": "user", "content": f"{uuid.uuid4()} " + "private " * 200}]
    keys = ("zoe-key", KEYS[0], KEYS[1], "bob-key", KEYS[0])
    replies = [post(named, {"messages": messages, "max_tokens": 1}, key=key) for key in keys]
    hits = [reply.json()["usage"]["cached_tokens"] > 150 for reply in replies]
    assert hits == [False, False, False, True, True]


def test_a_disconnect_does_not_dodge_a_quota_and_both_sdks_raise_its_429(named):
    create = sdk(named, "metered-key").chat.completions.create
    with create(model="kimi", messages=HELLO, stream=True, extra_body=long_reply()) as stream:
        for _ in zip(range(20), stream, strict=False):
            pass
    spent = line_of(named, stream.response)
    assert spent["outcome"] == "disconnected" and spent["tokens"]["completion"] > 10
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute") as refusal:
        create(model="kimi", messages=HELLO)
    assert int(refusal.value.response.headers["retry-after"]) > 1
    claude = anthropic.Anthropic(base_url=named.url, api_key="metered-key", max_retries=0)
    with pytest.raises(anthropic.RateLimitError, match="tokens_per_minute"):
        claude.messages.create(model="kimi", messages=HELLO, max_tokens=1)
    assert post(named, {"messages": HELLO, "max_tokens": 1}, key="bob-key").status_code == 200


def test_both_sdks_list_and_retrieve_the_model(server):
    claude = anthropic.Anthropic(base_url=server.url, api_key=KEYS[0], max_retries=0)
    for client in (claude, sdk(server)):
        assert next(iter(client.models.list())).id == client.models.retrieve("kimi").id == "kimi"


def test_metrics_has_every_stages_numbers_and_tokens_by_key(named):
    line = line_of(named, post(named, scripted([1000] * 50), key="zoe-key"))
    labels = {"key": 'Zo%C3%AB "Z" \\ x', "kind": "completion"}
    wait_for(lambda: metric(named, "ray_kimi_key_tokens_total", **labels) >= 50, 60, "the export")
    wait_for(lambda: metric(named, "ray_vllm_generation_tokens_total"), 60, "the Engine's export")
    assert line["key"].startswith('Zoë "Z"') and not metric(named, "ray_kimi_nodes_not_scraped")


def test_a_request_is_in_every_stages_log_and_trace_and_its_text_in_none(server, collector):
    secret, trace_id = "confidential-9f3a", uuid.uuid4().hex
    odd = tool(secret, {secret: {"type": "integer", "multipleOf": 7}})
    request = {"messages": [{"role": "user", "content": secret}], "tools": [odd]}
    headers = {"x-request-id": "job-7", "traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    refused = line_of(server, post(server, request | {"top_p": secret}))
    assert (refused["status"], refused["error"]["param"]) == (400, "top_p")

    response = post(server, request, headers=headers)
    line = line_of(server, response)
    assert (line["client_id"], line["key"], line["trace_id"]) == ("job-7", "env-1", trace_id)
    assert line["tokens"]["completion"] == response.json()["usage"]["completion_tokens"]
    assert {"upload", "render", "queue", "prefill", "decode"} <= line["seconds"].keys()
    assert "job-7" not in str(response.headers)
    stages = {"Ingress", "Renderer", "Parser", "Engine"}
    for stage in stages:
        wait_for(lambda stage=stage: line["id"] in server.replica_logs(stage), 20, stage)

    wait_for(lambda: len(collector.trace(trace_id)) >= 4, 30, "a span from each stage")
    spans = {span.attributes["kimi.stage"]: span for span in collector.trace(trace_id)}
    ids = {span.span_id for span in spans.values()}
    assert spans.keys() == stages and spans["Ingress"].parent_id == "1" * 16
    assert all(spans[stage].parent_id in ids for stage in stages - {"Ingress"})
    assert spans["Ingress"].attributes["gen_ai.usage.input_tokens"] == line["tokens"]["prompt"]

    everything = server.log() + server.replica_logs() + server.metrics() + str(collector.spans)
    assert secret not in everything and KEYS[0] not in everything
