"""A real API server on loopback must accept the manifests, at the `restricted` Pod Security level."""

import json
import subprocess
import time
from contextlib import ExitStack

import pytest
import yaml

from gaussnode.api.negotiation import writing_for
from gaussnode.operations.estimate import Estimate
from gaussnode.settings import Settings
from tests.support.server import free_port, running
from tests.support.spec import ROOT

pytestmark = pytest.mark.deploy
DEPLOY = ROOT / "deploy"
GIB = 2**30
IDLE_BYTES = 300 * 2**20


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, (store, peers, port) = tmp_path_factory.mktemp("cluster"), (free_port() for _ in range(3))
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True)
    (folder / "tokens.csv").write_text("test-token,tester,1,system:masters\n")
    etcd = f"http://127.0.0.1:{store}"
    flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "test",
        "service-account-key-file": folder / "key.pem",
        "service-account-signing-key-file": folder / "key.pem",
        "service-cluster-ip-range": "10.0.0.0/24",
    }

    def run(*arguments, text=None):
        access = [f"--server=https://127.0.0.1:{port}", "--token=test-token", "--insecure-skip-tls-verify"]
        private = ["--kubeconfig=/dev/null", f"--cache-dir={folder}"]
        return subprocess.run(["kubectl", *access, *private, *arguments], input=text, capture_output=True, text=True)

    urls = [
        "--listen-client-urls",
        etcd,
        "--advertise-client-urls",
        etcd,
        "--listen-peer-urls",
        f"http://127.0.0.1:{peers}",
    ]
    with ExitStack() as stack:
        stack.enter_context(running(["etcd", "--data-dir", folder / "etcd", *urls], store, "/health"))
        server = stack.enter_context(
            subprocess.Popen(["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())])
        )
        stack.callback(server.kill)
        deadline = time.monotonic() + 90
        while run("get", "--raw", "/readyz").returncode:
            assert server.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.5)
        assert run("apply", "-f", DEPLOY / "kubernetes/base/namespace.yaml").returncode == 0
        yield run


@pytest.mark.parametrize("variant", ["base", "gpu"])
def test_the_manifests_are_accepted_and_fit_the_settings(kubectl, variant):
    manifests = kubectl("kustomize", DEPLOY / "kubernetes" / variant).stdout
    strictly = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-")
    accepted = kubectl(*strictly, text=manifests)
    assert accepted.returncode == 0, accepted.stderr
    assert (
        "PodSecurity" in kubectl(*strictly, text=manifests.replace("runAsNonRoot: true", "runAsNonRoot: false")).stderr
    )

    objects, settings = {each["kind"]: each for each in yaml.safe_load_all(manifests)}, Settings()
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert objects["Service"]["spec"]["selector"] == objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert (
        container["image"].endswith("-gpu")
        == ("nvidia.com/gpu" in container["resources"]["limits"])
        == (variant == "gpu")
    )
    assert (
        pod["terminationGracePeriodSeconds"]
        > int(container["lifecycle"]["preStop"]["exec"]["command"][1]) + settings.shutdown_seconds
    )
    request, limit = (
        GIB * int(container["resources"][kind]["memory"].removesuffix("Gi")) for kind in ("requests", "limits")
    )
    estimate = Estimate(0, 0, settings.max_result_numbers, 0, settings.max_scratch_bytes // 8)
    largest = estimate.memory(writing_for(b"application/json", False).bytes_per_number) + 8 * settings.max_input_numbers
    assert request > IDLE_BYTES + settings.memory_budget_bytes
    assert limit > IDLE_BYTES + settings.memory_budget_bytes // 2 + largest


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_publishes_on_loopback(files):
    command = ["docker-compose", *(f"--file={DEPLOY / name}" for name in files), "config", "--format", "json"]
    service = json.loads(subprocess.check_output(command))["services"]["gaussnode"]
    assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
    assert service["build"]["target"] == ("gpu" if len(files) == 2 else "cpu")
    assert service["read_only"]
