"""The starts and moves of a fit, and how it ends."""

import gc
import weakref
from functools import partial
from itertools import count

import numpy as np
import pytest
from scipy.linalg import expm

from benchmarks import graph_models as models
from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.models.graph import families, rotation, start
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import LIMITS, call, copied
from tests.support.gaussians import close
from tests.support.graphs import gamma, gaussian, node, term

fit = partial(call, NumpyEngine(), "graph/fit")


def watched(request, watch):
    operation = OPERATIONS["graph/fit"]
    return operation.run(operation.plan(copied(request), LIMITS), NumpyEngine(), watch)


def test_every_spare_component_of_a_large_mixture_is_merged():
    request = models.mixture(np.random.default_rng(1), 10_000).request
    assert np.count_nonzero(fit(**request, restarts=1)["nodes"]["pi"]["mean"] > 0.001) == 3


def test_a_later_start_wins_where_k_means_misses(random):
    request, regime = models.hidden_markov(random, 600).request, np.arange(600) // 40 % 3
    request["data"]["y"] = np.array([0.5, 1.5, 4])[regime, None] * random.normal(size=(600, 2))
    alone, raced = (fit(**request, restarts=each) for each in (1, 4))
    assert raced["cost"] < alone["cost"] - 10
    assert len(set(zip(regime[20::40], raced["nodes"]["z"]["mean"][20::40].argmax(axis=1), strict=True))) == 3


def test_starts_of_a_product_that_agree_spare_the_rest(random, monkeypatch):
    made, whole = [], start.Start.beliefs_for
    monkeypatch.setattr(start.Start, "beliefs_for", lambda own, order: made.append(own) or whole(own, order))
    got = fit(**models.components(random, 300).request, restarts=9)
    assert (len(made), got["converged"]) == (3, True)
    # The columns' means have gone to `mu`, which sweeps alone take very long over.
    close(got["nodes"]["x"]["mean"].mean(axis=0), np.zeros(6), 0, 1e-3)


@pytest.mark.parametrize("model", [models.components, models.state_space])
def test_the_slopes_of_a_rotation_are_those_of_its_cost(random, monkeypatch, model):
    priors, whole = [], rotation.best_turn
    monkeypatch.setattr(rotation, "best_turn", lambda own, members: priors.extend(own) or whole(own, members))
    fit(**model(random, 30, size=3).request, max_iterations=2)
    turns, change = np.eye(3) + 0.3 * random.normal(size=(2, 3, 3)), random.normal(size=(2, 3, 3))
    assert len(priors) >= 2
    for prior in priors:
        prior.at(turns, slopes := np.zeros((2, 2, 3, 3)))
        ends = [prior.at(expm(step * change) @ turns, slopes.copy()) for step in (1e-6, -1e-6)]
        close(np.vdot(slopes[:, 0], change), (ends[0] - ends[1]) / 2e-6, 1e-6, 1e-6)


@pytest.mark.parametrize(
    "prior", [partial(gamma, "dim"), lambda a, b: node("wishart", "", "dim", dof=2 * a, inverse_scale=2 * b)]
)
def test_a_very_sharp_prior_is_a_known_precision(random, monkeypatch, prior):
    def cost(nodes, precision):
        nodes["y"] = gaussian("row", "dim", precision=precision)
        return fit(plates={"row": 20, "dim": 2}, nodes=nodes, data={"y": y})["cost"]

    y = random.normal(size=(20, 2))
    close(cost({"tau": prior(3e12, 1e12)}, "tau"), known := cost({}, 3.0), 0, 1e-8)
    monkeypatch.setattr(families, "SHARP_PRIOR", np.inf)
    assert max(abs(cost({"tau": prior(3 * rate, rate)}, "tau") - known) for rate in (1e12, 7e12, 13e12)) > 1e-5


def test_a_chain_passes_a_step_that_suits_only_a_value_that_it_cannot_reach():
    request = models.hidden_markov(np.random.default_rng(0), 3, 2).request
    request["nodes"] = {name: request["nodes"][name] for name in ("before", "z")}
    request["nodes"] |= {"pi": node("input", "class"), "A": node("input", "from class"), "mu": node("input", "class")}
    request["nodes"]["y"] = gaussian("row", None, [term("mu", select="z")])
    got = fit(**request | {"data": {"pi": [1, 0], "A": np.eye(2), "mu": [0, 100], "y": [0, 100, 0]}})
    close(got["cost"], 1.5 * np.log(2 * np.pi) + 5000)


@pytest.mark.parametrize("checks", [0, 9, 30])
def test_the_deadline_gives_the_state_so_far_and_each_sweep_is_reported(random, checks):
    clock, reports = count(), []
    watch = Watch(has_time=lambda: next(clock) < checks, report=lambda *each: reports.append(each))
    got = watched(models.mixture(random, 200).request, watch)
    assert not got["converged"]
    assert reports == list(enumerate(got["cost_trace"], 1))
    close(sum(each["cost"] for each in got["nodes"].values()), got["cost"])


@pytest.mark.parametrize("updates", [1, 40, 150])
def test_a_cancelled_fit_stops_at_once(random, updates):
    calls = count(1)

    def checkpoint():
        if next(calls) >= updates:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        watched(models.state_space(random, 40).request, Watch(checkpoint))
    assert next(calls) == updates + 1


@pytest.mark.parametrize("model", [models.random_effects, models.components, models.hidden_markov])
def test_a_fit_lets_go_of_its_data_with_no_garbage_collection(random, model):
    request = model(random, 3000).request | {"max_iterations": 2}
    data = weakref.ref(request["data"]["y"])
    gc.disable()
    try:
        fit(**request)
        del request
        assert data() is None
    finally:
        gc.enable()
