import mpmath
import numpy as np
import pytest
from scipy import special, stats

from gaussnode.beliefs.precision import Gammas
from gaussnode.errors import Place
from gaussnode.operations.jobs import vector_node as vector
from gaussnode.operations.jobs.inputs import GivenPrecision, GivenWishart, MomentsOf
from tests.support.gaussians import INPUT_FORMS, close, draw, exact, exact_kl, given, raw, refused

D = 3
COSTS = ["cost_p", "cost_q", "cost", "total"]
HERE = Place("/precision")


def belief(random, count, form):
    """What is sent, and its means and covariances."""
    mean, covariance = draw(random, count, D, form)
    return (mean, mean, 0 * covariance) if form == "point" else (given(mean, covariance, form), mean, covariance)


def precision_belief(random, count, kind):
    """What is sent, ⟨Λ⟩ and ⟨ln|Λ|⟩."""
    matrix, dof = draw(random, count, D)[1], random.uniform(2.5, 90, count)
    if kind == "wishart":
        logs = special.digamma((dof[:, None] - np.arange(D)) / 2).sum(1) + D * np.log(2) - np.linalg.slogdet(matrix)[1]
        return MomentsOf(GivenWishart(dof, matrix, HERE, HERE)), dof[:, None, None] * np.linalg.inv(matrix), logs
    if kind == "gammas":
        a, b = random.uniform(0.5, 50, (2, count, D))
        return MomentsOf(Gammas(a, b)), (a / b)[:, None] * np.eye(D), (special.digamma(a) - np.log(b)).sum(1)
    logs = np.linalg.slogdet(matrix)[1] - (kind == "moments")
    return GivenPrecision(matrix, HERE, logs if kind == "moments" else None), matrix, logs


class Case:
    """A node with random beliefs, and each item worked out from the definitions on an (N, K) grid."""

    def __init__(self, random, counts, forms, all_pairs, weighted=True):
        self.counts, self.all_pairs = counts, all_pairs
        self.x, x, x_spread = belief(random, counts[0], forms[0])
        self.mean, mean, mean_spread = belief(random, counts[1], forms[1])
        self.precision, precision, logs = precision_belief(random, counts[2], forms[2])
        rest = max(counts[1:]) if all_pairs else max(counts)
        shape = (counts[0], rest) if all_pairs else (rest, 1)
        self.weights = random.uniform(size=shape) if weighted else np.ones(shape)
        self.node = vector.Node(self.x, self.weights if weighted else None, all_pairs, rest, D)
        lay = (lambda values: values[None]) if all_pairs else (lambda values: values[:, None])
        self.points, self.centres, self.matrices = x[:, None], lay(mean), lay(precision)
        deviation = self.points - self.centres
        self.spread = deviation[..., None] * deviation[..., None, :] + x_spread[:, None] + lay(mean_spread)
        self.cost_p = ((self.matrices * self.spread).sum((2, 3)) - lay(logs) + D * np.log(2 * np.pi)) / 2
        self.cost_q = (
            np.zeros(len(x)) if forms[0] == "point" else -np.linalg.slogdet(2 * np.pi * np.e * x_spread)[1] / 2
        )

    def summed(self, values, receiver):
        terms = self.weights.reshape(self.weights.shape + (1,) * (np.ndim(values) - 2)) * values
        if self.counts[receiver] == 1:
            return terms.sum((0, 1))[None]
        return terms.sum(0 if self.all_pairs and receiver else 1)

    def pull(self, vectors, receiver):
        return self.summed((self.matrices @ vectors[..., None])[..., 0], receiver)


LAYOUTS = [
    *(((x, mean, precision), False) for x in (1, 20) for mean in (1, 20) for precision in (1, 20)),
    *(((x, mean, precision), True) for x in (1, 20) for mean in (1, 4) for precision in (1, 4)),
]
KINDS = [
    ("point", "point", "matrix"),
    ("covariance", "natural", "wishart"),
    ("variance", "precision_cholesky", "gammas"),
    ("second_moment", "variance", "moments"),
]


