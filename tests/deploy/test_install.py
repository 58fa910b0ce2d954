import os
import subprocess
import sys
import zipfile

import httpx
import pytest

from tests.support.server import free_port, running
from tests.support.spec import ROOT

pytestmark = pytest.mark.deploy


def test_a_built_wheel_serves_from_outside_the_checkout(tmp_path):
    uv, port = ROOT / ".tools/bin/uv", free_port()
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not any("__pycache__" in name for name in archive.namelist())
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, "own"], cwd=tmp_path, check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", "own", wheel], cwd=tmp_path, check=True)
    with running(
        [tmp_path / "own/bin/gaussnode", "serve"], port, cwd=tmp_path, env=os.environ | {"GAUSSNODE_PORT": str(port)}
    ) as server:
        assert all(httpx.get(server.url + path).is_success for path in ("/", "/page/main.js", "/docs", "/openapi.json"))
        assert httpx.post(server.url + "/v1/scalar-node/cost", json={"x": 0, "mean": 0, "log_precision": 0}).is_success
