"""Renders the Helm chart, and finds things in the result."""

import json
import subprocess

import yaml

from tests.support import ROOT, program

CHART = ROOT / "k8s" / "chart"
GPU_CONFIGS = sorted(path.stem.removeprefix("values-") for path in CHART.glob("values-*.yaml"))
POD_SETTINGS = {
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}]
            }
        }
    },
    "topologySpreadConstraints": [
        {
            "maxSkew": 1,
            "topologyKey": "zone",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {},
        }
    ],
    "priorityClassName": "serving",
    "runtimeClassName": "nvidia",
    "serviceAccountName": "kimi",
}
GROUP_SETTINGS = POD_SETTINGS | {
    "podLabels": {"team": "platform"},
    "podAnnotations": {"sidecar.istio.io/inject": "false"},
    "extraVolumes": [{"name": "authorities", "configMap": {"name": "authorities"}}],
    "extraVolumeMounts": [{"name": "authorities", "mountPath": "/etc/authorities"}],
    "env": {"LARGE": 18000000, "POD": {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}},
}
EVERYTHING = {
    "secrets": {"apiKeys": "keys", "rayToken": "token", "hubToken": "hub", "keysFile": "named"},
    "modelVolume": {"hubEndpoint": "https://hub.example.com", "proxy": "http://proxy:3128"},
    "head": GROUP_SETTINGS
    | {"faultTolerance": {"redisAddress": "redis:6379", "passwordSecret": "redis"}},
    "cpu": GROUP_SETTINGS,
    "gpu": GROUP_SETTINGS | {"rdma": {"enabled": True}},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "ingress": {"enabled": True, "host": "kimi.example.com", "tlsSecret": "tls"},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]},
    "networkPolicy": {"operatorNamespace": "kuberay"},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "loadTest": {"enabled": True, "extraArgs": ["--turns=5"]},
}
MINIMAL = {
    "allowAnonymous": True,
    "modelVolume": {"existingClaim": "models", "download": False},
    "networkPolicy": {"enabled": False},
    "upgradeStrategy": "None",
}
RDMA_AS_ROOT = {"gpu": {"rdma": {"enabled": True, "runAsRoot": True}}}
VARIANTS = {
    "default": (None, {}),
    **{name: (name, {}) for name in GPU_CONFIGS},
    "everything": ("kimi-k2-instruct", EVERYTHING),
    "minimal": (None, MINIMAL),
    "rdma-as-root": ("kimi-k2-instruct", RDMA_AS_ROOT),
}


class Refused(Exception):
    pass


def render(config=None, values=None, chart=CHART):
    command = [program("helm"), "template", "kimi", chart]
    command += ["-f", chart / f"values-{config}.yaml"] if config else []
    run = subprocess.run(
        [*command, "-f", "-"], input=json.dumps(values or {}), capture_output=True, text=True
    )
    if run.returncode:
        raise Refused(run.stderr)
    return list(filter(None, yaml.safe_load_all(run.stdout)))


def of_kind(documents, kind):
    return [document for document in documents if document["kind"] == kind]


def ray_cluster(documents):
    return of_kind(documents, "RayService")[0]["spec"]["rayClusterConfig"]


def groups(documents):
    """The Ray cluster's groups of pods, by name."""
    cluster = ray_cluster(documents)
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"]} | workers


def tasks(documents):
    """The pods that run once, by their container's name, in the shape of a group."""
    found = [job["spec"] for job in of_kind(documents, "Job")]
    found += [{"template": pod} for pod in of_kind(documents, "Pod")]
    return {container(task)["name"]: task for task in found}


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group):
    """A variable that Kubernetes fills in has the value None."""
    return {entry["name"]: entry.get("value") for entry in container(group).get("env", [])}


def mounts(group):
    return {mount["mountPath"]: mount for mount in container(group)["volumeMounts"]}


def volumes(group):
    return {volume["name"]: volume for volume in group["template"]["spec"]["volumes"]}


def serve_config(documents):
    return yaml.safe_load(of_kind(documents, "RayService")[0]["spec"]["serveConfigV2"])


def args_of(documents):
    return serve_config(documents)["applications"][0]["args"]


def deployments(documents):
    stages = serve_config(documents)["applications"][0]["deployments"]
    return {stage["name"]: stage for stage in stages}


def monitoring():
    """The alert rules and the dashboard."""
    documents = render(values={"monitoring": {"enabled": True}})
    dashboard = json.loads(of_kind(documents, "ConfigMap")[0]["data"]["kimi.json"])
    return of_kind(documents, "PrometheusRule")[0]["spec"], dashboard


def panel_queries(dashboard):
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
