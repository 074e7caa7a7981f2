"""How the chart turns a config and values into a Serve config, and sizes the pods from it."""

import re
from importlib.metadata import version

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from app.cluster.placement import engine_placement
from app.config.document import ConfigFile
from app.config.settings import load_settings
from app.config.shipped import config_names, config_text
from app.config.stages import engine_stages
from app.launch.validation import validate
from app.sizing.hardware import Layout
from k8s import list_args_keys
from tests.k8s.chart import (
    CHART,
    GPU_CONFIGS,
    Refused,
    args_of,
    container,
    deployments,
    groups,
    of_kind,
    render,
    serve_config,
    tasks,
    variables,
    volumes,
)

CPU_STAGES = ("Ingress", "Renderer", "Parser")


def engine_values(**engine):
    return {"args": {"engine": engine}}


def test_each_gpu_config_has_a_values_file():
    assert [name for name in config_names() if name.startswith("kimi")] == GPU_CONFIGS


@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_the_serve_config_is_the_shipped_one_with_two_of_each_cpu_stage(name):
    documents, expected = render(name), yaml.safe_load(config_text(name))
    expected["http_options"]["host"] = "0.0.0.0"
    for stage in expected["applications"][0]["deployments"]:
        if stage["name"] in CPU_STAGES:
            stage["autoscaling_config"]["min_replicas"] = 2
            stage["max_replicas_per_node"] = 1
        else:
            stage["graceful_shutdown_timeout_s"] = 1_200
    assert serve_config(documents) == expected
    ServeDeploySchema.model_validate(expected)
    serve_variables = expected["controller_options"]["runtime_env"]["env_vars"]
    for group in groups(documents).values():
        assert serve_variables.items() <= variables(group).items()


@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_the_pods_and_the_volume_hold_every_replica(name):
    documents = render(name)
    settings, pods, stages = (
        load_settings(args_of(documents)),
        groups(documents),
        deployments(documents),
    )
    gpu, placement = pods["gpu"], engine_placement(settings)
    per_pod = container(gpu)["resources"]["limits"]["nvidia.com/gpu"]
    assert per_pod == int(gpu["rayStartParams"]["num-gpus"])
    assert per_pod >= settings.topology.tensor_parallel_size
    ranks, strategy = (
        settings.topology.data_parallel_size,
        placement.get("placement_group_strategy"),
    )
    assert per_pod * gpu["numOfHosts"] == ranks * len(placement["placement_group_bundles"])
    assert (gpu["numOfHosts"] == 1) == (strategy == "STRICT_PACK")
    least = [stages[s]["autoscaling_config"]["min_replicas"] for s in engine_stages(settings)]
    assert gpu["replicas"] * ranks == sum(least)

    cores = {key: int(group["rayStartParams"]["num-cpus"]) for key, group in pods.items()}
    assert cores["gpu"] == cores["head"] == 0
    assert cores["cpu"] >= len(CPU_STAGES), "a pod holds one replica of each"
    for stage in CPU_STAGES:
        scaling = stages[stage]["autoscaling_config"]
        assert scaling["min_replicas"] <= pods["cpu"]["minReplicas"]
        assert scaling["max_replicas"] < pods["cpu"]["maxReplicas"]

    size = of_kind(documents, "PersistentVolumeClaim")[0]["spec"]["resources"]["requests"]
    weights_gb = Layout.of(settings.family, settings.model, settings.engine).weights_gb
    assert int(size["storage"].removesuffix("Gi")) > weights_gb


def test_values_can_add_and_remove_the_prefill():
    prefill = {"engine": {"tensor_parallel_size": 4, "decode_context_parallel_size": 4}}
    values = {"args": {"prefill": prefill}, "deployments": {"Prefill": {"num_replicas": 3}}}
    added, removed = render("kimi", values), render("kimi-split", {"args": {"prefill": None}})
    for documents in (added, removed):
        validate(ConfigFile("rendered", serve_config(documents)))
    assert groups(added)["gpu"]["replicas"] == 1 + 2, "two of these Prefills share a pod"
    assert "Prefill" not in deployments(removed) and groups(removed)["gpu"]["replicas"] == 1


def test_values_can_set_false_change_a_type_and_remove_a_key():
    engine = {"trust_remote_code": False, "speculative_config": None}
    values = {"args": {"served_model_name": ["team-*", "team"], "engine": engine}}
    documents = render("kimi-offload", values | {"loadTest": {"enabled": True}})
    args = args_of(documents)
    assert args["engine"]["trust_remote_code"] is False
    assert "speculative_config" not in args["engine"]
    assert args["served_model_name"] == ["team-*", "team"]
    (master,) = [job for job in of_kind(documents, "Job") if "master" in job["metadata"]["name"]]
    assert "--model=team" in container(master["spec"])["args"]
    assert "eagle" not in str(container(tasks(documents)["download"])["args"])


