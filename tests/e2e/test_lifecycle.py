"""Starting, changing and stopping a server, as its operator does. `server` and `split` run under
Ray's `serve run`, and `k3` and `gang` under `kimi-serve run`."""

import copy
import os
import re
import signal
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import openai
import pytest

from app.config.stages import Stage
from loadtest.chaos import CORE, victims
from loadtest.harness.servers import KIMI_RUN, shipped_config, title_of, wait_for
from tests.e2e.client import KEYS, get, post
from tests.support import HELLO, ROOT, pipeline, tokenizer_for

NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


def replay_config(**args):
    return shipped_config("replay", tokenizer=tokenizer_for("k2.6"), **args)


def stream(server, tokens, prefix="", model="kimi"):
    """It returns once the server has accepted the request."""
    client = openai.OpenAI(base_url=f"{server.url}{prefix}/v1", api_key=KEYS[0], max_retries=0)
    script = pipeline("k2.6").vocabulary.encode(" ".join(map(str, range(tokens))))[:tokens]
    return client.chat.completions.create(
        model=model,
        messages=HELLO,
        stream=True,
        max_tokens=tokens,
        extra_body={"replay": {"token_ids": script}},
    )


def is_whole(chunks):
    return any(chunk.choices and chunk.choices[0].finish_reason for chunk in list(chunks))


def wait_until_ready(server, count=1):
    wait_for(lambda: server.log().count("Ready at") == count or server.command.poll(), 400, "Ready")
    assert server.command.poll() is None and "Traceback" not in server.log(), server.log()[-6000:]


def assert_fails_with(server, cause):
    assert server.command.wait(timeout=400) != 0
    assert cause in server.log().splitlines()[-1], server.log()[-3000:]


def assert_leaves_nothing(server):
    wait_for(lambda: not any(map(title_of, server.processes())), 30, "every process to end")
    socket.create_server(("127.0.0.1", server.port)).close()


def assert_stops_cleanly(server, chunks, number):
    earlier = len(server.log())
    server.command.send_signal(number)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(chunks)
    assert server.command.wait(timeout=120) == 0
    log = server.log()[earlier:]
    assert "Traceback" not in log and "failed to shut down" not in log, log[-6000:]
    assert_leaves_nothing(server)


def test_serve_run_exits_with_the_cause_when_there_are_no_gpus(launcher):
    server = launcher.fresh(NO_GPUS).run(shipped_config("kimi"))
    assert_fails_with(server, "needs 8 GPUs, and this Ray cluster has 0. To try the")
    assert_leaves_nothing(server)


@pytest.mark.soak
def test_serve_run_names_a_busy_port(launcher):
    server = launcher.fresh()
    with socket.create_server(("127.0.0.1", server.port)):
        assert_fails_with(server.run(replay_config()), f"port {server.port} is in use")


@pytest.mark.soak
def test_kimi_serve_run_exits_with_the_cause_when_vllm_refuses_an_argument(launcher):
    server = launcher.fresh().run(replay_config(engine={"max_model_length": 5}), command=KIMI_RUN)
    assert_fails_with(server, "did you mean 'max_model_len'")


@pytest.mark.soak
def test_kimi_serve_run_serves_two_models_and_exits_once_it_has_drained(launcher):
    def application(name, model):
        args = {"model": model, "served_model_name": name, "worker": "replay"}
        args |= {"tokenizer": tokenizer_for("k2.6"), "engine": {"max_model_len": 8_192}}
        options = {"name": name, "route_prefix": f"/{name}", "import_path": "app.main:build"}
        return options | {"args": args}

    models = {"old": "moonshotai/Kimi-K2.5", "new": "moonshotai/Kimi-K2.6"}
    config = {"applications": [application(*pair) for pair in models.items()]}
    server = launcher.fresh().run(config, command=KIMI_RUN)
    wait_until_ready(server, count=2)
    for name, model in models.items():
        assert f"Ready at {server.url}/{name}/v1: {model}" in server.log()
        assert {chunk.model for chunk in stream(server, 5, f"/{name}", name)} == {name}
    chunks = stream(server, 500, "/new", "new")
    server.command.terminate()
    assert is_whole(chunks) and server.command.wait(timeout=120) == 0
    assert_leaves_nothing(server)


