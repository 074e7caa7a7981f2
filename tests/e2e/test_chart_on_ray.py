"""The rendered RayServices, on a local Ray cluster with one node for each of its pods."""

import contextlib
import json
import re
import subprocess
import sys
from collections import Counter
from random import Random
from types import SimpleNamespace

import psutil
import pytest

from loadtest.harness.servers import BIN, free_port, title_of, wait_for
from loadtest.inputs import workload
from tests.e2e.client import KEYS, TOOLS, assert_fits, disturbed, post, scripted
from tests.k8s.chart import container, groups, render, serve_config, variables
from tests.support import HELLO, ROOT, calls_of, pipeline, tokenizer_for

pytestmark = pytest.mark.soak

# Ingress replicas listen only on 127.0.0.1 here, so that is the address at which the first CPU
# pod's HAProxy can reach the second pod's. The head has it too, but runs no stage.
CPUS, GPUS, SPARE = ["127.0.0.2", "127.0.0.1"], ["127.0.0.4", "127.0.0.5"], "127.0.0.6"


def start_parameters(group):
    return group["rayStartParams"] | {"object-store-memory": 100 << 20}


def environment_of(server, group):
    """The pod's variables, with its volumes in the server's folder."""
    given = {name: value for name, value in variables(group).items() if value}
    given = {name: re.sub("^/", f"{server.folder}/", value) for name, value in given.items()}
    if "KIMI_STORE_URL" in given:  # there is no Service here
        given["KIMI_STORE_URL"] = f"sqlite:///{server.folder}/store.db"
    return given | ({"KIMI_API_KEYS": KEYS[0]} if "KIMI_API_KEYS" in variables(group) else {})


def start_pod(server, head, group, address):
    """Returns the port of the pod's HAProxy. The pods share this machine, so each gets its own."""
    names = ("WORKER_PROXY_HTTP", "HAPROXY_METRICS", "HAPROXY_STATS")
    ports = {f"RAY_SERVE_{name}_PORT": str(free_port()) for name in names}
    parameters = {key.replace("-", "_"): int(v) for key, v in start_parameters(group).items()}
    parameters |= {"gcs_address": head, "node_ip_address": address}
    command = (sys.executable, ROOT / "tests" / "e2e" / "ray_node.py", json.dumps(parameters))
    server.spawn(*command, **environment_of(server, group), **ports, VLLM_HOST_IP=address)
    wait_for(lambda: f"Joined as {address}" in server.log(), 120, "a Ray node")
    return int(ports["RAY_SERVE_WORKER_PROXY_HTTP_PORT"])


def pod_processes(server, address):
    titles = {process: title_of(process) for process in server.processes(sys.executable)}
    (node,) = [p for p, title in titles.items() if "ray_node.py" in title and address in title]
    return [node, *node.children(recursive=True)]


