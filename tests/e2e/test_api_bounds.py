"""One key's largest bodies under a memory cap, and a Renderer that cannot start children."""

import collections
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from app.config.limits import JSON_VALUES, Limits
from loadtest.chaos import victims
from loadtest.harness.servers import title_of, wait_for
from tests.e2e.client import KEYS, get, post
from tests.support import HELLO, tool

pytestmark = pytest.mark.soak
ROOM_BYTES = 2 << 30  # for each process, beyond what it has when idle
LARGEST = Limits().body_bytes - 200


def with_field(value):
    return b'{"messages": %b, "max_tokens": 1, "x": %b}' % (json.dumps(HELLO).encode(), value)


BODIES = {
    "text": lambda: b'{"messages": [{"role": "user", "content": "%b"}]}' % (b"a " * (LARGEST // 2)),
    "most objects": lambda: with_field(b"[%b{}]" % (b"{}," * (JSON_VALUES // 2 - 100))),
    "too many objects": lambda: with_field(b"[%b{}]" % (b"{}," * (LARGEST // 3))),
}


@pytest.mark.parametrize("kind", BODIES)
def test_one_keys_200_largest_bodies_keep_no_other_key_from_being_served(server, kind):
    stages = {stage: victims(server, stage)[0] for stage in ("Ingress", "Renderer")}
    for process in stages.values():
        cap = process.memory_info().data + ROOM_BYTES
        process.rlimit(psutil.RLIMIT_DATA, (cap, psutil.RLIM_INFINITY))
    body, peaks = BODIES[kind](), collections.Counter()

    def send(_):
        with contextlib.suppress(httpx.TransportError):  # it was refused while it uploaded
            return post(server, body).status_code

    with ThreadPoolExecutor(200) as pool:
        flood, served = [pool.submit(send, number) for number in range(200)], 0
        while not (served and all(each.done() for each in flood)):
            small = {"messages": HELLO, "max_tokens": 2, "tools": [tool(f"f{served}")]}
            assert post(server, small, key=KEYS[1]).status_code == 200
            served += 1
            peaks |= {name: process.memory_info().rss >> 20 for name, process in stages.items()}
    statuses = collections.Counter(each.result() for each in flood)
    print(f"{dict(statuses)}; {served} of the other key served; MiB: {dict(peaks)}")
    assert set(statuses) <= {200, 400, 408, 413, 429, None} and statuses[429]
    for process in stages.values():
        process.rlimit(psutil.RLIMIT_DATA, (psutil.RLIM_INFINITY,) * 2)
    assert "MemoryError" not in server.replica_logs()


def test_health_fails_while_no_grammar_can_be_built(server):
    (renderer,) = victims(server, "Renderer")
    (fork_server,) = [child for child in renderer.children() if "forkserver" in title_of(child)]
    fork_server.suspend()
    try:
        wait_for(lambda: get(server, "/health").status_code == 503, 50, "/health to fail")
    finally:
        fork_server.resume()
    wait_for(server.healthy, 60, "/health to pass")
