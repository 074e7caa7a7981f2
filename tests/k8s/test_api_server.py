"""The chart, against a real kube-apiserver with strict validation.

KubeRay's operator does not run here. `operator_objects` makes the pods and the Service that its
BuildPod and BuildServeService would, in the parts that decide where traffic goes, and
`seen_by_kuberay` is its rule for detecting a change.
"""

import copy
import json
import os
import re
import shlex
import subprocess
import warnings

import pytest
import yaml

from loadtest.harness.servers import Server, free_port, wait_for
from tests.k8s.chart import (
    CHART,
    POD_SETTINGS,
    VARIANTS,
    container,
    deployments,
    groups,
    of_kind,
    ray_cluster,
    render,
)
from tests.support import missing, program

# Kinds that the Prometheus operator and the Gateway API define. They are validated only if the
# KIMI_CRDS folder has their definitions. test_pods.py always checks what they refer to.
OPTIONAL_KINDS = {"PodMonitor", "PrometheusRule", "HTTPRoute"}


class Cluster(Server):
    def start(self):
        folder, etcd = self.folder, f"http://127.0.0.1:{free_port()}"
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
        (folder / "tokens").write_text("test,admin,admin,system:masters\n")
        self.spawn(
            program("etcd"), f"--data-dir={folder}/etcd", f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}", f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        )  # fmt: skip
        self.spawn(
            program("kube-apiserver"), f"--etcd-servers={etcd}", f"--cert-dir={folder}",
            "--bind-address=127.0.0.1", f"--secure-port={self.port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24",
            f"--token-auth-file={folder}/tokens", "--service-account-issuer=test",
            f"--service-account-key-file={folder}/key",
            "--disable-admission-plugins=ServiceAccount",
            f"--service-account-signing-key-file={folder}/key",
        )  # fmt: skip
        server = {"server": f"https://127.0.0.1:{self.port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.environment["KUBECONFIG"] = str(folder / "kubeconfig")
        wait_for(lambda: not self.run("kubectl", "get", "--raw=/readyz").returncode, 120, "the API")

    def run(self, name, *arguments, text=None):
        command = [program(name), *arguments]
        return subprocess.run(
            command, env=self.environment, input=text, capture_output=True, text=True
        )

    def must(self, name, *arguments, text=None):
        run = self.run(name, *arguments, text=text)
        assert run.returncode == 0, run.stderr
        return run.stdout

    def definitions_are_established(self):
        # `kubectl wait` fails at once on a definition so new that its conditions are still null.
        run = self.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        return run.returncode == 0

    def create(self, *documents):
        self.must("kubectl", "create", "-f", "-", text=yaml.safe_dump_all(documents))

    def dry_run(self, documents):
        options = ("--dry-run=server", "--validate=strict", "-f", "-")
        return self.run("kubectl", "create", *options, text=yaml.safe_dump_all(documents))


@pytest.fixture(scope="module")
def cluster():
    if not (definitions := os.environ.get("KIMI_CRDS")):
        missing("KubeRay's resource definitions are not at hand; set KIMI_CRDS to their folder")
    with Cluster() as cluster:
        cluster.start()
        cluster.must("kubectl", "create", "-f", definitions)
        wait_for(cluster.definitions_are_established, 120, "the resource definitions")
        kinds = cluster.must("kubectl", "get", "crd", "-o", "jsonpath={.items[*].spec.names.kind}")
        cluster.undefined = sorted(OPTIONAL_KINDS - set(kinds.split()))
        if cluster.undefined:
            warnings.warn(f"NOT validated, for want of CRDs: {cluster.undefined}", stacklevel=1)
        priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1}
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        cluster.create(
            priority | {"metadata": {"name": POD_SETTINGS["priorityClassName"]}},
            runtime | {"metadata": {"name": POD_SETTINGS["runtimeClassName"]}},
        )
        yield cluster


