"""Streams survive the death of real processes. tests/stages has the many cases, in process."""

import asyncio
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from loadtest.chaos import CORE, chaos, doubled_config, essence, request_body, victims
from loadtest.harness.servers import BIN, shipped_config, title_of, wait_for
from tests.e2e.client import TOOLS, assert_fits, disturbed, get, post, scripted, sdk, total
from tests.e2e.prometheus import FAILOVERS, assert_charted
from tests.e2e.test_lifecycle import assert_leaves_nothing
from tests.support import HELLO, pipeline, tokenizer_for

IN_A_CALL = b'"arguments":"{'


def doubled(**args):
    return doubled_config(tokenizer=tokenizer_for("k2.6"), stall_timeout_s=15, **args)


@pytest.fixture
def pair(launcher):
    server = launcher.shared("doubled", doubled())
    server.wait_until_settled()
    return server


def assert_survive(server, disturb, bodies=None):
    """Disturbs the server in the middle of grammar-constrained calls."""
    bodies = bodies or [request_body(pipeline("k2.6").vocabulary, seed) for seed in range(8)]
    expected = list(map(essence, disturbed(server, bodies, IN_A_CALL, lambda: None)))
    replies = disturbed(server, bodies, IN_A_CALL, disturb)
    assert None not in expected and list(map(essence, replies)) == expected
    for reply in replies:
        assert_fits("write_file", reply.turn.calls[0].arguments)
    return replies


def resumes(server, stage):
    return server.replica_logs().count(f"Lost the {stage} replica")


@pytest.mark.parametrize("stage", ["Renderer", "Parser"])
def test_requests_and_health_checks_get_past_a_frozen_replica(pair, stage):
    def ask(task):
        return post(pair, {"messages": [{"role": "user", "content": f"{task}"}], "max_tokens": 2})

    list(map(ask, range(12)))  # so that the router knows both replicas as healthy
    frozen = victims(pair, stage)[0]
    frozen.suspend()
    try:
        assert [get(pair, "/health").status_code for _ in range(3)] == [200] * 3
        with ThreadPoolExecutor(12) as pool:
            assert [reply.status_code for reply in pool.map(ask, range(12))] == [200] * 12
        assert frozen.status() == psutil.STATUS_STOPPED, "Serve had not replaced it yet"
    finally:
        frozen.resume()


def test_without_keys_haproxy_names_the_client_whatever_the_client_says(pair):
    def status(**headers):
        return post(pair, {"prompt": "a"}, "/tokenize", key=None, headers=headers).status_code

    assert status(**{"x-kimi-client": "203.0.113.7"}) == 200
    assert status(origin="https://evil.example") == status(host="rebound.example") == 403