def delete_pod(server, head, group, address, node_id):
    """Does what the kubelet does: runs the stop hook, and then kills what is left. The nodes
    share this machine, so the hook is told its node and is shown only that node's processes."""
    processes, proc = pod_processes(server, address), server.folder / "proc"
    proc.mkdir()
    for process in processes:
        (proc / str(process.pid)).symlink_to(f"/proc/{process.pid}")
    (proxy,) = [p for p in processes if title_of(p).startswith("ray::HAProxyManager")]
    *shell, hook = container(group)["lifecycle"]["preStop"]["exec"]["command"]
    hook = hook.replace(
        "ray drain-node", f"{BIN}/ray drain-node --address {head} --node-id {node_id}"
    )
    subprocess.run([*shell, hook.replace("/proc/", f"{proc}/")], env=server.environment, check=True)
    assert not title_of(proxy), "the hook ended before the proxy had drained"
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def test_a_release_spreads_its_stages_drains_a_pod_and_checks_its_nodes(launcher):
    engine = {"tensor_parallel_size": 1, "decode_context_parallel_size": 1}
    engine |= {"kv_cache_dtype": "auto", "async_scheduling": False}
    args = {"worker": "replay", "family": "k2.6", "tokenizer": tokenizer_for("k2.6")}
    args |= {"engine": engine, "replay_step_ms": 100}
    values = {"args": args, "gpu": {"perNode": 1}}
    documents = render("kimi-k2-instruct", values)
    pods = groups(documents)
    assert (pods["cpu"]["minReplicas"], pods["gpu"]["numOfHosts"]) == (len(CPUS), len(GPUS))
    server = launcher.fresh(variables(pods["head"]))
    head = server.start_head(*(f"--{k}={v}" for k, v in start_parameters(pods["head"]).items()))

    def nodes(stage, state="RUNNING"):
        return sorted(replica["node_ip"] or "" for replica in server.replicas(stage, state))

    for address in GPUS:
        start_pod(server, head, pods["gpu"], address)
    first_pod = SimpleNamespace(port=start_pod(server, head, pods["cpu"], CPUS[0]))
    server.deploy(serve_config(documents))  # through the dashboard, as the operator does
    wait_for(lambda: nodes("Renderer"), 300, "a replica on the only CPU pod")
    start_pod(server, head, pods["cpu"], CPUS[1])  # late, as a pod on a new node is
    server.wait_until_healthy()
    server.wait_until_settled()

    assert nodes("Ingress") == nodes("Renderer") == nodes("Parser") == sorted(CPUS)
    assert set(nodes("Engine")) < set(GPUS)
    workers = server.processes("ray::RayWorker")
    assert len({worker.ppid() for worker in workers}) == 2, "each is a child of its node's raylet"
    request = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
    assert post(server, request, key=None).status_code == 401
    assert_fits(*calls_of(post(server, request).json()["choices"][0])[0])

    start_pod(server, head, pods["cpu"], SPARE)
    (node_id,) = [r["node_id"] for r in server.replicas("Ingress") if r["node_ip"] == CPUS[0]]
    words = " on" * 500  # 50 s, which is longer than Serve's minimum time to drain
    body = scripted(pipeline("k2.6").ids(words), stream=True, reasoning_effort="none")
    replies = disturbed(
        first_pod,  # its HAProxy hands half of these to the other pod's Ingress
        [body] * 4,
        b" on",
        lambda: delete_pod(server, head, pods["cpu"], CPUS[0], node_id),
    )
    assert {(reply.turn.content, reply.turn.finish) for reply in replies} == {(words, "stop")}
    assert "resuming on another" not in server.replica_logs()
    for stage in ("Ingress", "Renderer", "Parser"):
        wait_for(lambda stage=stage: nodes(stage) == [CPUS[1], SPARE], 180, f"the {stage} to move")

    # With the real worker, the Engine finds that these GPUs are only logical.
    del args["worker"], args["replay_step_ms"]
    server.deploy(serve_config(render("kimi-k2-instruct", values)))
    wait_for(lambda: "this node cannot run" in str(server.application()), 300, "the node checks")


@pytest.mark.parametrize(
    ("config", "engine"),
    [
        ("kimi-gang", {"data_parallel_size": 2, "tensor_parallel_size": 2}),
        ("kimi-split", {"tensor_parallel_size": 1, "decode_context_parallel_size": 1}),
    ],
)
def test_a_gang_and_a_split_span_two_nodes(launcher, config, engine):
    """Each GPU pod has as many logical GPUs as one replica needs."""
    gpus = engine["tensor_parallel_size"]
    args = {"worker": "replay", "family": "k2.6", "tokenizer": tokenizer_for("k2.6")}
    stages = {stage: {"num_replicas": 1} for stage in ("Ingress", "Renderer", "Parser")}
    stages["Engine"] = {"num_replicas": engine.get("data_parallel_size", 1)}
    values = {"args": args | {"engine": engine}, "gpu": {"perNode": gpus}, "deployments": stages}
    documents = render(config, values)
    pods = groups(documents)
    assert pods["gpu"]["replicas"] * pods["gpu"]["numOfHosts"] == len(GPUS)
    server = launcher.fresh(variables(pods["head"]))
    head = server.start_head(*(f"--{k}={v}" for k, v in start_parameters(pods["head"]).items()))
    for address in GPUS:
        start_pod(server, head, pods["gpu"], address)
    start_pod(server, head, pods["cpu"], CPUS[1])
    server.deploy(serve_config(documents))
    server.wait_until_healthy()
    server.wait_until_settled()

    workers = Counter(worker.ppid() for worker in server.processes("ray::RayWorker"))
    assert list(workers.values()) == [gpus] * 2, "each is a child of its node's raylet"
    for seed in range(8):
        messages = [{"role": "user", "content": workload.prose(Random(seed), 10_000)}]
        request = {"messages": messages, "tools": TOOLS, "tool_choice": "required"}
        assert_fits(*calls_of(post(server, request).json()["choices"][0])[0])
    logs = server.replica_logs("Engine")
    if config == "kimi-split":
        assert sum(map(int, re.findall(r"Fetched (\d+) tokens", logs))) > 8 * 10_000
    else:
        assert len(set(re.findall(r"kimi_Engine (\w+) .*Generated", logs))) == 2
