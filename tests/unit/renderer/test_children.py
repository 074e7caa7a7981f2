"""Child processes: their limits, their shares, and the grammars that they build."""

import asyncio
import os
import socket

import psutil
import pytest

from app.protocol.context import Caller, RequestContext
from app.protocol.errors import ApiError
from app.protocol.messages import Submission
from app.renderer import grammars
from app.util.children import MEMORY_BYTES, ChildFailed, Children, preload
from tests.support import HELLO, WEATHER, InProcess, Pipeline, pipeline, tool, tool_with

pytestmark = pytest.mark.anyio
preload("app.renderer.jobs", "pytest")


def report_and_wait(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"%d\n" % os.getpid())
        connection.recv(1)


@pytest.fixture
async def held():
    """A port for `report_and_wait`, and a queue with each child's process id and connection."""
    arrivals = asyncio.Queue()

    async def arrive(reader, writer):
        arrivals.put_nowait((int(await reader.readline()), reader, writer))

    async with await asyncio.start_server(arrive, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], arrivals


async def test_a_keys_slow_work_holds_up_no_other_key_and_no_thread(held):
    (port, arrivals), children = held, Children(per_key=2, in_all=8)
    slow = [asyncio.create_task(children.run("a", 9, report_and_wait, port)) for _ in range(40)]
    running = [await arrivals.get() for _ in range(2)]
    assert await children.run("b", 9, abs, -1) == await asyncio.to_thread(abs, -1)
    assert arrivals.empty()
    assert psutil.Process(running[0][0]).ppid() != os.getpid(), "a fork of threads could deadlock"
    for task in slow:
        task.cancel()
    for _, reader, writer in running:
        assert await reader.read() == b"", "a cancelled child is killed"
        writer.close()


async def test_a_child_that_is_lost_is_not_blamed_on_its_input(held):
    port, arrivals = held
    work = asyncio.create_task(Children(1, 1).run("a", 9, report_and_wait, port))
    pid, _, writer = await arrivals.get()
    psutil.Process(pid).kill()
    with pytest.raises(ChildFailed) as failure:
        await work
    writer.close()
    assert not failure.value.by_its_input


async def test_time_and_memory_are_limited():
    with pytest.raises(ChildFailed, match=r"over 0\.2 s of CPU time"):
        await Children(1, 1).run("a", 0.2, sum, range(10**12))
    with pytest.raises(ChildFailed, match="MiB of memory"):
        await Children(1, 1).run("a", 9, bytearray, 2 * MEMORY_BYTES)


def test_a_child_builds_the_same_grammar_and_reports_the_same_refusal():
    kimi, request = Pipeline("k2.5", Children), {"messages": HELLO, "tools": [WEATHER]}
    assert kimi.job(request).generation.grammar == pipeline("k2.5").job(request).generation.grammar
    impossible = {"tools": [tool("odd", {"a": False}, ["a"])], "tool_choice": "required"}
    with pytest.raises(ApiError, match=r"tools\[0\].*'odd'"):
        kimi.job(request | impossible)


def test_a_grammar_that_is_too_slow_or_too_deep_is_refused(monkeypatch):
    kimi = Pipeline("k2.5", Children)
    links = {str(i): {"type": "array", "items": {"$ref": f"#/d/{i + 1}"}} for i in range(5_000)}
    deep = tool_with({"properties": {"a": {"$ref": "#/d/0"}}, "d": links})
    with pytest.raises(ApiError, match="nested too deeply"):
        kimi.job({"messages": HELLO, "tools": [deep]})
    monkeypatch.setattr(grammars, "CPU_SECONDS", 0.01)
    with pytest.raises(ApiError, match="of CPU time") as refusal:
        kimi.job({"messages": HELLO, "tools": [deep]})
    assert refusal.value.status == 400


async def test_a_build_is_shared_and_stops_when_its_last_request_goes_away():
    builds = asyncio.Queue()

    class Endless(InProcess):
        async def run(self, *args):
            builds.put_nowait(asyncio.current_task())
            await asyncio.Event().wait()

    builder = Pipeline("k2.5", Endless).rendering
    body = b'{"messages": [{"role": "user"}], "response_format": {"type": "json_object"}}'
    submission = Submission(RequestContext("id", Caller()), "chat", body)
    first, second = (asyncio.create_task(builder.job(submission)) for _ in range(2))
    build = await builds.get()
    first.cancel()
    await asyncio.wait([first])
    assert builds.empty() and not build.done()
    second.cancel()
    await asyncio.wait([build])
    assert build.cancelled()
