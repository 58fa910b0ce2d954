"""The NumPy engine's kernels against plain NumPy, at every size where they change course."""

import ctypes
import mmap
import sys

import mpmath
import numpy as np
import pytest

from gaussnode.beliefs.scalar import ratio_excess
from gaussnode.beliefs.tails import normal_tail
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.engines.kernels.draws import standard_normal
from gaussnode.engines.plain import PlainEngine
from gaussnode.engines.protocol import FUSABLE
from gaussnode.models.mixture.assignment import share_from_log
from tests.support import strict_engine as plain
from tests.support.gaussians import close

ENGINE = NumpyEngine()
COUNTS, SIZES = [1, 2, 5, 8, 9, 41], [1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 13, 31, 33, 49, 100]


def in_any_layout(random, array):
    order = random.permutation(array.ndim)
    laid = array.transpose(order).copy().transpose(np.argsort(order))
    return np.repeat(laid, 2, axis=-1)[..., ::2] if random.uniform() < 0.2 else laid


@pytest.mark.parametrize("seed", range(130))
def test_each_matrix_primitive_matches_the_plain_one_in_any_layout(seed):
    random, engine = np.random.default_rng(seed), ENGINE if seed < 100 else PlainEngine()
    count, size = (random.choice(COUNTS), random.choice(SIZES)) if seed else (4, 180)
    root = random.normal(size=(count, size, size + random.choice([2, 9, 400])))
    matrices, columns = root @ root.mT, random.normal(size=(count, size, random.choice([1, 3, 9, 70])))
    lower = np.linalg.cholesky(matrices)

    def laid(array):
        return in_any_layout(random, array)

    close(engine.cholesky(laid(matrices)), lower, 1e-7, 1e-9)
    close(engine.triangularise(laid(root)), lower, 1e-7, 1e-9)
    close(engine.invert_lower(laid(lower)), np.linalg.inv(lower), 1e-7, 1e-9)
    for factor, triangle in ((root, ""), (lower, "lower"), (lower.mT, "upper")):
        product = engine.gram(laid(factor), triangle)
        close(product, factor @ factor.mT)
        assert (product == product.mT).all()
        close(engine.dot(*[engine.arrange(factor)] * 2), (factor * factor).sum(axis=-1))
    for left, right in ((lower, columns), (lower[:1], columns), (lower, columns[:1])):
        close(engine.matmul(laid(left), laid(right), "lower"), left @ right)
        close(engine.matmul(laid(left.mT), laid(right), "upper"), left.mT @ right)
        for factor, triangle in ((left, "lower"), (left.mT, "upper"), (left, "inverse of lower")):
            arguments = (triangle, right[:, :, 0], root[0].T)
            close(engine.squared_norms(laid(factor), triangle)(*arguments[1:]), plain.squared_norms(factor, *arguments))
        for transposed in (False, True):
            close(
                engine.solve_lower(laid(left), laid(right), transposed),
                plain.solve_lower(left, right, transposed),
                1e-7,
            )


@pytest.mark.parametrize("seed", range(60))
def test_one_entry_out_of_place_is_seen(seed):
    random = np.random.default_rng(seed)
    count, size = random.choice(COUNTS), random.choice(SIZES[1:])
    matrices = random.normal(size=(count, size, size))
    matrices, target = matrices + matrices.mT, np.empty((count, size, size))
    assert ENGINE.is_symmetric(in_any_layout(random, matrices))
    ENGINE.store(target, ENGINE.arrange(matrices))
    assert (target == matrices).all()
    entry = (random.integers(count), *random.choice(size, 2, replace=False))
    matrices[entry] = np.nextafter(matrices[entry], 9)
    assert not ENGINE.is_symmetric(in_any_layout(random, matrices))


@pytest.mark.parametrize("seed", range(60))
def test_sums_of_points(seed):
    random = np.random.default_rng(seed)
    count, rows, size = random.choice([1, 3]), random.choice([1, 7, 8, 129, 1000]), random.choice(SIZES)
    x, centres = random.normal(size=(random.choice([1, count]), rows, size)), random.normal(size=(count, size))
    weights = np.maximum(random.normal(size=(count, rows)), 0) if seed % 3 else None
    for full in (False, True):
        got = ENGINE.centred_sums(in_any_layout(random, x), centres, weights, full)
        for one, other in zip(got, plain.centred_sums(x, centres, weights, full), strict=True):
            close(one, other)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("size", [177, 191, 192, 205])
@pytest.mark.parametrize("rows", [1, 96, 200])
def test_sums_of_wide_points(before_a_closed_page, random, rows, size):
    x, centres = random.normal(size=(1, rows, size)), before_a_closed_page(random.normal(size=(2, size)))
    counts, overflowing = random.integers(4, size=(2, rows)).astype(float), x.copy()
    counts[:, 0], overflowing[:, 0] = 0, np.inf
    for given, weights in ((before_a_closed_page(x), None), (in_any_layout(random, overflowing), counts)):
        got, expected = (
            ENGINE.centred_sums(given, centres, weights, True),
            plain.centred_sums(x, centres, weights, True),
        )
        assert (got.total == expected[0]).all()
        assert (got.second == got.second.mT).all()
        close(got.first, expected[1])
        close(got.second, expected[2])


