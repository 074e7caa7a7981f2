"""What the rendered chart must hold, beyond what a schema can say."""

import re
from importlib.metadata import version

import pytest
import yaml

from app.cli import capacity
from app.config.settings import load_settings
from app.config.shipped import config_text
from app.engine.placement import engine_placement
from tests.k8s.chart import (
    CHART,
    GPU_CONFIGS,
    VARIANTS,
    Refused,
    container,
    groups,
    of_kind,
    render,
    serve_config,
    variables,
)


@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_the_serve_config_is_the_shipped_one(name):
    documents, shipped = render(name), yaml.safe_load(config_text(name))
    shipped["http_options"]["host"] = "0.0.0.0"
    assert serve_config(documents) == shipped
    transport = shipped["controller_options"]["runtime_env"]["env_vars"]
    for group in groups(documents).values():
        assert transport.items() <= variables(group).items()


@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_the_pods_and_the_volume_hold_every_replica(name):
    documents = render(name)
    application, pods = serve_config(documents)["applications"][0], groups(documents)
    settings, gpu = load_settings(application["args"]), pods["gpu"]
    placement = engine_placement(settings)
    a_pod = container(gpu)["resources"]["limits"]["nvidia.com/gpu"]
    assert a_pod == int(gpu["rayStartParams"]["num-gpus"]) >= settings.topology.tensor_parallel_size
    assert a_pod * gpu["numOfHosts"] == len(placement["placement_group_bundles"])
    assert (gpu["numOfHosts"] == 1) == (placement["placement_group_strategy"] == "STRICT_PACK")

    stages = {stage["name"]: stage for stage in application["deployments"]}
    assert gpu["maxReplicas"] == stages.pop("Engine")["autoscaling_config"]["max_replicas"]
    cores = [stage["ray_actor_options"]["num_cpus"] for stage in stages.values()]
    counts = [stage["autoscaling_config"]["max_replicas"] for stage in stages.values()]
    offered = {key: int(group["rayStartParams"]["num-cpus"]) for key, group in pods.items()}
    assert min(cores) > offered["gpu"] == offered["head"] == 0
    assert max(cores) * sum(counts) <= offered["cpu"] * pods["cpu"]["maxReplicas"]

    size = of_kind(documents, "PersistentVolumeClaim")[0]["spec"]["resources"]["requests"]
    assert int(size["storage"].removesuffix("Gi")) > capacity.MODELS[settings.family].weights_gb


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_rules_that_kuberays_operator_adds_to_its_schema(variant):
    documents = render(*VARIANTS[variant])
    cluster = of_kind(documents, "RayService")[0]["spec"]["rayClusterConfig"]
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


def test_it_is_closed_by_default():
    documents = render()
    assert "KIMI_API_KEYS" in variables(groups(documents)["cpu"])
    service = of_kind(documents, "RayService")[0]["spec"]["serveService"]["spec"]
    assert [port["port"] for port in service["ports"]] == [8000]
    policy = of_kind(documents, "NetworkPolicy")[0]["spec"]
    assert [rule for rule in policy["ingress"] if "from" not in rule] == [
        {"ports": [{"port": 8000}]}
    ]
    for group in groups(documents).values():
        labels = group["template"]["metadata"]["labels"]
        assert policy["podSelector"]["matchLabels"].items() <= labels.items()


def test_no_pod_runs_as_root():
    documents = render(*VARIANTS["everything"])
    owners = [*groups(documents).values(), *(job["spec"] for job in of_kind(documents, "Job"))]
    assert len(owners) == 6
    assert all(owner["template"]["spec"]["securityContext"]["runAsNonRoot"] for owner in owners)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"gpu": {"perNod": 4}}, "perNod"),
        ({"config": "kimi-k4"}, "kimi-k4"),
        ({"gpu": {"perNode": 4}}, "must fit on one node"),
        ({"deployments": {"Engin": {}}}, "none named Engin"),
        ({"httpRoute": {"enabled": True}}, "must name a Gateway"),
        ({"cpu": {"minReplicas": 20}}, "greater than"),
    ],
)
def test_a_bad_value_is_named(values, cause):
    with pytest.raises(Refused, match=cause):
        render(values=values)


def test_the_chart_and_the_package_have_one_version():
    assert (
        re.findall(r"ersion: (\d\S+)", (CHART / "Chart.yaml").read_text())
        == [version("kimi-serve")] * 2
    )
