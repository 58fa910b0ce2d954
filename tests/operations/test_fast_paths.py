"""Each shortcut in the formulas against the plain way, on inputs either side of the bound that allows it."""

import math

import numpy as np
import pytest
from scipy import special, stats

from gaussnode.beliefs import update
from gaussnode.errors import Refusal
from tests.support.gaussians import close, draw, exact, fields, refused, rounded

SEEDS = range(24)


def awkward(random, count, size):
    """Gaussians in mixed units, with correlations from mild to nearly singular."""
    axes = np.linalg.qr(random.normal(size=(count, size, size)))[0]
    root = axes * 10.0 ** (-random.choice([0.3, 1, 3]) * random.uniform(size=(count, 1, size)))
    root *= 10.0 ** (random.choice([0, 0.3, 2]) * random.normal(size=(size, 1)))
    return {"mean": np.matvec(root, random.normal(size=(count, size))), "covariance": root @ root.mT}


def same_gaussian(got, expected, tolerance=1e-9):
    """In the sds of the one expected."""
    sd = np.sqrt(expected["covariance"].diagonal(0, -2, -1))
    close(got["mean"] / sd, expected["mean"] / sd, tolerance, tolerance)
    scales = sd[..., None] * sd[..., None, :]
    close(got["covariance"] / scales, expected["covariance"] / scales, 0, tolerance)


@pytest.fixture
def both_ways(monkeypatch):
    """Make a call as it is, and then by QR alone: with neither the Kalman gain nor the normal equations."""

    def called(call):
        quick = call()
        monkeypatch.setattr(update, "MOST_NARROWING", 0.0)
        monkeypatch.setattr(update, "MOST_INFLATION", 0.0)
        return quick, call()

    return called