@pytest.mark.parametrize(
    ("config", "engine", "gpu_pods"),
    [
        ("kimi", {"num_replicas": 3}, 3),
        ("kimi", {"num_replicas": "auto"}, 1),
        ("kimi", {"autoscaling_config": {"min_replicas": 0}}, 0),
        ("replay", {"autoscaling_config": {"max_replicas": 2}}, 1),
    ],
)
def test_serve_accepts_either_way_of_counting_replicas(config, engine, gpu_pods):
    stages = {"Engine": engine, "Ingress": {"num_replicas": 1}}
    documents = render(values={"config": config, "deployments": stages})
    ServeDeploySchema.model_validate(serve_config(documents))
    gpu = groups(documents)["gpu"]
    assert gpu["replicas"] == gpu_pods
    assert deployments(documents)["Ingress"]["num_replicas"] == 1


def test_two_of_each_stage_gives_way_to_the_users_limits():
    stages = {
        "Ingress": {"autoscaling_config": {"max_replicas": 1}},
        "Parser": {"autoscaling_config": {"min_replicas": 1}},
    }
    documents = render(values={"deployments": stages, "cpu": {"minReplicas": 1, "maxReplicas": 2}})
    ServeDeploySchema.model_validate(serve_config(documents))
    found = deployments(documents)
    assert [found[name]["autoscaling_config"]["min_replicas"] for name in CPU_STAGES] == [1, 2, 1]
    assert "max_replicas_per_node" not in found["Renderer"], "its eight replicas must fit two pods"


CONNECTOR = {
    "kv_connector": "OffloadingConnector",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 500 << 30},
}


@pytest.mark.parametrize(
    ("config", "values", "memory", "shared"),
    [
        ("kimi-k3", {}, "700Gi", "64Gi"),
        ("kimi", {"gpu": {"sharedMemory": "64Gi"}}, "700Gi", "64Gi"),
        ("kimi-offload", {}, "1700Gi", "1064Gi"),
        ("kimi-offload", engine_values(kv_offloading_size=600.5), "1301Gi", "665Gi"),
        ("kimi-gang", engine_values(kv_offloading_size=100), "1500Gi", "864Gi"),
        ("kimi", engine_values(kv_transfer_config=CONNECTOR), "1200Gi", "564Gi"),
        (
            "kimi-offload",
            {"gpu": {"sharedMemory": "1.1Ti", "resources": {"memory": "1500G"}}},
            "1500G",
            "1.1Ti",
        ),
    ],
)
def test_a_gpu_pods_memory_holds_the_offload_tier(config, values, memory, shared):
    documents = render(config, values)
    load_settings(args_of(documents))
    gpu = groups(documents)["gpu"]
    resources = container(gpu)["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"] == memory
    assert volumes(gpu)["shared-memory"]["emptyDir"]["sizeLimit"] == shared


def test_a_pod_that_sizes_its_host_tier_may_use_all_its_nodes_memory():
    gpu = groups(render("kimi", {}))["gpu"]
    resources = container(gpu)["resources"]
    assert resources["requests"]["memory"] == "700Gi" and "memory" not in resources["limits"]
    assert volumes(gpu)["shared-memory"]["emptyDir"] == {"medium": "Memory"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"gpu": {"perNod": 4}}, "perNod"),
        ({"config": "kimi-k4"}, "kimi-k4"),
        ({"gpu": {"perNode": 4}}, "must fit on one node"),
        ({"deployments": {"Engin": {}}}, "none named Engin"),
        ({"httpRoute": {"enabled": True}}, "must name a Gateway"),
        ({"cpu": {"minReplicas": 20}}, "greater than"),
        ({"args": {"served_model": "kimi"}}, 'args has no key "served_model"'),
        ({"args": {"limits": {"image": 4}}}, 'args.limits has no key "image"'),
        (engine_values(max_model_length=8), 'args.engine has no key "max_model_length"'),
        ({"config": "kimi-offload", "gpu": {"sharedMemory": "64Gi"}}, "64Gi cannot hold 1000 GiB"),
        ({"config": "kimi-offload", "gpu": {"resources": {"memory": "1T"}}}, "1T cannot hold"),
        ({"args": {"prefill": {"min_token": 1}}}, 'args.prefill has no key "min_token"'),
        ({"args": {"prefill": {"engine": {"tp": 1}}}}, 'args.prefill.engine has no key "tp"'),
        ({"deployments": {"Prefill": {}}}, "none named Prefill"),
        ({"secrets": {"keysFile": "keys"}, "allowAnonymous": True}, "contradicts"),
        (
            {
                "deployments": {
                    "Engine": {"num_replicas": 2, "autoscaling_config": {"max_replicas": 2}}
                }
            },
            "not both",
        ),
    ],
)
def test_a_bad_value_is_named(values, cause):
    with pytest.raises(Refused, match=cause):
        render(values=values)


def test_the_chart_knows_the_keys_that_the_server_knows():
    listed = yaml.safe_load(list_args_keys.FILE.read_text())
    assert listed == list_args_keys.known_keys(), "run: python -m k8s.list_args_keys"


def test_the_chart_and_the_package_have_one_version():
    versions = re.findall(r"ersion: (\d\S+)", (CHART / "Chart.yaml").read_text())
    assert versions == [version("kimi-serve")] * 2