def test_serve_run_says_what_it_serves_and_runs_it_at_our_niceness(server):
    wait_for(lambda: "Ready at" in server.log(), 60, "Ready")
    assert f"Ready at {server.url}/v1: moonshotai/Kimi-K2.6" in server.log()
    assert "tokens and a KV cache of" in server.log()
    for title in ("VLLM::EngineCore", "ray::ServeReplica", "ray::HAProxyManager"):
        assert {process.nice() for process in server.processes(title)} == {os.nice(0)}


def test_haproxys_admin_socket_is_private(server):
    (manager,) = server.processes("ray::HAProxyManager")
    words = manager.children()[0].cmdline()
    config = Path(words[words.index("-f") + 1]).read_text()
    path = Path(re.search(r"stats socket (\S+)", config)[1])
    assert path.is_socket() and any(stat.S_IMODE(p.stat().st_mode) == 0o700 for p in path.parents)


@pytest.mark.ends_server
def test_serve_deploy_changes_settings_under_load_and_ctrl_c_then_stops_the_server(server):
    config = copy.deepcopy(server.config)

    def replica_ids():
        return {stage: {r["replica_id"] for r in server.replicas(stage, None)} for stage in Stage}

    def change(restarted, **args):
        before = replica_ids()
        config["applications"][0]["args"] |= args
        server.deploy(config)

        def is_done():
            now = replica_ids()
            return server.settled() and all(now[s].isdisjoint(before[s]) for s in restarted)

        wait_for(is_done, 300, f"new replicas of {restarted}")
        assert {stage for stage, now in replica_ids().items() if now != before[stage]} == restarted

    def status_with_choices(n):
        return post(server, {"messages": HELLO, "max_tokens": 2, "n": n}).status_code

    stop = threading.Event()

    def agent():
        turns = 0
        while not stop.is_set():
            assert is_whole(stream(server, 300))
            turns += 1
        return turns

    with ThreadPoolExecutor(4) as pool:
        agents = [pool.submit(agent) for _ in range(4)]
        try:
            assert status_with_choices(3) == 200
            change({Stage.RENDERER}, limits={"images": 5, "n": 2})
            assert status_with_choices(3) == 400
            change({Stage.INGRESS, Stage.PARSER}, max_resumes=2, stream_interval_ms=2_000)
        finally:
            stop.set()
    assert min(agent.result() for agent in agents) > 0
    # The same Engine now merges 2 s of tokens into a chunk. At the default there would be over 30.
    assert len(list(stream(server, 600))) < 15
    assert_stops_cleanly(server, stream(server, 20_000), signal.SIGINT)


def test_only_the_documented_ports_are_open_beyond_loopback(k3):
    def owners():
        for process in k3.processes():
            for connection in process.net_connections("tcp") if title_of(process) else ():
                address = ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                if connection.status == "LISTEN" and not address.is_loopback:
                    yield re.match(r"(ray::)?[^:\s]*", title_of(process))[0], connection.laddr.port

    k3.wait_until_settled()
    found = sorted(owners())
    assert {owner for owner, _ in found} == {"ray::HAProxyManager", "ray::ServeReplica"}, found
    replicas = len(k3.processes("ray::ServeReplica"))
    assert len(found) == replicas + 1, found
    manual = (ROOT / "docs" / "running.md").read_text()
    assert all(f"`{owner}`" in manual for owner, _ in found)


@pytest.mark.ends_server
def test_sigterm_drains_and_a_second_signal_stops_at_once(k3):
    k3.wait_until_settled()
    short, endless = stream(k3, 400), stream(k3, 10_000)
    (core,) = victims(k3, CORE)
    core.suspend()  # so that both are open at the signal
    k3.command.terminate()
    wait_for(lambda: get(k3, "/health").status_code == 503, 60, "/health to fail")
    core.resume()
    refusal = post(k3, {"messages": HELLO})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "shutting_down")
    assert is_whole(short)
    assert_stops_cleanly(k3, endless, signal.SIGTERM)


def assert_exits_with_its_cluster(server, part):
    (process,) = [process for process in server.processes() if process.name() == part]
    process.kill()
    assert server.command.wait(timeout=60) != 0
    assert "the Ray cluster has died" in server.log(), server.log()[-3000:]
    assert_leaves_nothing(server)


@pytest.mark.ends_server
def test_serve_run_exits_when_its_raylet_dies(split):
    assert_exits_with_its_cluster(split, "raylet")


@pytest.mark.ends_server
def test_kimi_serve_run_exits_when_rays_gcs_dies(gang):
    assert_exits_with_its_cluster(gang, "gcs_server")
