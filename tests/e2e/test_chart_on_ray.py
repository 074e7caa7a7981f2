"""The rendered RayService, on a local Ray cluster with one node for each of its pods."""

import json
import subprocess
import sys

from loadtest.servers import BIN, wait_for
from tests.e2e.client import KEYS, TOOLS, assert_fits, disturbed, post, scripted
from tests.k8s.chart import container, groups, render, serve_config, variables
from tests.support import HELLO, ROOT, calls_of, pipeline, tokenizer_for

CPU, GPUS, SPARE = "127.0.0.2", ["127.0.0.3", "127.0.0.4"], "127.0.0.5"


def start_parameters(group):
    return group["rayStartParams"] | {"object-store-memory": 100 << 20}


def start_pod(server, head, group, address):
    environment = {name: value for name, value in variables(group).items() if value}
    if "KIMI_API_KEYS" in variables(group):
        environment["KIMI_API_KEYS"] = KEYS[0]
    parameters = {key.replace("-", "_"): int(v) for key, v in start_parameters(group).items()}
    parameters |= {"gcs_address": head, "node_ip_address": address}
    program = ROOT / "tests" / "e2e" / "ray_node.py"
    server.spawn(
        sys.executable, program, json.dumps(parameters), **environment, VLLM_HOST_IP=address
    )
    wait_for(lambda: f"Joined as {address}" in server.log(), 120, "a Ray node")


def test_each_stage_lands_on_its_group_and_an_engine_spans_two_nodes(launcher):
    small = {"tensor_parallel_size": 1, "decode_context_parallel_size": 1, "kv_cache_dtype": "auto"}
    args = {
        "worker": "replay",
        "family": "k2.6",
        "tokenizer": tokenizer_for("k2.6"),
        "engine": small,
    }
    documents = render("kimi-k2-instruct", {"args": args, "gpu": {"perNode": 1}})
    pods = groups(documents)
    assert pods["gpu"]["numOfHosts"] == len(GPUS)
    server = launcher.fresh(variables(pods["head"]))
    head = server.start_head(*(f"--{k}={v}" for k, v in start_parameters(pods["head"]).items()))
    start_pod(server, head, pods["cpu"], CPU)
    for address in GPUS:
        start_pod(server, head, pods["gpu"], address)
    server.deploy(serve_config(documents))  # through the dashboard, as the operator does
    server.wait_until_healthy()

    def nodes(*stages):
        return {replica["node_ip"] for stage in stages for replica in server.replicas(stage, None)}

    assert nodes("Ingress", "Renderer", "Parser") == {CPU}
    assert nodes("Engine") < set(GPUS)
    workers = server.processes("ray::RayWorker")
    assert len({worker.ppid() for worker in workers}) == 2, "each is a child of its node's raylet"
    request = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
    assert post(server, request, key=None).status_code == 401
    assert_fits(*calls_of(post(server, request).json()["choices"][0])[0])

    # A pod that is deleted runs this first. Here it has to be told which node it is on.
    drain = container(pods["cpu"])["lifecycle"]["preStop"]["exec"]["command"][-1].split(" && ")[0]
    node = server.replicas("Ingress")[0]["node_id"]
    start_pod(server, head, pods["cpu"], SPARE)

    def delete_the_pod():
        command = f"{BIN}/{drain} --address {head} --node-id {node}"
        subprocess.run(command, shell=True, env=server.environment, check=True)

    words = " on" * 3_500
    body = scripted(pipeline("k2.6").ids(words), stream=True, reasoning_effort="none")
    (reply,) = disturbed(server, [body], b" on", delete_the_pod)
    assert (reply.turn.content, reply.turn.finish) == (words, "stop")
    wait_for(lambda: nodes("Ingress", "Renderer", "Parser") == {SPARE}, 180, "the stages to move")
    assert "resuming on another" not in server.replica_logs()