@pytest.mark.parametrize("seed", SEEDS)
def test_observe_is_the_same_by_sums_and_by_qr(post, both_ways, seed):
    random = np.random.default_rng(seed)
    count, size, readings = random.choice([1, 20]), random.choice([2, 5, 14]), random.choice([1, 2, 4])
    prior, matrix = awkward(random, count, size), random.normal(size=(readings, size))
    noise = 10.0 ** random.uniform(-3, 1, readings)
    y = prior["mean"] @ matrix.T + np.sqrt(noise) * random.normal(size=(count, readings))
    y[random.uniform(size=y.shape) < 0.2 * (seed % 2)] = np.nan
    quick, plain = both_ways(lambda: post("gaussian/observe", gaussian=prior, matrix=matrix, y=y, noise_variance=noise))
    same_gaussian(quick["gaussian"], plain["gaussian"])
    close(quick["log_evidence"], plain["log_evidence"], 1e-9, 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_product_is_the_same_by_sums_and_by_qr(post, both_ways, seed):
    random = np.random.default_rng(seed)
    count, size = random.choice([1, 20]), random.choice([1, 3, 12])
    factors = [awkward(random, count, size), awkward(random, random.choice([1, count]), size)]
    quick, plain = both_ways(lambda: post("gaussian/product", factors=factors)["gaussian"])
    same_gaussian(quick, plain, 1e-8)


@pytest.mark.parametrize("narrowing", [0.5, 30, 99, 101, 999, 1001, 1e5, 1e12])
def test_a_sharper_reading_costs_no_more_than_three_digits(post, random, narrowing):
    (mean,), (covariance,) = draw(random, 1, 3)
    matrix, y, noise = np.eye(3)[:1], np.ones(1), covariance[:1, 0] / narrowing
    precision = exact(covariance) ** -1 + exact(matrix).T * exact(matrix) / noise[0]
    pull = exact(covariance) ** -1 * exact(mean) + exact(matrix).T / noise[0]
    prior = {"mean": mean, "covariance": covariance}
    got = post("gaussian/observe", gaussian=prior, matrix=matrix, y=y, noise_variance=noise)["gaussian"]
    same_gaussian(got, {"mean": rounded(precision**-1 * pull), "covariance": rounded(precision**-1)}, 2e-13)


@pytest.mark.parametrize("distance", [1e2, 1e5, 1e9])
def test_a_long_step_from_a_vague_prior_is_right_to_the_last_digits_of_the_mean(post, random, distance):
    matrix = 1 + 0.03 * random.normal(size=(6, 3))
    y = matrix @ np.full(3, distance) + random.normal(size=6)
    prior = {"mean": np.zeros(3), "covariance": 1e24 * np.eye(3)}
    got = post("gaussian/observe", gaussian=prior, matrix=matrix, y=y, noise_variance=np.ones(6))["gaussian"]["mean"]
    precision = exact(matrix).T * exact(matrix) + exact(prior["covariance"]) ** -1
    close(got, rounded(precision**-1 * exact(matrix).T * exact(y)), 2e-14, 1e-9)


@pytest.mark.parametrize("power", [0, -1])
def test_a_far_factor_that_adds_no_precision_does_not_set_the_origin(post, power):
    phi1, phi2 = np.array([0.3, 0.7]), np.array([[-0.65, -0.1], [-0.1, -0.45]])
    factors = [{"phi1": phi1, "phi2": phi2}, {"mean": [1e40, 1e40 / 3], "variance": [1e90, 1e90]}]
    close(
        post("gaussian/product", factors=factors, powers=[1, power])["gaussian"]["mean"],
        np.linalg.solve(-2 * phi2, phi1),
    )


@pytest.mark.parametrize("variance", [1e-300, 1.0, 1.5e308])
def test_a_gaussian_times_itself_has_half_the_variance(post, variance):
    factor = {"mean": [0.0], "covariance": [[variance]]}
    close(post("gaussian/product", factors=[factor, factor])["gaussian"]["covariance"], [[variance / 2]], 1e-14, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_condition_and_affine_from_a_matrix_are_as_from_its_factor(post, seed):
    random = np.random.default_rng(seed)
    count, size = random.choice([1, 20]), random.choice([2, 5, 14])
    given = awkward(random, count, size)
    factor = {"mean": given["mean"], "covariance_cholesky": np.linalg.cholesky(given["covariance"])}
    indices = (random.permutation(size) if seed % 3 else np.arange(size))[: random.integers(1, size)]
    quick, plain = (
        post("gaussian/condition", gaussian=each, indices=indices.tolist(), values=0.5 * given["mean"][:, indices])
        for each in (given, factor)
    )
    same_gaussian(quick["gaussian"], plain["gaussian"], 1e-8)
    close(quick["log_evidence"], plain["log_evidence"], 1e-8, 1e-8)
    linear = {"matrix": random.normal(size=(size, size)), "noise_covariance": awkward(random, 1, size)["covariance"]}
    lower = post("gaussian/affine", gaussian=given, form="covariance_cholesky", **linear)["gaussian"]
    lower["covariance"] = lower["covariance_cholesky"] @ lower["covariance_cholesky"].mT
    same_gaussian(post("gaussian/affine", gaussian=given, **linear)["gaussian"], lower)


@pytest.mark.parametrize(("entry", "code"), [(2.0, "not_positive_definite"), (0.3, "not_symmetric")])
def test_condition_names_a_fault_in_the_order_that_was_sent(post, entry, code):
    given = {"mean": [0, 0, 0], "covariance": [[1, 2, 0], [entry, 1, 0], [0, 0, 1]]}
    with pytest.raises(Refusal) as plain:
        post("gaussian/convert", gaussian=given)
    with refused(code, "/gaussian/covariance", str(plain.value)):
        post("gaussian/condition", gaussian=given, indices=[2, 1], values=[0, 0])


def test_affine_still_refuses_a_result_whose_noise_is_lost_in_rounding(post):
    given = {"mean": [0], "covariance": [[1e20]]}
    with refused("ill_conditioned"):
        post("gaussian/affine", gaussian=given, matrix=[[1], [1]], noise_covariance=np.eye(2))


def misleading_rows(random, kind):
    """Rows far from the origin, of which every eighth, which is what a sample sees, says little about the mean."""
    x, weights = 1e6 + random.normal(size=(1024, 3)), random.uniform(0.5, 2, 1024)
    if kind != "plain":
        x[::8], weights[::8] = {"unweighted": (1e300, 0), "light": (1e40, 1e-90), "apart": (1e6 + 50, 1e-3)}[kind]
    return x, weights


@pytest.mark.parametrize("kind", ["plain", "unweighted", "light", "apart"])
def test_a_fit_is_right_whatever_rows_its_first_centre_comes_from(post, random, kind):
    x, weights = misleading_rows(random, kind)
    got = post("gaussian/fit", x=x, weights=weights)["gaussian"]
    x, weights = x[weights > 0] - 1e6, weights[weights > 0]
    mean = np.array([math.fsum(weights * column) for column in x.T]) / weights.sum()
    close(got["mean"], 1e6 + mean, 0, 3e-10)
    close(got["covariance"], (x - mean).T * weights @ (x - mean) / weights.sum(), 0, 1e-13)


@pytest.mark.parametrize("kind", ["plain", "unweighted", "light", "apart"])
def test_rows_that_share_their_parents_sum_as_they_do_apart(post, random, kind):
    (x, weights), (_, (precision, spread)) = misleading_rows(random, kind), draw(random, 2, 3)
    mean, data = {"mean": 1e6 + random.normal(size=3), "covariance": spread}, {"x": x, "weights": weights}
    repeated = mean | {"mean": np.tile(mean["mean"], (1024, 1))}
    pooled = post("vector-node/messages", **data, mean=mean, precision=precision)
    apart = post("vector-node/messages", **data, mean=repeated, precision=precision)
    for part in ("phi1", "phi2"):
        close(pooled["to_mean"][part], apart["to_mean"][part].sum(axis=0), 1e-12)
        close(pooled["to_precision"][part], apart["to_precision"][part], 1e-12)
    for prior in ({"dof": 5.0, "inverse_scale": spread}, {"concentration": np.ones(3), "rate": np.ones(3)}):
        pooled, apart = (
            post("vector-node/update-precision", **data, mean=each, prior=prior) for each in (mean, repeated)
        )
        for name, value in apart["posterior"].items():
            close(pooled["posterior"][name], value, 1e-12)
    pooled, apart = (
        post("vector-node/update-mean", **data, precision=each, prior=mean)["posterior"]
        for each in (precision, np.tile(precision, (1024, 1, 1)))
    )
    same_gaussian(pooled, apart, 1e-12)


@pytest.mark.parametrize("rows", [1, 40])
def test_weights_for_many_columns_that_share_their_parents_add_up(post, random, rows):
    x, weights, belief = (
        random.normal(size=(40, 2)),
        random.uniform(size=(rows, 30)),
        {"mean": [[0, 1]], "variance": [2, 3]},
    )
    for route, parents in {
        "messages": {"mean": belief, "precision": np.eye(2)},
        "update-mean": {"prior": belief, "precision": np.eye(2)},
        "update-precision": {"mean": belief, "prior": {"dof": [4], "inverse_scale": np.eye(2)}},
    }.items():
        paired = post(f"vector-node/{route}", x=x, weights=weights, pairing="all", **parents)
        summed = post(f"vector-node/{route}", x=x, weights=weights.sum(axis=1), **parents)
        for name in paired.keys() - {"kl"}:
            for field, value in paired[name].items():
                close(value, summed[name][field])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cost_from_given_matrices_is_as_from_their_factors(post, seed):
    random = np.random.default_rng(seed)
    x = awkward(random, 20, random.choice([8, 14]))
    parents = {"mean": x["mean"][0], "precision": {"dof": 20.0, "inverse_scale": x["covariance"][0]}}
    factors = {"mean": x["mean"], "covariance_cholesky": np.linalg.cholesky(x["covariance"])}
    quick, plain = (post("vector-node/cost", x=each, **parents)["cost_p"] for each in (x, factors))
    close(quick, plain, 1e-9, 1e-8)


@pytest.mark.parametrize("pairing", ["elementwise", "all"])
def test_a_cost_is_finite_where_only_the_precision_overflows(post, pairing):
    tiny = 1e-307 * np.eye(8)
    x, precision = {"mean": np.zeros(8), "covariance": [tiny.tolist()] * 20}, {"dof": 100.0, "inverse_scale": tiny}
    costs = post("vector-node/cost", x=x, mean=np.zeros(8), precision=precision, pairing=pairing)["cost"]
    log_det = special.digamma((100 - np.arange(8)) / 2).sum() + 8 * np.log(2)
    close(costs, np.full(20, (800 - log_det - 8) / 2))


@pytest.mark.whole_blocks
@pytest.mark.parametrize("form", ["covariance", "precision"])
def test_many_points_under_a_large_gaussian_against_scipy(post, random, form):
    ((mean,), (covariance,)), x = draw(random, 1, 403), random.normal(size=(100, 403))
    got = post("gaussian/log-density", x=x, gaussian=fields(form, mean, covariance))["log_density"]
    close(got, stats.multivariate_normal(mean, covariance).logpdf(x))


@pytest.mark.whole_blocks
@pytest.mark.parametrize("row", [0, 150_000, 299_999])
def test_an_overflow_is_refused_in_any_block(post, row):
    x = np.ones(300_000)
    x[row] = 1e200
    with refused("out_of_range", says=f"item {row}: The result u2"):
        post("gaussian/statistics", x=np.stack([x, x], axis=1))
    with refused("out_of_range", says=f"item {row}: The result second_moment"):
        post("gaussian/moments", gaussian={"mean": np.stack([x, x], axis=1), "covariance": np.eye(2)})
    with refused("out_of_range", says=f"item {row}: The result x"):
        post("scalar-node/gradients", x=x, mean=0.0, log_precision=400.0, outputs=["x"])
