"""The chart, against a real kube-apiserver with strict validation."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from loadtest.servers import Server, free_port, wait_for
from tests.k8s.chart import CHART, VARIANTS, container, groups, of_kind, render
from tests.support import ROOT, missing, program

# Other projects' kinds. Their definitions are used if KIMI_CRDS has them.
FOREIGN = {"PodMonitor", "PrometheusRule", "HTTPRoute"}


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

    def must(self, name, *arguments):
        run = self.run(name, *arguments)
        assert run.returncode == 0, run.stderr
        return run.stdout

    def try_out(self, documents):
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
        cluster.must("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        kinds = "jsonpath={.items[*].spec.names.kind}"
        cluster.unknown = FOREIGN - set(cluster.must("kubectl", "get", "crd", "-o", kinds).split())
        yield cluster


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_is_accepted(cluster, variant):
    documents = [d for d in render(*VARIANTS[variant]) if d["kind"] not in cluster.unknown]
    # The operator would make these. As pods they meet rules that the RayService's schema lacks.
    for name, group in groups(documents).items():
        pod = group["template"] | {"apiVersion": "v1", "kind": "Pod"}
        documents.append(pod | {"metadata": pod["metadata"] | {"name": name}})
    run = cluster.try_out(documents)
    assert (run.returncode, run.stderr) == (0, "")


def test_a_misspelt_field_is_refused(cluster):
    documents = render()
    container(groups(documents)["gpu"])["volumeMount"] = []
    run = cluster.try_out(of_kind(documents, "RayService"))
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
