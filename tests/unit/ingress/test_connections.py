"""Uploads and streams, with clients that stall, stop reading or leave."""

import asyncio
import gc
import gzip
import json
import sys
import tracemalloc
from random import Random

import pytest
import zstandard

from app.ingress.access import capacity
from app.ingress.http.exchange import MAX_UNREAD_BYTES, UPLOAD_STEP_BYTES
from app.protocol.errors import overloaded
from app.protocol.progress import Phase
from tests.unit.ingress.harness import Ingress, settle

EVENT = b"data: {}\n\n"


async def test_a_stream_is_sent_as_it_is_written_and_a_whole_reply_at_its_end():
    ingress = Ingress()
    stream, whole = await ingress.request(), await ingress.request({"stream": False})
    stream.turn.write(EVENT)
    whole.turn.write(b'{"a":')
    await ingress.tick()
    assert (stream.status, stream.body, stream.ended, whole.status) == (200, EVENT, False, None)
    await stream.turn.finish(EVENT)
    await whole.turn.finish(b"1}")
    assert (stream.body, stream.ended, whole.json()) == (EVENT * 2, True, {"a": 1})


async def test_a_stream_that_waits_for_a_place_gets_comments_and_then_an_error_event():
    ingress = Ingress()
    client = await ingress.request()
    client.turn.enter(Phase.WAITING)
    await settle()
    assert client.status is None  # it may yet be refused
    client.turn.write(EVENT)
    await settle()
    for _ in range(4):
        await ingress.tick()
    assert (client.status, client.body) == (200, EVENT + b": waiting\n\n" * 2)
    await client.turn.fail(overloaded())
    event = json.loads(client.body.rpartition(b"data: ")[2])
    assert client.ended and event["error"]["code"] == "overloaded"


async def test_a_stalled_upload_keeps_nobody_out_and_gets_a_408(monkeypatch, samples):
    monkeypatch.setattr(capacity, "MAX_OPEN_REQUESTS", 1)
    ingress = Ingress(upload_timeout_s=0.05)
    stalled = [await ingress.request(None) for _ in range(40)]
    assert (await ingress.request()).turn
    await asyncio.gather(*(client.task for client in stalled))
    assert {(c.status, c.json()["error"]["code"]) for c in stalled} == {(408, "upload_timeout")}
    await ingress.tick()
    assert samples["kimi_requests", "chat", "upload_timeout"] == 40
    assert samples["kimi_open_requests", "Ingress"] == 1


@pytest.mark.parametrize(("part_bytes", "status"), [(UPLOAD_STEP_BYTES, 200), (1, 408)])
async def test_a_slow_upload_may_take_long_but_may_not_trickle(monkeypatch, part_bytes, status):
    loop, now = asyncio.get_running_loop(), asyncio.get_running_loop().time()
    client = await Ingress(upload_timeout_s=3).request(None, "/tokenize")
    for second in range(10):
        monkeypatch.setattr(loop, "time", lambda second=second: now + second)
        client.upload(b" " * part_bytes, more=second < 9)
        await settle()
    assert client.status == status


async def test_one_key_cannot_take_every_upload_slot(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "a,b")
    monkeypatch.setattr(capacity, "MAX_UPLOADS_PER_KEY", 2)
    ingress = Ingress()
    assert [(await ingress.request(None, key="a")).status for _ in range(3)] == [None, None, 429]
    assert (await ingress.request(key="b")).turn


async def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_its_length():
    ingress = Ingress(limits={"body_bytes": 100})
    declared, chunked = (
        await ingress.request(None, content_length="101"),
        await ingress.request(None),
    )
    chunked.upload(b" " * 101, more=True)
    await settle()
    assert declared.status == chunked.status == 413
    assert (await ingress.request(b" " * 100, "/tokenize")).status == 200


CODECS = pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("ZSTD", zstandard.compress)]
)


@CODECS
@pytest.mark.parametrize("body", [b"{}", b" " * (1 << 20), Random(0).randbytes(1 << 20)], ids=len)
async def test_a_compressed_body_of_several_frames_arrives_whole(encoding, compress, body):
    ingress = Ingress(limits={"body_bytes": (1 << 20) + 1000})
    data = compress(body[:1]) + compress(body[1:])
    await (await ingress.request(data, "/tokenize", content_encoding=encoding)).task
    assert ingress.stages.bodies == [body]


@CODECS
async def test_a_body_that_expands_past_the_limit_is_never_expanded_whole(encoding, compress):
    ingress, data = Ingress(limits={"body_bytes": 1 << 20}), compress(bytes(8 << 20)) * 64
    tracemalloc.start()
    client = await ingress.request(data, content_encoding=encoding)
    await client.task
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert client.status == 413 and peak < 8 << 20


