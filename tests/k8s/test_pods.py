"""The chart's pods and their image: what they may do, and what their commands do."""

import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from loadtest.harness.servers import BIN, free_port
from tests.k8s.chart import (
    CHART,
    GROUP_SETTINGS,
    POD_SETTINGS,
    VARIANTS,
    container,
    deployments,
    groups,
    mounts,
    of_kind,
    ray_cluster,
    render,
    tasks,
    variables,
    volumes,
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_rules_that_kuberays_operator_adds_to_its_schema(variant):
    documents = render(*VARIANTS[variant])
    cluster = ray_cluster(documents)
    assert cluster["rayVersion"] == version("ray")
    assert cluster["authOptions"].keys() == {"mode", "secretName"}
    assert "name" not in cluster["headGroupSpec"].get("headService", {}).get("metadata", {})
    assert "serve" in [port["name"] for port in container(cluster["headGroupSpec"])["ports"]]
    for group in groups(documents).values():
        assert group.get("minReplicas", 0) <= group.get("maxReplicas", 0)
        assert "resources" not in group, "they are stated in rayStartParams"
        assert not group["rayStartParams"].keys() & {"labels", "redis-password", "redis-username"}
        assert group["template"]["spec"].get("restartPolicy") in (None, "Never")
        managed = {"RAY_REDIS_ADDRESS", "REDIS_PASSWORD", "RAY_enable_autoscaler_v2"}
        assert not variables(group).keys() & managed


@pytest.mark.parametrize("config", [None, "kimi-gang", "kimi-split"])
def test_by_default_a_key_is_needed_and_only_the_api_port_is_open(config):
    documents = render(config)
    assert "KIMI_API_KEYS" in variables(groups(documents)["cpu"])
    service = of_kind(documents, "RayService")[0]["spec"]["serveService"]["spec"]
    assert [port["port"] for port in service["ports"]] == [8000]
    policy = of_kind(documents, "NetworkPolicy")[0]["spec"]
    open_to_all = [rule for rule in policy["ingress"] if "from" not in rule]
    assert open_to_all == [{"ports": [{"port": 8000}]}]
    any_port = [rule for rule in policy["ingress"] if "ports" not in rule]  # such as NIXL's
    assert any_port == [{"from": [{"podSelector": policy["podSelector"]}]}]
    for group in groups(documents).values():
        labels = group["template"]["metadata"]["labels"]
        assert policy["podSelector"]["matchLabels"].items() <= labels.items()


@pytest.mark.parametrize(
    ("name", "component", "admitted"),
    [
        pytest.param("kuberay-operator", "kuberay-operator", True, id="installed by Helm"),
        pytest.param("kuberay-operator", "renamed", True, id="with componentOverride"),
        pytest.param("kuberay", "kuberay-operator", True, id="installed by kustomize"),
        pytest.param("kuberay", "", False, id="another Ray cluster's pod"),
    ],
)
def test_only_the_operator_reaches_rays_dashboard(name, component, admitted):
    labels = {"app.kubernetes.io/name": name, "app.kubernetes.io/component": component}
    rules = of_kind(render(), "NetworkPolicy")[0]["spec"]["ingress"]
    (rule,) = [rule for rule in rules if rule.get("ports") == [{"port": 8265}]]
    selectors = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
    assert any(selector.items() <= labels.items() for selector in selectors) == admitted


def test_the_monitor_and_the_routes_refer_to_things_that_exist():
    documents = render(*VARIANTS["everything"])
    monitor = of_kind(documents, "PodMonitor")[0]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    token = ray_cluster(documents)["authOptions"]["secretName"]
    assert endpoint["authorization"] == {"credentials": {"name": token, "key": "auth_token"}}
    for group in groups(documents).values():
        assert (
            monitor["selector"]["matchLabels"].items()
            <= group["template"]["metadata"]["labels"].items()
        )
        assert {"name": endpoint["port"], "containerPort": 8080} in container(group)["ports"]

    service = of_kind(documents, "RayService")[0]["spec"]["serveService"]
    name, port = service["metadata"]["name"], service["spec"]["ports"][0]["port"]
    (route,) = of_kind(documents, "HTTPRoute")[0]["spec"]["rules"]
    assert route == {"backendRefs": [{"name": name, "port": port}], "timeouts": {"request": "0s"}}
    (path,) = of_kind(documents, "Ingress")[0]["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"] == {"name": name, "port": {"number": port}}


def test_only_a_root_container_is_given_a_capability():
    documents = render(*VARIANTS["everything"])
    pods = groups(documents) | tasks(documents)
    assert pods.keys() == {"head", "cpu", "gpu", "download", "verify", "locust"}
    for pod in pods.values():
        assert pod["template"]["spec"]["securityContext"]["runAsNonRoot"]
        assert container(pod)["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    context = container(groups(render(*VARIANTS["rdma-as-root"]))["gpu"])["securityContext"]
    assert (context["runAsUser"], context["runAsNonRoot"]) == (0, False)
    assert context["capabilities"]["add"] == ["IPC_LOCK"]


def test_a_companys_settings_reach_every_pod():
    documents = render(*VARIANTS["everything"])
    for pod in (groups(documents) | tasks(documents)).values():
        metadata, spec = pod["template"]["metadata"], pod["template"]["spec"]
        assert metadata["labels"]["team"] == "platform"
        assert GROUP_SETTINGS["podAnnotations"].items() <= metadata["annotations"].items()
        assert (spec["affinity"], spec["serviceAccountName"]) == (POD_SETTINGS["affinity"], "kimi")
    for group in groups(documents).values():
        assert {key: group["template"]["spec"][key] for key in POD_SETTINGS} == POD_SETTINGS
        assert variables(group)["LARGE"] == "18000000"
        assert {"name": "POD"} | GROUP_SETTINGS["env"]["POD"] in container(group)["env"]
    for pod in (*groups(documents).values(), tasks(documents)["download"]):
        assert mounts(pod)["/etc/authorities"]["name"] in volumes(pod)


def test_the_keys_file_is_mounted_so_that_the_kubelet_updates_it():
    cpu = groups(render(values={"secrets": {"keysFile": "named"}}))["cpu"]
    folder, name = os.path.split(variables(cpu)["KIMI_API_KEYS_FILE"])
    mount = mounts(cpu)[folder]
    assert "subPath" not in mount
    secret = volumes(cpu)[mount["name"]]["secret"]
    assert secret == {"secretName": "named", "items": [{"key": "keys.yaml", "path": name}]}


def test_the_autoscaler_waits_a_day_for_a_pod():
    entries = ray_cluster(render())["autoscalerOptions"]["env"]
    code = (
        "from ray.autoscaler.v2.instance_manager.config import InstanceReconcileConfig as Config;"
        "print(Config().allocate_status_timeout_s)"
    )
    environment = os.environ | {entry["name"]: entry["value"] for entry in entries}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=environment)) == 86_400


