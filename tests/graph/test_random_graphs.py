"""Small graphs drawn at random, against a plain reading of their requests and against finite differences."""
# ruff: noqa: B023  Each closure is called before its loop goes on.

import numpy as np
import pytest
from scipy import stats

from gaussnode.engines.cpu import NumpyEngine
from gaussnode.models.graph import costs, fit, sums
from gaussnode.models.graph.beliefs import Problem
from gaussnode.models.graph.families import Categorical
from gaussnode.models.graph.gaussians import Spread
from gaussnode.models.graph.named import Named
from gaussnode.models.graph.updates import update
from tests.support import graphs
from tests.support.calls import call
from tests.support.gaussians import close

COUPLINGS = ["joint", "factorised"]
SAMPLES = 4000


def on_cpu(graph, **options):
    return call(NumpyEngine(), "graph/fit", **graph.request(), restarts=1, **options)


@pytest.mark.parametrize("seed", range(24))
def test_a_linear_graph_gives_the_exact_evidence_and_predictions(seed):
    graph = graphs.RandomGraph(seed, linear=True, nulls=seed % 3)
    (cost, moments), got = graphs.exact_posterior(graph.request()), on_cpu(graph)
    close(got["cost"], cost, 1e-9, 1e-8)
    close(sum(each["cost"] for each in got["nodes"].values()), cost, 1e-9, 1e-8)
    for name, (mean, variance) in moments.items():
        close(got["nodes"][name]["mean"], mean, 1e-7, 1e-8)
        close(got["nodes"][name]["variance"], variance, 1e-7, 1e-8)


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("seed", range(8))
def test_beliefs_that_are_kept_apart_still_find_the_exact_means(seed, coupling):
    graph = graphs.RandomGraph(seed, linear=True, chains=True, nulls=seed % 2)
    (cost, moments), got = graphs.exact_posterior(graph.request()), on_cpu(graph, coupling=coupling, tolerance=1e-14)
    assert got["cost"] > cost - 1e-8
    for name, (mean, _) in moments.items():
        close(got["nodes"][name]["mean"], mean, 0, 1e-4)


def drawn(state, nodes, random):
    """Samples of every latent node in a state, and their log-density under it."""
    values, logs = {}, np.zeros(SAMPLES)
    for name, own in state["nodes"].items():
        kind = nodes[name]["type"]
        if kind == "gamma":
            x = random.gamma(own["concentration"], 1 / own["rate"], (SAMPLES, *own["rate"].shape))
        elif kind == "dirichlet":
            x = random.gamma(own["concentration"], size=(SAMPLES, *own["concentration"].shape))
            x /= x.sum(axis=-1, keepdims=True)
        elif kind == "wishart":
            scales = np.linalg.inv(own["inverse_scale"])
            each = [
                stats.wishart.rvs(own["dof"][at].item(), scales[at], SAMPLES, random)
                for at in np.ndindex(own["dof"].shape)
            ]
            x = np.stack(each, axis=1).reshape(SAMPLES, *scales.shape)
        elif kind == "categorical":
            x = 1.0 * random.multinomial(1, own["probabilities"], (SAMPLES, *own["probabilities"].shape[:-1]))
        else:
            continue
        own_logs = (
            np.log((x * own["probabilities"]).sum(-1))
            if kind == "categorical"
            else graphs.conjugate_log_density(kind, own, x)
        )
        values[name], logs = x, logs + own_logs.reshape(SAMPLES, -1).sum(axis=1)
    means = {name: own["mean"] for name, own in state["nodes"].items() if "mean" in own}
    root = np.hstack([dense_loadings(state, source, means) for source in state["sources"].values()])
    belief = stats.multivariate_normal(np.concatenate([each.ravel() for each in means.values()]), root @ root.T)
    x = belief.rvs(SAMPLES, random).reshape(SAMPLES, -1)
    parts = np.split(x, np.cumsum([each.size for each in means.values()])[:-1], axis=1)
    values |= {
        name: part.reshape(SAMPLES, *mean.shape) for (name, mean), part in zip(means.items(), parts, strict=True)
    }
    return values, logs + belief.logpdf(x)


def dense_loadings(state, source, means):
    """With a column for each draw at each entry of the plates that the source lies along."""
    rows = {}
    for name, loadings in source["loadings"].items():
        at = [state["nodes"][name]["axes"].index(plate) for plate in source.get("along", [])]
        shape = [loadings.shape[each] for each in at]
        groups = np.ravel_multi_index(np.indices(means[name].shape)[at], shape) if at else 0
        chosen = np.eye(int(np.prod(shape)))[groups]
        rows[name] = (chosen[..., None] * loadings[..., None, :]).reshape(means[name].size, -1)
    width = next(iter(rows.values())).shape[1]
    return np.vstack([rows.get(name, np.zeros((each.size, width))) for name, each in means.items()])


