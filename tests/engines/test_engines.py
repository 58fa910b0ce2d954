import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from gaussnode.batching.blocks import Runner
from gaussnode.engines import choice
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.selfcheck import first_disagreement
from gaussnode.operations.jobs import family, scores
from tests.support import strict_engine as plain
from tests.support.gaussians import draw, given, refused
from tests.support.strict_engine import StrictEngine


def test_every_engine_agrees_with_an_independent_one(engine):
    """The stand-in is written in plain NumPy, and shares no kernel with the others."""
    assert first_disagreement(engine, NumpyEngine() if isinstance(engine, StrictEngine) else StrictEngine()) is None


class Careless(StrictEngine):
    """Like CuPy left to itself: silent about a matrix that is not positive definite."""

    cholesky = plain.on_host(lambda matrices: np.nan_to_num(plain.cholesky(matrices), nan=1.0))


class Unsorted(StrictEngine):
    xp = plain.Namespace()
    xp.sort = lambda values: values


class Miscounting(StrictEngine):
    xp = plain.Namespace()
    xp.count_nonzero = lambda mask, axis=None: StrictEngine.xp.count_nonzero(mask, axis=axis and 0)


@pytest.mark.parametrize(
    ("start", "says"),
    [
        (Careless, "disagreed with the CPU on a failed cholesky"),
        (Unsorted, "on sorting"),
        (Miscounting, "on counting"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_gpu_that_disagrees_or_fails_is_not_used(monkeypatch, start, says):
    monkeypatch.setattr(choice, "_start_gpu", start)
    engines = choice.Engines(NumpyEngine())
    engines.add_gpu(first_disagreement)
    assert engines.choose("auto", 1e12, 1, 1) is engines.cpu
    with refused("engine_unavailable", says=says):
        engines.choose("gpu", 1, 1, 1)


def test_a_request_is_one_upload_and_one_download(random):
    engine, x = StrictEngine(), random.normal(size=(500, 3))
    Runner(engine).compute(scores.log_density, (x, given(*draw(random, 1, 3)), False, False, ["log_density", "total"]))
    assert (engine.uploads, engine.downloads) == ([1500 + 3 + 9], [501])


def test_threads_change_no_bit_of_a_result_and_blas_starts_none(random):
    x = random.normal(size=(300_000, 4))
    one, three = (Runner(NumpyEngine(n)).compute(family.summed_statistics, (x, None, ["u2"]))["u2"] for n in (1, 3))
    assert (one == three).all()
    assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}


def test_the_formulas_tests_import_without_the_http_packages(pytestconfig):
    blocked = ["fastapi", "starlette", "pydantic", "pydantic_settings", "uvicorn", "httpx", "orjson", "msgspec"]
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({blocked}));"
        "sys.exit(pytest.main(['--collect-only', '-q', '--disable-plugin-autoload', 'tests/formulas']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]
