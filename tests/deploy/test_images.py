"""Build each image, run it with nothing writable, and hold it to the contract.

It uses Docker if an engine answers, and otherwise buildah. BASE_IMAGE and BUILD_ARGUMENTS are passed to the build.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.support.server import eventually, free_port, running
from tests.support.spec import ROOT

pytestmark = pytest.mark.deploy
BUILDAH = ["buildah", "--storage-driver", "vfs"]


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout.strip()


def build_arguments(target):
    base = ["--build-arg", f"BASE_IMAGE={os.environ['BASE_IMAGE']}"] if "BASE_IMAGE" in os.environ else []
    chosen = [] if target == "cpu" else ["--target", target]
    return [
        *base,
        *shlex.split(os.environ.get("BUILD_ARGUMENTS", "")),
        *chosen,
        "--tag",
        f"gaussnode-test-{target}",
        ".",
    ]


@contextmanager
def in_docker(target, port, _):
    output("docker", "build", *build_arguments(target))
    name = f"gaussnode-test-{port}"
    options = ["--rm", "--name", name, "--read-only", "--cap-drop", "ALL", "--publish", f"127.0.0.1:{port}:8000"]
    with running(["docker", "run", *options, f"gaussnode-test-{target}"], port) as server:
        yield server, ["docker", "exec", name]


@contextmanager
def in_buildah(target, port, empty_folder):
    image = f"gaussnode-test-{target}"
    output(*BUILDAH, "build", "--isolation", "chroot", "--format", "docker", *build_arguments(target))
    container = output(*BUILDAH, "from", "--pull-never", image)
    config = json.loads(output(*BUILDAH, "inspect", "--type", "image", image))["Docker"]["config"]
    # buildah has no read-only root. The image's user can write only to /tmp, so that is mounted read-only.
    options = ["--isolation", "chroot", "--volume", f"{empty_folder}:/tmp:ro", "--env", f"GAUSSNODE_PORT={port}"]
    inside = [*BUILDAH, "run", *options, "--env", "GAUSSNODE_HOST=127.0.0.1", container, "--"]
    try:
        with running([*inside, *config["Entrypoint"], *config["Cmd"]], port) as server:
            try:
                yield server, inside
            finally:
                # The service, which may have a compiler below it and has buildah above it.
                below = psutil.Process(server.process.pid).children(recursive=True)
                [each for each in below if each.cmdline()[-1:] == ["serve"]][-1].terminate()
                server.process.wait(30)
    finally:
        output(*BUILDAH, "rm", container)
        output(*BUILDAH, "rmi", image)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_an_image_serves_the_contract(target, tmp_path):
    has_docker = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0
    with (in_docker if has_docker else in_buildah)(target, free_port(), tmp_path) as (server, inside):
        assert output(*inside, "id", "-u") == "10001"
        health_check = re.search(r"HEALTHCHECK.*?CMD (\[.*?\])\n", (ROOT / "Dockerfile").read_text(), re.DOTALL)[1]
        output(*inside, *json.loads(health_check))
        eventually(lambda: "Computing on" in server.log.read_text(), 120)
        cupy = httpx.get(server.url + "/v1/info").json()["engines"]["cupy"]
        assert not cupy["available"]
        assert ("not installed" if target == "cpu" else "could not start") in cupy["reason"]
        output(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/contract", "--url", server.url)
