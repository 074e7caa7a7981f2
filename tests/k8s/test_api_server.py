"""The chart, against a real kube-apiserver with strict validation.

KubeRay's operator does not run here. `operator_objects` makes the pods and the Service that its
BuildPod and BuildServeService would, in the parts that decide where traffic goes.
"""

import json
import os
import subprocess
import warnings
from pathlib import Path

import pytest
import yaml

from loadtest.harness.servers import Server, free_port, wait_for
from tests.k8s.chart import (
    CHART,
    POD_SETTINGS,
    VARIANTS,
    container,
    groups,
    of_kind,
    render,
)
from tests.support import ROOT, missing, program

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
    definitions = Path(os.environ.get("KIMI_CRDS") or ROOT.parent / "shared" / "kuberay")
    if not definitions.is_dir():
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


def test_an_upgrade_keeps_the_keys_and_removal_keeps_the_weights(cluster):
    def secrets():
        names = ("kimi-api-keys", "kimi-ray-token")
        return cluster.must("kubectl", "get", "secret", *names, "-o", "jsonpath={.items[*].data}")

    cluster.must("helm", "install", "kimi", CHART, "--set", "loadTest.enabled=true")
    first = secrets()
    cluster.must("helm", "upgrade", "kimi", CHART, "--reuse-values", "--set", "image.tag=next")
    assert secrets() == first
    cluster.must("helm", "uninstall", "kimi")
    left = cluster.must("kubectl", "get", "rayservice,secret,job,pvc", "-o", "name")
    assert left.split() == ["persistentvolumeclaim/kimi-models"]