@pytest.mark.parametrize(
    ("encoding", "body", "status", "cause"),
    [
        ("gzip", b"{}", 400, "not valid gzip"),
        ("gzip", gzip.compress(b"{}", mtime=0)[:-6], 400, "not valid gzip"),
        ("zstd", b'{"not": "zstd"}', 400, "not valid zstd"),
        ("br", b"{}", 415, "use gzip or zstd"),
    ],
)
async def test_a_body_that_cannot_be_decompressed_is_refused(encoding, body, status, cause):
    client = await Ingress().request(body, content_encoding=encoding)
    assert client.status == status and cause in client.json()["error"]["message"]


@pytest.mark.parametrize(("backlog", "seconds"), [(1, 6), (MAX_UNREAD_BYTES + 1, 1)])
async def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(
    backlog, seconds, log_lines
):
    ingress = Ingress(slow_client_timeout_s=5)
    slow, other = await ingress.request(), await ingress.request()
    slow.reading.clear()
    slow.turn.write(EVENT)
    await settle()
    slow.turn.write(b" " * backlog)
    for _ in range(seconds):
        assert not slow.task.done()
        other.turn.write(EVENT)
        await settle()
        await ingress.tick()
    assert slow.task.done() and slow.turn.result.cancelled()
    assert other.body == EVENT * seconds and not other.task.done()
    assert [line["outcome"] for line in log_lines] == ["slow_client"]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_stops_the_generation_and_its_tokens_are_counted(stream, samples):
    ingress = Ingress()
    client = await ingress.request({"stream": stream})
    client.turn.enter(Phase.DECODING, prompt=100, cached=64, completion=7)
    await client.disconnect()
    await ingress.tick()
    assert client.turn.result.cancelled()
    assert samples["kimi_requests", "chat", "disconnected"] == 1
    assert [samples["kimi_tokens", k] for k in ("prompt", "cached", "completion")] == [100, 64, 7]
    assert samples["kimi_open_requests", "Ingress"] == 0


async def test_a_disconnect_during_a_failure_leaves_no_unretrieved_exception():
    complaints = []
    asyncio.get_running_loop().set_exception_handler(lambda _, details: complaints.append(details))
    client = await Ingress().request()
    client.reading.clear()
    client.turn.write(EVENT)
    await client.turn.fail(overloaded())
    await client.disconnect()
    del client
    gc.collect()
    assert not complaints


async def test_stopping_the_server_ends_every_request_with_an_error():
    ingress = Ingress()
    stream, whole = await ingress.request(), await ingress.request({})
    uploading = await ingress.request(None)
    stream.turn.write(EVENT)
    await settle()
    await ingress.application.end_requests()
    assert stream.ended and b"shutting_down" in stream.body and stream.turn.result.cancelled()
    late = await ingress.request()
    assert [client.status for client in (whole, uploading, late)] == [503] * 3


async def test_uploads_are_bounded_in_bytes_for_each_key_and_in_all(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "a,b,c")
    monkeypatch.setattr(capacity, "BODY_BYTES_PER_KEY", 2_000)
    monkeypatch.setattr(capacity, "BODY_BYTES", 3_000)
    ingress = Ingress()

    async def upload(key):
        client = await ingress.request(None, key=key)
        client.upload(b"{" + b" " * 899, more=True)
        await settle()
        return client

    clients = [await upload(key) for key in "aaabc"]
    assert [client.status for client in clients] == [None, None, 429, None, 429]
    clients[0].upload(b"}")  # once it is rendered, a body counts no longer
    await settle()
    assert (await upload("c")).status is None


async def test_a_body_counts_as_what_it_parses_to(monkeypatch):
    monkeypatch.setattr(capacity, "BODY_BYTES_PER_KEY", 10_000)
    ingress = Ingress()
    (await ingress.request(None)).upload(b"{", more=True)
    await settle()
    assert (await ingress.request({"stream": True, "text": "x" * 1_000})).turn
    assert (await ingress.request({"stream": True, "objects": [{}] * 250})).status == 429


async def test_rendered_jobs_are_bounded_until_their_replies_end(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "a,b")
    monkeypatch.setattr(capacity, "KEPT_BYTES_PER_KEY", 2_000)
    ingress, body = Ingress(), {"stream": True, "job_bytes": 900}
    clients = [await ingress.request(body, key=key) for key in "aaab"]
    assert [client.status for client in clients] == [None, None, 429, None]
    await clients[0].turn.finish()
    assert (await ingress.request(body, key="a")).turn


async def test_a_refused_upload_is_freed_without_the_garbage_collector(monkeypatch):
    monkeypatch.setattr(capacity, "BODY_BYTES_PER_KEY", 1_000)
    ingress, chunk = Ingress(), b" " * 900
    await ingress.request(None, content_length="500")
    assert (await ingress.request(None, content_length="600")).status == 429
    client, references = await ingress.request(None), sys.getrefcount(chunk)
    gc.disable()
    try:
        client.upload(chunk, more=True)
        await settle()
        assert (client.status, sys.getrefcount(chunk)) == (429, references)
    finally:
        gc.enable()
