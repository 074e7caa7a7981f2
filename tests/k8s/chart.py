"""JobBuilder the Helm chart."""

import json
import subprocess

import yaml

from tests.support import ROOT, program

CHART = ROOT / "k8s" / "chart"
GPU_CONFIGS = ("kimi", "kimi-k2-instruct", "kimi-k3")
EVERYTHING = {
    "secrets": {"apiKeys": "keys", "rayToken": "token", "hubToken": "hub"},
    "head": {"faultTolerance": {"redisAddress": "redis:6379", "passwordSecret": "redis"}},
    "gpu": {"rdma": {"enabled": True}, "env": {"NCCL_DEBUG": "INFO"}},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "ingress": {"enabled": True, "host": "kimi.example.com", "tlsSecret": "tls"},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]},
    "networkPolicy": {"operatorNamespace": "kuberay"},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "loadTest": {"enabled": True, "extraArgs": ["--turns=5"]},
}
LEAST = {
    "allowAnonymous": True,
    "modelVolume": {"existingClaim": "models", "download": False},
    "networkPolicy": {"enabled": False},
    "upgradeStrategy": "None",
}
VARIANTS = {
    "default": (None, {}),
    **{name: (name, {}) for name in GPU_CONFIGS},
    "everything": ("kimi-k2-instruct", EVERYTHING),
    "least": (None, LEAST),
}


class Refused(Exception):
    pass


def render(config=None, values=None, release="kimi"):
    command = [program("helm"), "template", release, CHART]
    command += ["-f", CHART / f"values-{config}.yaml"] if config else []
    run = subprocess.run(
        [*command, "-f", "-"], input=json.dumps(values or {}), capture_output=True, text=True
    )
    if run.returncode:
        raise Refused(run.stderr)
    return list(filter(None, yaml.safe_load_all(run.stdout)))


def of_kind(documents, kind):
    return [document for document in documents if document["kind"] == kind]


def groups(documents):
    """The Ray cluster's groups of pods, by name."""
    cluster = of_kind(documents, "RayService")[0]["spec"]["rayClusterConfig"]
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"]} | workers


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group):
    return {entry["name"]: entry.get("value") for entry in container(group)["env"]}


def serve_config(documents):
    return yaml.safe_load(of_kind(documents, "RayService")[0]["spec"]["serveConfigV2"])
