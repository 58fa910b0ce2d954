import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from gaussnode.engines import choice
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.cpus import usable_cpus
from gaussnode.engines.selfcheck import first_disagreement
from gaussnode.maths.gaussian import density, family
from gaussnode.maths.rows import compute
from tests.support import strict_engine as plain
from tests.support.gaussians import draw, given, refused
from tests.support.strict_engine import StrictEngine


def test_every_engine_passes_the_self_check(engine):
    assert first_disagreement(engine, NumpyEngine()) is None


class Careless(StrictEngine):
    """Like CuPy left to itself: silent about a matrix that is not positive definite."""

    cholesky = plain.on_host(lambda matrices: np.nan_to_num(plain.cholesky(matrices), nan=1.0))


def test_a_gpu_that_disagrees_or_fails_is_not_used(monkeypatch):
    monkeypatch.setattr(choice, "_start_gpu", Careless)
    engines = choice.find_engines(1)
    assert engines.gpu is None
    with refused("engine_unavailable", says="disagreed with the CPU on a failed cholesky"):
        engines.choose("gpu", 1, 1)
    monkeypatch.setattr(choice, "_start_gpu", lambda: 1 / 0)
    assert "ZeroDivisionError" in choice.find_engines(1).why_no_gpu


def test_auto_chooses_by_work_for_the_bytes_moved(monkeypatch):
    monkeypatch.setattr(choice, "_start_gpu", StrictEngine)
    engines = choice.find_engines(1)
    assert engines.choose("auto", 1e5, 100) is engines.choose("auto", 1e9, 10**8) is engines.cpu
    assert engines.choose("auto", 1e11, 10**7) is engines.choose("gpu", 1, 1) is engines.gpu
    assert engines.choose("cpu", 1e11, 1) is engines.cpu


def test_a_request_is_one_upload_and_one_download(random):
    engine, x = StrictEngine(), random.normal(size=(500, 3))
    compute(engine, density.log_density, (x, given(*draw(random, 1, 3)), None, False, False, ["log_density", "total"]))
    assert (engine.uploads, engine.downloads) == ([1500 + 3 + 9], [501])


def test_threads_change_no_bit_of_a_result_and_blas_starts_none(random):
    x = random.normal(size=(300_000, 4))
    one, three = (compute(NumpyEngine(n), family.summed_statistics, (x, None, ["u2"]))["u2"] for n in (1, 3))
    assert (one == three).all()
    assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path, tmp_path / "membership") == expected


def test_the_maths_tests_import_without_the_http_packages(pytestconfig):
    blocked = ["fastapi", "starlette", "pydantic", "pydantic_settings", "uvicorn", "httpx", "orjson", "msgspec"]
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({blocked}));"
        "sys.exit(pytest.main(['--collect-only', '-q', '--disable-plugin-autoload', 'tests/maths']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]
