"""Starting, changing and stopping a server, as its operator does."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from app.config.stages import Stage
from loadtest.harness.servers import BIN, shipped_config, wait_for
from tests.support import HELLO, pipeline, tokenizer_for

SERVE_RUN = (BIN / "serve", "run")
KIMI_RUN = (BIN / "kimi-serve", "run")


def replay_config(**args):
    return shipped_config("replay", tokenizer=tokenizer_for("k2.6"), **args)


def launch(launcher, command, config):
    """Returns the server and its command. Only the config may set Ray's and Serve's tuning."""
    server = launcher.fresh({"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"})
    for name in config.get("controller_options", {}).get("runtime_env", {}).get("env_vars", ()):
        server.environment.pop(name, None)
    server.spawn(*command, server._write(config))
    return server, server._commands[-1]


def assert_fails_with(server, command, cause):
    assert command.wait(timeout=400) != 0
    assert cause in server.log().splitlines()[-1], server.log()[-3000:]


def wait_until_ready(server, command, count=1):
    def is_ready():
        log = server.log()
        assert "Traceback" not in log and "Unhandled error" not in log, log[-6000:]
        return log.count("Ready at") == count or command.poll()

    wait_for(is_ready, 400, "readiness")
    assert command.poll() is None, server.log()[-6000:]


def stream(server, tokens, prefix="", model="kimi"):
    client = openai.OpenAI(base_url=f"{server.url}{prefix}/v1", api_key="none", max_retries=0)
    script = pipeline("k2.6").vocabulary.encode(" ".join(map(str, range(tokens))))[:tokens]
    return client.chat.completions.create(
        model=model,
        messages=HELLO,
        stream=True,
        max_tokens=tokens,
        extra_body={"replay": {"token_ids": script}},
    )


def assert_stops_cleanly(server, command, number, **where):
    chunks = stream(server, 5_000, **where)
    next(chunks)
    command.send_signal(number)
    with pytest.raises(openai.APIError) as raised:
        list(chunks)
    assert raised.value.code == "shutting_down"
    assert command.wait(timeout=120) == 0
    log = server.log()
    assert "Traceback" not in log and "failed to shut down" not in log, log[-6000:]


def test_serve_run_exits_with_the_cause_when_there_are_no_gpus(launcher):
    server, command = launch(launcher, SERVE_RUN, shipped_config("kimi"))
    assert_fails_with(server, command, "needs 8 GPUs, and this Ray cluster has 0. To try the")


@pytest.mark.soak
def test_serve_run_names_a_busy_port(launcher):
    server = launcher.fresh()
    with socket.create_server(("127.0.0.1", server.port)):
        server.run(replay_config())
        assert_fails_with(server, server._commands[-1], f"port {server.port} is in use")


@pytest.mark.soak
def test_kimi_serve_run_exits_with_the_cause_when_vllm_refuses_an_argument(launcher):
    config = replay_config(engine={"max_model_length": 5})
    assert_fails_with(*launch(launcher, KIMI_RUN, config), "did you mean 'max_model_len'")


@pytest.mark.soak
def test_kimi_serve_run_serves_two_models_from_a_short_config_until_sigterm(launcher):
    def application(name, model):
        args = {"model": model, "served_model_name": name, "worker": "replay"}
        args |= {"tokenizer": tokenizer_for("k2.6"), "engine": {"max_model_len": 8_192}}
        options = {"name": name, "route_prefix": f"/{name}", "import_path": "app.main:build"}
        return options | {"args": args}

    models = {"old": "moonshotai/Kimi-K2.5", "new": "moonshotai/Kimi-K2.6"}
    config = {"applications": [application(*pair) for pair in models.items()]}
    server, command = launch(launcher, KIMI_RUN, config)
    wait_until_ready(server, command, count=2)
    for name, model in models.items():
        assert f"Ready at {server.url}/{name}/v1: {model}" in server.log()
        assert {chunk.model for chunk in stream(server, 5, f"/{name}", name)} == {name}
    assert_stops_cleanly(server, command, signal.SIGTERM, prefix="/new", model="new")


@pytest.mark.soak
def test_serve_deploy_changes_settings_under_load_and_ctrl_c_then_stops_the_server(launcher):
    server, command = launch(launcher, SERVE_RUN, replay_config())
    wait_until_ready(server, command)
    assert f"Ready at {server.url}/v1: moonshotai/Kimi-K2.6" in server.log()
    assert "tokens and a KV cache of" in server.log()
    for title in ("VLLM::EngineCore", "ray::ServeReplica", "ray::HAProxyManager"):
        assert {process.nice() for process in server.processes(title)} == {os.nice(0)}

    def replica_ids():
        return {stage: {r["replica_id"] for r in server.replicas(stage, None)} for stage in Stage}

    def change(restarted, **args):
        before = replica_ids()
        server.deploy(replay_config(**args))

        def is_done():
            now = replica_ids()
            return server.settled() and all(now[s].isdisjoint(before[s]) for s in restarted)

        wait_for(is_done, 300, f"new replicas of {restarted}")
        assert {stage for stage, now in replica_ids().items() if now != before[stage]} == restarted

    def status_with_choices(n):
        request = {"model": "kimi", "messages": HELLO, "max_tokens": 2, "n": n}
        return httpx.post(f"{server.url}/v1/chat/completions", json=request, timeout=60).status_code

    stop = threading.Event()

    def agent():
        turns = 0
        while not stop.is_set():
            assert any(c.choices and c.choices[0].finish_reason for c in list(stream(server, 150)))
            turns += 1
        return turns

    with ThreadPoolExecutor(8) as pool:
        agents = [pool.submit(agent) for _ in range(8)]
        try:
            assert status_with_choices(3) == 200
            args = {"limits": {"images": 5, "n": 2}}
            change({Stage.RENDERER}, **args)
            assert status_with_choices(3) == 400
            args |= {"max_resumes": 2, "stream_interval_ms": 2_000}
            change({Stage.INGRESS, Stage.PARSER}, **args)
        finally:
            stop.set()
    turns = [agent.result() for agent in agents]
    print("turns without a failure:", sum(turns))
    assert min(turns) > 0
    # The same Engine now merges 2 s of tokens into a chunk. At the default there would be over 40.
    assert len(list(stream(server, 150))) < 12
    assert_stops_cleanly(server, command, signal.SIGINT)