@pytest.mark.parametrize("seed", range(30))
def test_the_cost_is_the_monte_carlo_estimate(seed, random):
    graph = graphs.RandomGraph(100 + seed)
    # With no node along the rows, the state holds the whole posterior.
    got = on_cpu(graph, coupling=COUPLINGS[seed % 3 == 0], rows="none", max_iterations=4)
    values, logs = drawn(got["state"], graph.nodes, random)
    samples = logs - graphs.log_density(graph.request(), graphs.known_values(graph.request()) | values)
    assert abs(samples.mean() - got["cost"]) < 4 * samples.std() / SAMPLES**0.5 + 1e-8
    assert (np.diff(got["cost_trace"]) <= 0).all()


@pytest.fixture(params=range(24))
def beliefs(request, monkeypatch):
    """After two sweeps of a graph with chains and nulls, so that no message is 0 yet."""
    found, whole, seed = [], fit.fit, request.param
    monkeypatch.setattr(Problem, "close", lambda _: None)
    monkeypatch.setattr(fit, "fit", lambda *arguments: found.append(whole(*arguments)) or found[0])
    on_cpu(
        graphs.RandomGraph(200 + seed, chains=True, nulls=seed % 2), coupling=COUPLINGS[seed % 3 == 0], max_iterations=2
    )
    return found[0][0]


def total(beliefs):
    return sum(costs.node_costs(beliefs).values())


def slope(beliefs, change):
    """Of the cost, where `change(trial, step)` moves a copy of the beliefs."""
    ends = []
    for step in (1e-5, -1e-5):
        change(trial := beliefs.copy(), step)
        ends.append(total(trial))
    return (ends[0] - ends[1]) / 2e-5


def test_each_message_is_the_gradient_of_the_cost(beliefs, random):
    algebra, problem = beliefs.algebra, beliefs.problem

    def like(named):
        return Named(random.normal(size=named.values.shape), named.axes)

    def plus(named, step, direction):
        return Named(named.values + step * direction.values, named.axes)

    def check(message, direction, axes, change):
        close(algebra.contract([message, direction], (), axes).values, slope(beliefs, change), 1e-5, 1e-6)

    for block in problem.blocks:
        pulls, spread = costs.pulls_on(beliefs, block, block.factors), beliefs.spreads[block]
        for own, gradient in sums.gradients(beliefs, block, pulls).items():
            direction = like(mean := beliefs.means[own])
            check(
                gradient,
                direction,
                own.axes,
                lambda trial, step: trial.means.update({own: plus(mean, step, direction)}),
            )
        for pair, gradient in sums.half_precision(beliefs, block, pulls).items():
            direction = like(covariance := beliefs.covariance(pair))
            axes = (*pair.first.axes, *(each.twin for each in pair.second.axes if each not in block.along[pair[:2]]))

            def change(trial, step):
                moved = spread.covariances | {pair: plus(covariance, step, direction)}
                trial.spreads[block] = Spread(spread.sources, spread.entropy, None, moved)

            check(gradient, direction, axes, change)
    for own, belief in beliefs.categoricals.items():
        factors = [
            each
            for each in problem.graph.factors_with[own]
            if not (own.chain and each.variable is own and each.selector)
        ]
        logs, direction = (
            algebra.total([costs.message_to_categorical(beliefs, each, own) for each in factors]),
            like(belief.mean),
        )

        def change(trial, step):
            trial.categoricals[own] = Categorical(
                plus(belief.mean, -step, direction), belief.entropy, belief.transitions
            )

        check(logs, direction, own.axes, change)
    for own in list(beliefs.conjugates):
        update(beliefs, own)
        coordinates = (belief := beliefs.conjugates[own]).coordinates()
        directions = [random.normal(size=np.shape(each)) for each in coordinates]

        def change(trial, step):
            trial.conjugates[own] = belief.at([a + step * b for a, b in zip(coordinates, directions, strict=True)])

        assert abs(slope(beliefs, change)) < 1e-5


def test_no_update_raises_the_cost(beliefs):
    for each in [*beliefs.categoricals, *beliefs.problem.blocks, *beliefs.conjugates]:
        before = total(beliefs)
        update(beliefs, each)
        assert total(beliefs) < before + 1e-9


@pytest.mark.whole_blocks
@pytest.mark.parametrize("seed", range(6))
def test_every_engine_gives_the_same_fit(post, seed):
    graph = graphs.RandomGraph(300 + seed, chains=True, nulls=seed % 2)
    options = {"coupling": COUPLINGS[seed % 3 == 0], "max_iterations": 4, "tolerance": 0}
    got, expected = post("graph/fit", **graph.request(), restarts=1, **options), on_cpu(graph, **options)
    for name, own in expected["nodes"].items():
        for field in own.keys() - {"posterior"}:
            close(got["nodes"][name][field], own[field], 1e-6, 1e-7)
