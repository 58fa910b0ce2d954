import itertools

import mpmath
import numpy as np
import pytest
from scipy import stats

from gaussnode.batching.items import arrays_in
from gaussnode.operations.jobs import scalar_node as scalar
from gaussnode.operations.jobs.scalar_node import GivenScalar, Node
from tests.support.gaussians import close

COSTS = ["cost_p", "cost_q", "cost", "total"]
UPDATE = ["posterior", "kl"]


def belief(*fields):
    return GivenScalar(*(None if field is None else np.array(field, float, ndmin=1) for field in fields))


def test_the_cost_against_quadrature(run):
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    x, m, v = np.meshgrid(1 + 0.5**0.5 * nodes, 0.25 + 0.1**0.5 * nodes, 0.3 + 0.2**0.5 * nodes, indexing="ij")
    expected = -np.einsum("ijk,i,j,k", stats.norm.logpdf(x, m, np.exp(-v / 2)), *[weights / weights.sum()] * 3)
    for log_precision in (belief(0.3, 0.2), belief(0.3, None, np.exp(0.4))):
        results = run(scalar.cost, Node(belief(1, 0.5), belief(0.25, 0.1), log_precision, None), COSTS)
        close(results["cost_p"], [expected])
        close(results["cost_q"], [-stats.norm(scale=0.5**0.5).entropy()])


def test_a_shared_belief_about_x_pays_cost_q_once(run, random):
    weights = random.uniform(size=40)
    for x in (belief(1, 0.5), belief(np.ones(40), 0.5)):
        results = run(scalar.cost, Node(x, belief(random.normal(size=40)), belief(0.0), weights), COSTS)
        close(results["total"], weights @ results["cost_p"] + len(x.mean) * results["cost_q"][0])


def test_the_precision_may_overflow_while_the_cost_does_not(run):
    node = Node(belief([0.0, 1e-200, 1.0, 1e200, 0.0]), belief(0.0), belief([800.0, 900.0, 800.0, -900.0, 1e5]), None)
    expected = [
        (mpmath.exp(v) * mpmath.mpf(x) ** 2 - v + mpmath.log(2 * mpmath.pi)) / 2
        for x, v in zip(node.x.mean.tolist(), node.log_precision.mean.tolist(), strict=True)
    ]
    close(run(scalar.cost, node, COSTS)["cost"], np.array(expected, float), 1e-13)


@pytest.mark.parametrize(
    "kinds", list(itertools.product(["number", "gaussian"], ["number", "gaussian"], ["number", "gaussian", "exp"]))
)
def test_gradients_against_finite_differences(run, random, kinds):
    for _ in range(3):

        def field(low):
            return random.uniform(low, low + 1, random.choice([1, 20]))

        beliefs = [
            GivenScalar(field(-0.5), field(0.5) if kind == "gaussian" else None, field(2) if kind == "exp" else None)
            for kind in kinds
        ]
        node = Node(*beliefs, field(0.0))
        gradients = run(scalar.gradients, node, ["x", "mean", "log_precision"])
        for gradient, array in zip(gradients.values(), arrays_in(node[:3]), strict=True):
            step, totals = 1e-6 * random.normal(size=array.shape), []
            for change in (step, -2 * step, step):
                array += change
                totals.append(run(scalar.cost, node, ["total"])["total"])
            assert gradient.shape == array.shape
            close(gradient @ step, (totals[0] - totals[1]) / 2, 1e-6, 1e-13)


@pytest.mark.parametrize("priors", [1, 30])
def test_update_mean_is_conjugate(run, random, priors):
    x, v, weights = random.normal(size=(3, 30)) ** [[1], [1], [2]]
    prior = belief(random.normal(size=priors), random.uniform(1, 2, priors))
    results = run(scalar.update_mean, Node(belief(x, 0.3), prior, belief(v, 0.2), weights), UPDATE)
    precisions = (weights * np.exp(v + 0.1)).reshape(priors, -1)
    variance = 1 / (1 / prior.variance + precisions.sum(1))
    mean = variance * (prior.mean / prior.variance + (precisions * x.reshape(priors, -1)).sum(1))
    close(results["posterior/mean"], mean)
    close(results["posterior/variance"], variance)
    close(
        results["kl"],
        ((variance + (mean - prior.mean) ** 2) / prior.variance - 1 - np.log(variance / prior.variance)) / 2,
    )


def exact_update(m0, s0, weight, x):
    """Bisect the stationarity condition in t = ln(s₀/s − 1)."""
    m0, s0, weight, energy = mpmath.mpf(m0), mpmath.mpf(s0), mpmath.mpf(weight), weight * mpmath.mpf(x) ** 2 / 2
    if not energy:
        return float(m0 + s0 * weight / 2), float(s0)
    low, high = mpmath.mpf(-1e16), mpmath.mpf(100)
    for _ in range(170):
        t = (low + high) / 2
        mean, variance = m0 + s0 * weight / 2 - mpmath.exp(t), s0 / (1 + mpmath.exp(t))
        low, high = (t, high) if t < mpmath.log(s0 * energy) + mean + variance / 2 else (low, t)
    return float(mean), float(variance)


EXTREMES = np.array(
    list(itertools.product([-700, 0.0, 3, 1e4], [1e-10, 1, 1e8], [1e-3, 1, 1e5], [0, 1e-170, 1e-5, 1, 1e160]))
)
EXACT = []


def test_update_log_precision_over_extreme_cases(run):
    EXACT[:] = EXACT or [exact_update(*case) for case in EXTREMES.tolist()]
    m0, s0, weights, x = EXTREMES.T.copy()
    results = run(scalar.update_log_precision, Node(belief(x), belief(0.0), belief(m0, s0), weights), UPDATE)
    close(results["posterior/mean"], np.array(EXACT)[:, 0], 1e-10, 1e-10)
    close(results["posterior/variance"], np.array(EXACT)[:, 1], 1e-10, 0)
    assert (results["kl"] >= 0).all()


def test_update_log_precision_minimises_total_plus_kl(run, random):
    node = Node(belief(random.normal(size=40), 0.1), belief(0.2, 0.3), belief(1.0, 4.0), random.uniform(size=40))
    results = run(scalar.update_log_precision, node, [*UPDATE, "mean_exp"])
    mean, variance = results["posterior/mean"], results["posterior/variance"]
    gradients = run(scalar.gradients, node._replace(log_precision=GivenScalar(mean, variance)), ["log_precision"])
    close(gradients["log_precision/mean"], -(mean - 1) / 4)
    close(gradients["log_precision/variance"], (1 / variance - 1 / 4) / 2)
    close(results["kl"], ((variance + (mean - 1) ** 2) / 4 - 1 - np.log(variance / 4)) / 2)
    close(results["mean_exp"], np.exp(mean + variance / 2))
