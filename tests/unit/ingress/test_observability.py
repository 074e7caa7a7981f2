"""A request's log line, metrics and trace."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from app.protocol.errors import invalid
from app.protocol.progress import Phase, Wait
from app.util import tracing
from tests.e2e.collector import Collector
from tests.unit.ingress.harness import Ingress

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
USAGE = {"prompt": 100, "cached": 64, "completion": 9, "reasoning": 4}


@pytest.fixture
def ingress(keys_file):
    keys_file.write_text("- {name: alice, key: secret}")
    return Ingress()


async def eventful_request(ingress, **headers):
    ingress.stages.adaptations = ["part_replaced", "part_replaced"]
    client = await ingress.request(key="secret", **headers)
    progress = client.turn.progress
    progress.waits = {Wait.ADMISSION: 3.0, Wait.GRAMMAR: 0.5, Wait.QUEUE: 0.25, Wait.PREFILL: 1.0}
    client.turn.enter(Phase.DECODING, **USAGE)
    progress.failovers, progress.finishes = ["Engine"], ["repetition", "empty", "stop"]
    progress.calls = [("clean", ""), ("invalid", "schema")]
    await client.turn.finish()
    return client


async def test_the_log_line_tells_the_whole_story_of_a_request(ingress, log_lines):
    client = await eventful_request(ingress, x_request_id="job-7")
    (line,) = log_lines
    seconds = line.pop("seconds")
    assert line == {
        "event": "request",
        "id": client.headers["x-request-id"],
        "client_id": "job-7",
        "key": "alice",
        "api": "chat",
        "path": "/v1/chat/completions",
        "status": 200,
        "outcome": "ok",
        "tokens": USAGE,
        "failovers": ["Engine"],
        "finishes": ["repetition", "empty", "stop"],
        "calls": ["clean", "invalid:schema"],
        "adaptations": {"part_replaced": 2},
    }
    own = {"upload", "render", "first_token", "decode", "total"}
    assert seconds.keys() == own | set(Wait) and seconds["grammar"] == 0.5


async def test_a_refusal_is_logged_by_its_field_and_never_by_its_message(ingress, log_lines):
    ingress.stages.render_error = invalid("tools[0].type", "'from the prompt' is not supported")
    await ingress.request(path="/v1/responses", key="secret")
    await ingress.request(key="a-wrong-key")
    assert [(line["api"], line["outcome"], line["error"]) for line in log_lines] == [
        ("responses", "invalid", {"status": 400, "code": None, "param": "tools[0].type"}),
        ("chat", "unauthorized", {"status": 401, "code": "invalid_api_key", "param": None}),
    ]
    assert not any(text in str(log_lines) for text in ("from the prompt", "secret", "a-wrong-key"))


async def test_the_callers_own_text_is_bounded_and_cannot_forge_a_line(ingress, log_lines):
    forged = '"}\n\x1b[2J%s\xff'
    await ingress.request(path=f"/{forged}" * 99, x_client_request_id=forged * 99)
    (line,) = log_lines
    assert line["client_id"].startswith(forged[:-1]) and line["status"] == 401
    assert len(line["client_id"]) == len(line["path"]) == 128


async def test_a_request_is_counted_in_all_and_by_its_key(ingress, samples):
    await eventful_request(ingress)
    await ingress.get("/health")
    await ingress.tick()
    await ingress.tick()
    expected = {
        ("kimi_requests", "chat", "ok"): 1,
        ("kimi_key_requests", "alice", "ok"): 1,
        ("kimi_key_tokens", "alice", "cached"): 64,
        ("kimi_tokens", "reasoning"): 4,
        ("kimi_tool_calls", "clean", "none"): 1,
        ("kimi_tool_calls", "invalid", "schema"): 1,
        ("kimi_adaptations", "part_replaced"): 2,
        ("kimi_faulty_turns", "repetition"): 1,
        ("kimi_faulty_turns", "empty"): 1,
        ("kimi_faulty_turns", "stop"): 0,
        ("kimi_first_token_seconds", "grammar"): 0.5,
        ("kimi_first_token_seconds", "queue"): 0.25,
    }
    assert {name: samples[name] for name in expected} == expected


async def test_a_keys_name_becomes_a_label_that_ray_accepts(keys_file, samples):
    keys_file.write_text("- {name: Zoë 100% @ml, key: secret}")
    ingress = Ingress()
    await eventful_request(ingress)
    await ingress.tick()
    assert samples["kimi_key_requests", "Zo%C3%AB 100%25 @ml", "ok"] == 1


@pytest.fixture
def exported(monkeypatch):
    """Turns tracing on. Call the result for the spans that have reached a collector."""
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        provider = tracing.start_exporter()
        yield lambda: provider.force_flush() and collector.spans
        provider.shutdown()


async def test_a_trace_joins_the_callers_and_goes_on_in_the_other_stages(ingress, exported):
    client = await eventful_request(ingress, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-01")
    traceparent = client.turn.job.context.traceparent
    with pytest.raises(ValueError), tracing.span("Renderer", traceparent):
        raise ValueError("from the prompt")
    root, child = exported()
    assert (root.trace_id, root.parent_id, child.parent_id) == (TRACE_ID, PARENT_ID, root.span_id)
    assert root.attributes["gen_ai.usage.cache_read.input_tokens"] == 64
    assert root.attributes["kimi.seconds.admission"] == 3 and not root.failed
    assert child.failed and child.attributes == {
        "kimi.stage": "Renderer",
        "error.type": "ValueError",
    }


async def test_a_broken_traceparent_starts_a_trace_and_an_unsampled_one_none(ingress, exported):
    await eventful_request(ingress, traceparent="00-\xff-x")
    unsampled = await eventful_request(ingress, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-00")
    assert [span.parent_id for span in exported()] == [""]
    assert unsampled.turn.job.context.traceparent == ""


async def test_nothing_is_traced_without_a_collector(ingress):
    client = await eventful_request(ingress, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-01")
    assert (
        client.turn.job.context.traceparent == "" and tracing.span("Parser", "") is tracing.NO_SPAN
    )


def test_spans_can_be_exported_over_grpc(monkeypatch):
    received = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request.resource_spans[0].scope_spans[0].spans[0].name)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with tracing.span("Engine", f"00-{TRACE_ID}-{PARENT_ID}-01"):
        pass
    tracing.start_exporter().shutdown()
    server.stop(None)
    assert received == ["Engine"]