@pytest.mark.parametrize(
    "title",
    [
        "ray::ServeReplica:kimi:Parser",
        "ray::RayWorkerProc",
        "ray::HAProxyManager",
        "ray::ProxyActor",
    ],
)
def test_the_stop_hook_waits_for_replicas_and_for_the_proxy(title, tmp_path):
    """Here `sleep` ends the process that the hook should wait for."""
    command = container(groups(render())["cpu"])["lifecycle"]["preStop"]["exec"]["command"]
    for pid, name in ((1, "raylet"), (2, "ray::IDLE"), (3, title)):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / str(pid) / "cmdline").write_text(name + "\0")
    stubs = 'ray() { echo "$1"; }; sleep() { echo waited; rm 3/cmdline || exit; };'
    command[-1] = stubs + command[-1].replace("/proc/", "")
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.split() == ["drain-node", "waited"]


def test_a_pod_that_is_going_serves_until_its_replacement_has_loaded():
    documents = render(values={"drainSeconds": 100, "gpu": {"loadSeconds": 900}})
    gpu = groups(documents)["gpu"]
    hook = container(gpu)["lifecycle"]["preStop"]["exec"]["command"][-1]
    deadline = int(re.search(r"--deadline-remaining-seconds (\d+)", hook)[1])
    assert deadline - deployments(documents)["Engine"]["graceful_shutdown_timeout_s"] == 900
    assert gpu["template"]["spec"]["terminationGracePeriodSeconds"] > deadline