@pytest.mark.parametrize(("counts", "all_pairs"), LAYOUTS)
@pytest.mark.parametrize("forms", KINDS)
def test_costs_and_messages(run, random, counts, all_pairs, forms):
    case = Case(random, counts, forms, all_pairs, weighted=forms[0] != "variance")
    costs = run(vector.cost, case.node, case.mean, case.precision, COSTS)
    columns = np.s_[:, :] if all_pairs else np.s_[:, 0]
    close(costs["cost_p"], case.cost_p[columns])
    close(costs["cost"], (case.cost_p + case.cost_q[:, None])[columns])
    close(costs["total"], (case.weights * case.cost_p).sum() + case.cost_q.sum())

    sent = run(vector.messages, case.node, case.mean, case.precision, ["to_mean", "to_precision", "to_x"])
    close(sent["to_x/phi1"], case.pull(case.centres, 0))
    close(sent["to_x/phi2"], case.summed(-case.matrices / 2, 0))
    close(sent["to_mean/phi1"], case.pull(case.points, 1))
    close(sent["to_mean/phi2"], case.summed(-case.matrices / 2, 1))
    close(sent["to_precision/phi1"], case.summed(-case.spread / 2, 2))
    close(sent["to_precision/phi2"], case.summed(0.5, 2))


@pytest.mark.parametrize(("counts", "all_pairs"), LAYOUTS)
def test_update_mean_is_the_prior_times_the_messages(run, random, counts, all_pairs):
    case = Case(random, counts, ("covariance", "point", "wishart"), all_pairs)
    for form in INPUT_FORMS:
        prior, mean, covariance = belief(random, counts[1], form)
        results = run(vector.update_mean, case.node, case.precision, prior, "covariance", ["posterior", "kl"])
        after = np.linalg.inv(np.linalg.inv(covariance) + case.summed(case.matrices, 1))
        centre = (after @ (np.linalg.solve(covariance, mean[..., None]) + case.pull(case.points, 1)[..., None]))[..., 0]
        close(results["posterior/covariance"], after, 1e-8)
        close(results["posterior/mean"], centre, 1e-8)
        close(results["kl"][0], exact_kl(*(exact(part[0]) for part in (centre, after, mean, covariance))), 1e-8)


def exact_wishart_kl(dof, matrix, prior_dof, prior_matrix):
    dof, prior_dof, matrix, prior_matrix = mpmath.mpf(dof), mpmath.mpf(prior_dof), exact(matrix), exact(prior_matrix)
    ratio, size = prior_matrix * matrix**-1, matrix.rows
    total = dof / 2 * (sum(ratio[i, i] for i in range(size)) - size) - prior_dof / 2 * mpmath.log(mpmath.det(ratio))
    for i in range(size):
        total += mpmath.loggamma((prior_dof - i) / 2) - mpmath.loggamma((dof - i) / 2)
        total += (dof - prior_dof) / 2 * mpmath.digamma((dof - i) / 2)
    return float(total)


@pytest.mark.parametrize(("counts", "all_pairs"), LAYOUTS)
def test_update_precision(run, random, counts, all_pairs):
    case, outputs = (
        Case(random, counts, ("precision", "covariance", "wishart"), all_pairs),
        ["posterior", "kl", "moments"],
    )
    weight, spread, wishart = case.summed(1.0, 2), case.summed(case.spread, 2), case.precision.belief
    results = run(vector.update_precision, case.node, case.mean, wishart, outputs)
    dof, matrix = wishart.dof + weight, wishart.inverse_scale + spread
    close(results["posterior/dof"], dof)
    close(results["posterior/inverse_scale"], matrix)
    close(results["moments/mean"], dof[:, None, None] * np.linalg.inv(matrix))
    close(results["kl"][0], exact_wishart_kl(dof[0], matrix[0], wishart.dof[0], wishart.inverse_scale[0]))

    gammas = precision_belief(random, counts[2], "gammas")[0].belief
    results = run(vector.update_precision, case.node, case.mean, gammas, outputs)
    a, b = gammas.concentration + weight[:, None] / 2, gammas.rate + spread.diagonal(0, 1, 2) / 2
    close(results["posterior/concentration"], a)
    close(results["posterior/rate"], b)
    close(results["moments/mean_log_det"], (special.digamma(a) - np.log(b)).sum(1))
    each = zip(a[0], b[0], gammas.concentration[0], gammas.rate[0], strict=True)
    close(results["kl"][0], sum(exact_wishart_kl(2 * p, [[2 * q]], 2 * r, [[2 * s]]) for p, q, r, s in each))