def operator_objects(documents):
    """One pod of each group, and the Service. The operator overrides any selector or `ray.io/serve`
    label that the chart gives, so the Service selects every worker."""
    selector = {"ray.io/cluster": "kimi", "ray.io/serve": "true"}
    pods = []
    for name, group in groups(documents).items():
        metadata = group["template"]["metadata"]
        labels = metadata["labels"] | selector | {"ray.io/serve": str(name != "head").lower()}
        metadata = metadata | {"name": name, "labels": labels}
        pods.append(group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    service = of_kind(documents, "RayService")[0]["spec"]["serveService"]
    spec = service["spec"] | {"selector": selector}
    return [*pods, service | {"apiVersion": "v1", "kind": "Service", "spec": spec}]


def assert_accepted(cluster, documents):
    """Pods and Services must meet rules that the RayService's schema lacks."""
    documents = [document for document in documents if document["kind"] not in cluster.undefined]
    run = cluster.dry_run(documents + operator_objects(documents))
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_is_accepted(cluster, variant):
    assert_accepted(cluster, render(*VARIANTS[variant]))


def test_the_service_sends_clients_only_to_cpu_pods(cluster):
    *pods, service = operator_objects(render())
    cluster.must("kubectl", "create", "namespace", "routing")
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
    for pod in pods:
        pod["spec"]["nodeName"] = "node"
    in_namespace = ("kubectl", "--namespace=routing")
    cluster.must(*in_namespace, "create", "-f", "-", text=yaml.safe_dump_all([*pods, service]))
    cluster.spawn(
        program("kube-controller-manager"), f"--kubeconfig={cluster.folder}/kubeconfig",
        "--controllers=endpointslice-controller", "--leader-elect=false", "--secure-port=0",
    )  # fmt: skip

    def make_ready(pod, address):
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIP": address, "conditions": ready}
        patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
        cluster.must(*in_namespace, "patch", "pod", pod, *patch)

    def ports_by_pod():
        slices = json.loads(cluster.must(*in_namespace, "get", "endpointslices", "-o", "json"))
        return {
            endpoint["targetRef"]["name"]: [port["port"] for port in found["ports"] or []]
            for found in slices["items"]
            for endpoint in found["endpoints"] or []
        }

    # port-forward picks the GPU pod here. It finds the port, and fails only for want of a kubelet.
    make_ready("gpu", "192.0.2.1")
    forward = cluster.run(*in_namespace, "port-forward", "service/kimi-api", ":8000")
    assert "no preferred addresses" in forward.stderr

    make_ready("head", "192.0.2.2")
    make_ready("cpu", "192.0.2.3")
    wait_for(lambda: "cpu" in ports_by_pod(), 60, "the Service's endpoints")
    assert ports_by_pod() == {"cpu": [8000], "gpu": []}


def test_a_misspelt_field_is_refused(cluster):
    documents = render()
    container(groups(documents)["gpu"])["volumeMount"] = []
    run = cluster.dry_run(of_kind(documents, "RayService"))
    assert run.returncode and "unknown field" in run.stderr and "volumeMount" in run.stderr


def seen_by_kuberay(cluster_spec):
    """What its GenerateHashWithoutReplicasAndWorkersToDelete hashes. With an equal hash, the
    operator leaves the running cluster as it is."""
    spec = copy.deepcopy(cluster_spec)
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        for key in ("replicas", "minReplicas", "maxReplicas"):
            group.pop(key, None)
        group["template"]["spec"].pop("tolerations", None)
    return spec


@pytest.mark.parametrize(
    ("values", "is_new_cluster"),
    [
        *(({g: {"tolerations": [{"operator": "Exists"}]}}, True) for g in ("head", "cpu", "gpu")),
        ({"image": {"tag": "next"}}, True),
        ({"args": {"engine": {"revision": "v2"}}}, True),
        ({"args": {"strict_api": True}}, False),
        ({"deployments": {"Engine": {"num_replicas": 60}}}, False),
    ],
)
def test_which_changes_kuberay_takes_for_a_new_cluster(values, is_new_cluster):
    before, after = ray_cluster(render()), ray_cluster(render(values=values))
    assert (seen_by_kuberay(before) != seen_by_kuberay(after)) == is_new_cluster
    assert before["workerGroupSpecs"][1]["maxReplicas"] >= after["workerGroupSpecs"][1]["replicas"]


class Release:
    """A release in a namespace of its own, with the objects that the operator would give it."""

    def __init__(self, cluster, namespace, *options):
        self.cluster, self.namespace = cluster, namespace
        self.must("helm", "install", "kimi", CHART, "--create-namespace", *options)
        spec = self.get("rayservice/kimi")["spec"]
        running = {"metadata": {"name": "running"}, "spec": spec["rayClusterConfig"]}
        objects = [
            running | {"apiVersion": "ray.io/v1", "kind": "RayCluster"},
            spec["serveService"] | {"apiVersion": "v1", "kind": "Service"},
        ]
        self.must("kubectl", "create", "-f", "-", text=yaml.safe_dump_all(objects))
        status = json.dumps({"status": {"activeServiceStatus": {"rayClusterName": "running"}}})
        patch = ("--subresource=status", "--type=merge", "-p", status)
        self.must("kubectl", "patch", "rayservice/kimi", *patch)

    def must(self, name, *arguments, text=None):
        return self.cluster.must(name, "-n", self.namespace, *arguments, text=text)

    def get(self, name):
        return json.loads(self.must("kubectl", "get", name, "-o", "json"))

    def upgrade(self, values):
        options = ("-n", self.namespace, "--reset-then-reuse-values", "-f", "-")
        return self.cluster.run("helm", "upgrade", "kimi", CHART, *options, text=json.dumps(values))

    def upgrade_as_told(self, values):
        refusal = self.upgrade(values)
        assert refusal.returncode, "it was accepted"
        command = shlex.split(re.search("`(kubectl .*?)`", refusal.stderr)[1])
        # No garbage collector runs here to end a deletion in the foreground.
        self.cluster.must(*(word for word in command if word != "--cascade=foreground"))
        again = self.upgrade(values)
        assert again.returncode == 0, again.stderr


def test_a_change_that_kuberay_would_ignore_is_refused_with_a_command_that_makes_it(cluster):
    release = Release(cluster, "ignored", "--set=service.annotations.old=a")
    release.upgrade_as_told({"cpu": {"minReplicas": 3, "maxReplicas": 20}})
    cpu = release.get("raycluster/running")["spec"]["workerGroupSpecs"][0]
    assert (cpu["minReplicas"], cpu["maxReplicas"]) == (3, 20)

    annotations = {"old": None, "new": "it's"}
    release.upgrade_as_told({"service": {"type": "NodePort", "annotations": annotations}})
    service = release.get("service/kimi-api")
    assert service["spec"]["type"] == "NodePort"
    assert service["metadata"]["annotations"] == {"new": "it's"}


@pytest.mark.parametrize(
    ("config", "units", "engines"), [("kimi", 3, 3), ("kimi-gang", 2, 32), ("kimi-split", 4, 3)]
)
def test_a_new_cluster_starts_with_the_old_ones_engines(cluster, config, units, engines):
    release = Release(cluster, config, f"--set=config={config}")
    scaled = [{"op": "replace", "path": "/spec/workerGroupSpecs/1/replicas", "value": units}]
    release.must("kubectl", "patch", "raycluster/running", "--type=json", "-p", json.dumps(scaled))
    assert release.upgrade({"image": {"tag": "next"}}).returncode == 0
    scaling = deployments([release.get("rayservice/kimi")])["Engine"]["autoscaling_config"]
    assert scaling["initial_replicas"] == engines


def test_without_spare_gpus_an_upgrade_a_rollback_and_removal_keep_keys_and_weights(cluster):
    release = Release(cluster, "lone", "--set=upgradeStrategy=None,image.tag=first")

    def kept():
        key, claim = release.get("secret/kimi-api-keys"), release.get("pvc/kimi-models")
        return key["data"], claim["metadata"]["uid"], claim["metadata"].get("deletionTimestamp")

    def tag():
        return container(groups([release.get("rayservice/kimi")])["gpu"])["image"].split(":")[1]

    first = kept()
    assert release.upgrade({"args": {"strict_api": True}}).returncode == 0
    release.upgrade_as_told({"image": {"tag": "next"}})
    assert (tag(), kept()) == ("next", first)
    release.must("kubectl", "delete", "rayservice", "kimi")
    release.must("helm", "rollback", "kimi")
    assert (tag(), kept()) == ("first", first)
    release.must("helm", "uninstall", "kimi")
    assert release.must("kubectl", "get", "rayservice,job", "-o", "name") == ""
    release.must("helm", "install", "kimi", CHART)
    assert kept() == first