@pytest.mark.parametrize(
    ("config", "pods"),
    [("kimi", 1), ("kimi-gang", 2), ("kimi-split", 2), ("kimi-k2-instruct", 1_000_000)],
)
def test_the_budget_keeps_every_pod_of_one_engine(config, pods):
    budgets = of_kind(render(config), "PodDisruptionBudget")
    kept = {budget["metadata"]["name"]: budget["spec"]["minAvailable"] for budget in budgets}
    assert kept == {"kimi-head": 1, "kimi-cpu": 1, "kimi-gpu": pods}


def test_the_download_first_checks_the_config_by_the_servers_rules():
    job = tasks(render(values={"args": {"engine": {"tensor_parallel_size": 4}}}))["download"]
    (check,) = job["template"]["spec"]["initContainers"]
    environment = {entry["name"]: entry["value"] for entry in check["env"]}
    environment["PATH"] = f"{BIN}:/usr/bin:/bin"
    command = check["command"] + check["args"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 2 and "decode_context_parallel_size is 8" in run.stderr, run.stderr


def test_compile_caches_are_on_the_volume_unless_it_may_be_read_only():
    gpu = groups(render())["gpu"]
    mount = mounts(gpu)["/compile-cache"]
    assert mount["name"] == "models" and not mount.get("readOnly")
    assert not volumes(gpu)["models"]["persistentVolumeClaim"]["readOnly"]
    assert mounts(gpu)["/models"]["readOnly"]

    gpu = groups(render(*VARIANTS["minimal"]))["gpu"]
    assert volumes(gpu)["models"]["persistentVolumeClaim"]["readOnly"]
    assert "/compile-cache" not in str(gpu)
    values = {"modelVolume": {"download": False, "compileCache": True}}
    assert "/compile-cache" in mounts(groups(render(values=values))["gpu"])


@pytest.mark.soak
def test_each_compiler_obeys_the_pods_cache_variables(tmp_path):
    code = """
import flashinfer.jit.env, tilelang.env, triton.knobs, vllm.envs
from cutlass.base_dsl.cache_helpers import get_default_generated_ir_path
from tilelang.env import env
print(flashinfer.jit.env.FLASHINFER_CACHE_DIR, env.TILELANG_CACHE_DIR, triton.knobs.cache.dir,
      vllm.envs.VLLM_CACHE_ROOT, get_default_generated_ir_path())
"""
    caches = {
        name: f"{tmp_path}{value}"
        for name, value in variables(groups(render())["gpu"]).items()
        if str(value).startswith("/compile-cache/")
    }
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | caches, text=True
    )
    folders = output.splitlines()[-1].split()
    assert [folder.startswith(str(tmp_path)) for folder in folders] == [True] * len(caches), folders


def test_the_image_installs_flashinfers_kernels_without_a_gpu():
    dockerfile = (CHART.parent / "Dockerfile").read_text()
    (command,) = re.findall(r"^RUN .*python (-m flashinfer \S+)", dockerfile, re.MULTILINE)
    plan = subprocess.check_output([sys.executable, *command.split(), "--dry-run"], text=True)
    wanted = version("flashinfer-python")
    major, minor = re.search(r"FROM nvidia/cuda:(\d+)\.(\d+)", dockerfile).groups()
    assert f"flashinfer-cubin=={wanted}" in plan
    assert f"flashinfer-jit-cache=={wanted}+cu{major}{minor}" in plan


def test_helm_test_runs_verify_with_arguments_that_it_accepts(tmp_path):
    pod = tasks(render("kimi", {"verify": {"extraArgs": ["--wait=0"]}}))["verify"]
    assert pod["template"]["metadata"]["annotations"]["helm.sh/hook"] == "test"
    url, *options = container(pod)["args"]
    assert url == "http://kimi-api:8000"
    nobody = f"127.0.0.1:{free_port()}"
    environment = os.environ | variables(pod) | {"KIMI_API_KEYS": "a,b", "PATH": f"{BIN}:/bin"}
    command = [*container(pod)["command"], f"http://{nobody}", *options]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 2 and nobody in run.stderr and "usage:" not in run.stderr, run.stderr