@pytest.mark.parametrize("dof", [2.001, 61.0, 1e6, 1e13])
def test_wishart_kl_at_any_strength_of_prior(run, random, dof):
    x, prior = random.normal(size=(5, D)), GivenWishart(np.array([dof]), dof * draw(random, 1, D)[1], HERE, HERE)
    results = run(
        vector.update_precision, vector.Node(x, None, False, 5, D), np.zeros((1, D)), prior, ["posterior", "kl"]
    )
    expected = exact_wishart_kl(dof + 5, results["posterior/inverse_scale"][0], dof, prior.inverse_scale[0])
    close(results["kl"], [expected], 1e-9, 1e-13)


def test_the_cost_is_the_expectation_that_it_stands_for(run, random):
    case = Case(random, (1, 1, 1), ("covariance", "covariance", "wishart"), False)
    x, mean = (random.multivariate_normal(each.vector[0], each.spread[0], 20_000) for each in (case.x, case.mean))
    draws = stats.wishart(case.precision.belief.dof[0], np.linalg.inv(case.precision.belief.inverse_scale[0])).rvs(
        20_000, random
    )
    costs = (np.einsum("ni,nij,nj->n", x - mean, draws, x - mean) - np.linalg.slogdet(draws / (2 * np.pi))[1]) / 2
    close(
        run(vector.cost, case.node, case.mean, case.precision, COSTS)["cost_p"].item(),
        costs.mean(),
        0,
        4 * stats.sem(costs),
    )


def test_far_from_the_origin_with_a_vague_prior_and_a_thin_precision(run, random):
    centre, precision = np.array([6378137.0, -2e6]), 1e6 * np.array([[[1, 1 - 1e-9], [1 - 1e-9, 1]]])
    x = centre + 1e-3 * random.normal(size=(30, 2))
    node, prior = vector.Node(x, None, False, 30, 2), raw("variance", [0, 0], [1e30, 1e30])
    results = run(vector.update_mean, node, GivenPrecision(precision, HERE), prior, "covariance", ["posterior"])
    close(results["posterior/mean"], [centre + (x - centre).mean(0)], 0, 1e-8)


def test_no_weight_leaves_the_prior_and_removes_an_infinite_cost(run):
    node = vector.Node(np.array([[1e200, 0.0], [1.0, 1.0]]), np.array([[0.0], [0.0]]), False, 2, 2)
    unit, prior = GivenPrecision(np.eye(2)[None], HERE), given([1, 2], [[2, 1], [1, 2]])
    assert run(vector.cost, node, np.zeros((1, 2)), unit, ["total"])["total"] == 0
    results = run(vector.update_mean, node, unit, prior, "covariance", ["posterior", "kl"])
    close(results["posterior/covariance"], prior.spread)
    assert results["kl"] == 0


def test_impossible_moments_are_refused(run):
    moments = GivenPrecision(np.eye(2)[None], HERE, np.array([0.1]), Place("/precision/mean_log_det"))
    with refused("out_of_range", "/precision/mean_log_det"):
        run(vector.cost, vector.Node(np.zeros((1, 2)), None, False, 1, 2), np.zeros((1, 2)), moments, COSTS)
