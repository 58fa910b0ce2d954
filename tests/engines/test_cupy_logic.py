"""The CuPy engine's own code, run over NumPy dressed with CuPy's documented quirks. It is not a GPU run."""

import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.selfcheck import first_disagreement
from tests.support import strict_engine as plain
from tests.support.gaussians import close


class Settable(np.ndarray):
    def set(self, array):
        assert (self.shape, self.dtype) == (array.shape, array.dtype)
        self[...] = array


def solve_triangular(a, b, trans, lower, check_finite):
    assert a.shape[:-2] == b.shape[:-2], "CuPy does not broadcast"
    assert b.size, "CuPy mishandles an empty batch"
    return plain.solve_lower(np.array(a, ndmin=3), np.array(b, ndmin=3), trans == "T").reshape(b.shape)


@pytest.fixture(params=["input", "ones", "nan"])
def engine_over_numpy(request, monkeypatch):
    def silent_cholesky(matrices):
        lower = plain.cholesky(np.array(matrices, ndmin=3)).reshape(matrices.shape)
        rubbish = {"input": np.abs(np.tril(matrices)), "ones": 1.0, "nan": np.nan}[request.param]
        return np.where(np.isnan(lower), rubbish, lower)

    def eigh(matrices):
        assert matrices.ndim == 2 or matrices.shape[-1] <= 32, "CuPy takes Jacobi's method for any 3-D array"
        return np.linalg.eigh(matrices)

    special = SimpleNamespace(**vars(scipy.special))
    special.betainc = lambda a, b, x: scipy.special.betainc(a, b, x) * (1 + 7e-16 * np.maximum(a, b))
    linalg = SimpleNamespace(cholesky=silent_cholesky, qr=np.linalg.qr, eigh=eigh, svd=np.linalg.svd)
    changes = {
        "empty": lambda *shape: np.empty(*shape).view(Settable),
        "linalg": linalg,
        "asnumpy": np.array,
        "fuse": lambda kernel_name: lambda function: function,
    }
    scipy_part = SimpleNamespace(linalg=SimpleNamespace(solve_triangular=solve_triangular), special=special)
    modules = {"cupy": SimpleNamespace(**vars(np) | changes), "cupyx": SimpleNamespace(scipy=scipy_part)}
    for name in ("cupy", "cupyx", "cupyx.scipy", "cupyx.scipy.linalg", "cupyx.scipy.special"):
        monkeypatch.setitem(sys.modules, name, modules.get(name, scipy_part))
    spec = importlib.util.find_spec("gaussnode.engines.gpu")
    module = importlib.util.module_from_spec(spec)
    importlib.util.spec_from_file_location(spec.name, spec.origin).loader.exec_module(module)
    return module.CupyEngine()


def test_it_passes_the_self_check_whatever_a_failed_cholesky_leaves(engine_over_numpy):
    assert first_disagreement(engine_over_numpy, NumpyEngine()) is None


def test_a_beta_tail_keeps_its_digits_at_many_degrees_of_freedom(engine_over_numpy):
    arguments = np.array([5e5]), np.array([2.0]), np.array([1 - 1e-5])
    close(engine_over_numpy.special.betainc(*arguments), scipy.special.betainc(*arguments), 1e-13, 0)


def test_sums_by_index_keep_small_ones_beside_large_ones(engine_over_numpy, random):
    indices = random.integers(0, 9, 1000)
    values = random.uniform(size=1000) * 1e-20**indices
    close(engine_over_numpy.sum_by_index(indices, values, 11), np.bincount(indices, values, 11), 1e-13, 0)


@pytest.mark.parametrize("count", [1, 9])
def test_qr_keeps_small_columns_beside_large_ones(engine_over_numpy, count):
    root = np.tile([[1e-6, 0, 0.0], [0, 1e-6, 1e6], [0, 0, 1e6]], (count, 1, 1))[:, :, [2, 0, 1]]
    close(engine_over_numpy.triangularise(root)[0], [[1e-6, 0, 0], [0, 1e6, 0], [0, 1e6, 1e-6]], 1e-6, 1e-20)