def test_norms_under_more_matrices_than_the_cache_holds(random):
    lower, centres, x = np.tril(random.normal(size=(5, 700, 700))), *random.normal(size=(2, 5, 700))
    for maps, own in ((lower, centres), (lower[:1], centres), (lower, centres[:1])):
        close(ENGINE.squared_norms(maps, "lower")(own, x), plain.squared_norms(maps, "lower", own, x))


@pytest.fixture
def before_a_closed_page():
    """Copies an array so that one byte past its end is a fault."""
    protect = ctypes.CDLL(None).mprotect

    def placed(array):
        memory = np.frombuffer(mmap.mmap(-1, (array.nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE), np.uint8)
        assert protect(ctypes.c_void_p(memory[-mmap.PAGESIZE :].ctypes.data), mmap.PAGESIZE, 0) == 0
        copy = memory[-mmap.PAGESIZE - array.nbytes : -mmap.PAGESIZE].view(np.float64).reshape(array.shape)
        copy[...] = array
        return copy

    return placed


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("count", [1, 7, 9, 35])
@pytest.mark.parametrize("size", [1, 3, 9, 13])
def test_no_kernel_goes_past_the_end_of_an_array(before_a_closed_page, random, count, size):
    placed, root = before_a_closed_page, random.normal(size=(count, size, size + 2))
    matrices, x, weights = root @ root.mT, root[:, 0, :size].copy(), random.uniform(size=count)
    batch_last, target = placed(matrices.transpose(1, 2, 0)).transpose(2, 0, 1), placed(0 * matrices)
    for given in (placed(matrices), batch_last):
        assert ENGINE.is_symmetric(given)
        close(ENGINE.gram(ENGINE.cholesky(given)), matrices)
        ENGINE.store(target, given)
        close(target, matrices)
    for points in (placed(x), placed(x.T).T):
        close(
            ENGINE.squared_norms(placed(np.eye(size)[None]), "lower")(placed(0 * x[:1]), points)[:, 0], (x * x).sum(1)
        )
        close(ENGINE.centred_sums(points[None], 0 * x[:1], placed(weights)[None], True).first[0], weights @ x)
    close(ENGINE.fuse(share_from_log)(placed(weights)), np.exp(weights))


@pytest.mark.parametrize("count", [0, 100, 300_000])
def test_draws_are_numpys_bit_for_bit(count):
    expected = np.random.Generator(np.random.SFC64(count)).standard_normal(count)
    assert (standard_normal(count, count) == expected).all()


@pytest.mark.parametrize("formula", FUSABLE)
def test_a_fused_formula_matches_itself_in_numpy(random, formula):
    count = formula.__code__.co_argcount - 1
    arrays = [random.uniform(0.1, 3, 77 if index == 0 or random.uniform() < 0.7 else 1) for index in range(count)]
    # A formula computes both sides of each `where`.
    with np.errstate(invalid="ignore"):
        expected = np.reshape(formula(np, *np.broadcast_arrays(*arrays)), (-1, 77))
    assert np.isfinite(expected).any()
    close(np.reshape(ENGINE.fuse(formula)(*arrays), (-1, 77)), expected)


def test_the_normal_tail_against_mpmath():
    t = np.concatenate([np.linspace(0, 6, 200), np.linspace(6, 37, 100)])
    tail, slope = ENGINE.fuse(normal_tail)(np.append(t, [50, np.inf]))
    close(tail, [*(float(mpmath.ncdf(-each)) for each in t), 0, 0], 3e-13, 0)
    close(slope, [*(float(each * mpmath.npdf(each)) for each in t), 0, 0], 3e-13, 0)


def test_ratio_excess_over_the_range_of_a_double(random):
    top, bottom = 10.0 ** random.uniform(-323, 308, (2, 400))
    bottom[:200] = top[:200] * np.exp(random.normal(size=200) * 10.0 ** random.uniform(-12, 0, 200))
    ratios = [mpmath.mpf(a) / b for a, b in zip(top, bottom, strict=True)]
    close(ENGINE.fuse(ratio_excess)(top, bottom), [float(r - 1 - mpmath.log(r)) for r in ratios], 1e-11, 0)


def plain_exp(xp, x):
    return xp.exp(x)


def plain_log(xp, x):
    return xp.log(x)


@pytest.mark.parametrize("formula", [plain_exp, plain_log])
def test_the_functions_inside_a_cpu_kernel_match_numpys(random, formula):
    any_double = random.integers(2**64, size=300_000, dtype=np.uint64).view(np.float64)
    edges = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        np.inf,
        -np.inf,
        np.nan,
        5e-324,
        2.0**-1022,
        709.782712893384,
        709.79,
        -745.13,
        -745.14,
    ]
    x = np.concatenate(
        [
            any_double,
            edges,
            random.uniform(-750, 750, 300_000),
            random.normal(size=300_000),
            1 + 1e-9 * random.normal(size=99),
        ]
    )
    with np.errstate(all="ignore"):
        got, expected = ENGINE.fuse(formula)(x), formula(np, x)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(got[finite], expected[finite], 2)