def test_drain_moves_a_session_and_lets_its_stream_end(pair):
    def engine_of_session():
        rows = get(pair, "/admin/sessions").json()["sessions"]
        (row,) = [row for row in rows if row["tokens"] > 3_000]
        return row["engine"]

    def drain(*words):
        command = [BIN / "kimi-serve", "drain", pair.url, *words, "--timeout-s", "120"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    words, drained = " on" * 300, []
    body = scripted(pipeline("k2.6").ids(words), stream=True, reasoning_effort="none")
    body |= {"messages": [{"role": "user", "content": "word " * 3_000}], "tools": TOOLS}
    body |= {"prompt_cache_key": "drained"}

    def drain_its_engine():
        drained.append(engine_of_session())
        assert "Empty, and safe to stop" in drain(*drained)

    (reply,) = disturbed(pair, [body], b" on", drain_its_engine)
    assert reply.turn.content == words and engine_of_session() not in drained
    assert post(pair, body | {"max_tokens": 2}).status_code == 200
    assert all(name in drain(socket.gethostname(), "--undo") for name in drained)


def test_a_renderers_death_is_not_seen(pair):
    renderers = victims(pair, "Renderer")
    started = pair.replica_logs("Renderer").count("Tokenizing")
    before = resumes(pair, "Renderer")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(post, pair, {"prompt": " word" * 1_900_000}, "/tokenize")
        wait_for(lambda: pair.replica_logs("Renderer").count("Tokenizing") > started, 30, "work")
        for renderer in renderers:
            renderer.kill()
        assert answer.result().json()["count"] == 1_900_000
    assert resumes(pair, "Renderer") == before + 1


@pytest.mark.parametrize(
    ("kind", "stage"), [("Parser", "Parser"), (CORE, "Engine"), ("Engine", "Engine")]
)
def test_a_call_resumes_on_the_other_replica(pair, kind, stage):
    before = resumes(pair, stage)
    assert_survive(pair, victims(pair, kind)[0].kill)
    assert resumes(pair, stage) > before
    logged = resumes(pair, stage)
    wait_for(lambda: total(pair, "kimi_failovers_total", stage=stage) >= logged, 60, "the metric")
    if kind == "Engine":  # the last case, while its replica is being replaced
        assert_charted(pair, FAILOVERS)


@pytest.mark.ends_server
def test_a_killed_command_leaves_nothing(launcher):
    server = launcher.shared("doubled", doubled())
    server.command.kill()
    assert_leaves_nothing(server)


@pytest.mark.soak
def test_a_stalled_engine_is_replaced(pair):
    core = victims(pair, CORE)[0]
    replies = assert_survive(pair, core.suspend)
    assert any(b": waiting\n" in reply.body for reply in replies)
    wait_for(lambda: core not in victims(pair, CORE) and pair.settled(), 300, "a new Engine")


@pytest.mark.soak
def test_the_chaos_run_loses_nothing(pair):
    counts = asyncio.run(chaos(pair, pipeline("k2.6").vocabulary, streams=50, kills=3, seed=1))
    assert (counts["lost"], counts["changed"], counts["kills"]) == (0, 0, 3)


def single(**args):
    return shipped_config("replay", tokenizer=tokenizer_for("k2.6"), max_resumes=1, **args)


@pytest.mark.soak
def test_scaling_down_and_a_rollout_cut_no_stream(pair, launcher):
    """Every replica of every stage is replaced, under streams that outlast the 20 s for which Ray
    drains by default and the 120 s that HAProxy does."""
    kimi, stages = pipeline("k2.6"), ("Ingress", "Renderer", "Parser", "Engine")
    old = [psutil.Process(replica["pid"]) for stage in stages for replica in pair.replicas(stage)]
    before = pair.replica_logs().count("resuming on another")
    words = " on" * 11_000
    bodies = [
        scripted(kimi.ids(words), stream=True, reasoning_effort="none")
        | {"prompt_cache_key": str(key), "repetition_detection": {}}
        for key in range(8)
    ]

    def roll_out():
        launcher.forget()  # the next test needs a server with the first config
        pair.deploy(single(engine={"max_num_seqs": 128}, prompt_cache_mb=128))
        deadline = time.monotonic() + 400
        while any(map(title_of, old)):
            assert post(pair, {"messages": HELLO, "max_tokens": 3}).status_code == 200
            assert time.monotonic() < deadline, "the old replicas never stopped"
            time.sleep(1)

    replies = disturbed(pair, bodies, b" on", roll_out)
    assert [(r.turn.content, r.turn.finish) for r in replies] == [(words, "stop")] * 8
    assert pair.replica_logs().count("resuming on another") == before


@pytest.mark.soak
def test_a_lone_engine_is_waited_for_and_a_second_death_is_an_error(launcher):
    server = launcher.fresh().start(single())

    def kill_the_engine():
        victims(server, "Engine")[0].kill()
        wait_for(lambda: get(server, "/health").status_code == 503, 30, "/health to fail")

    assert b": waiting\n" in assert_survive(server, kill_the_engine)[0].body

    ids = pipeline("k2.6").ids(" on") * 2_400
    stream = sdk(server).chat.completions.create(
        model="kimi", messages=HELLO, stream=True, extra_body={"replay": {"token_ids": ids}}
    )
    with pytest.raises(openai.APIError, match="2 Engine replicas failed"):
        for place, _ in enumerate(stream):
            if place in (5, 200):
                wait_for(lambda: victims(server, CORE), 60, "an Engine")[0].kill()
