"""Whole models, against BayesPy, exact answers and planted truths, from the default start."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from scipy import special

from benchmarks import graph_models as models
from gaussnode.engines.cpu import NumpyEngine
from tests.support import graphs
from tests.support.calls import call
from tests.support.gaussians import close
from tests.support.graphs import delay, gamma, gaussian, node, term

fit = partial(call, NumpyEngine(), "graph/fit")


@pytest.mark.parametrize("model", [models.sample, models.regression, partial(models.random_effects, groups=12)])
def test_factorised_beliefs_are_bayespys(random, model):
    own = model(random, 60)
    inference, cost = own.peer_fit(1e-13)
    got = fit(**own.request | {"coupling": "factorised", "tolerance": 1e-13})
    close(got["cost"], cost, 0, 1e-8)
    for name in got["nodes"].keys() & {each.name for each in inference.model}:
        mean, second = inference[name].get_moments()
        posterior = got["nodes"][name]["posterior"]
        close(posterior["mean"], mean, 0, 1e-5)
        if "covariance" in posterior:
            close(posterior["covariance"], second - np.outer(mean, mean), 0, 1e-5)


@pytest.mark.parametrize(
    "model",
    [
        partial(models.components, rows=40, columns=6, size=4),
        partial(models.mixture, rows=120),
        partial(models.state_space, rows=40, sensors=4, size=3),
        partial(models.hidden_markov, rows=120),
    ],
    ids=["components", "mixture", "state space", "hidden Markov"],
)
def test_the_default_start_does_as_well_as_bayespy_with_a_chosen_one(random, model):
    own = model(random)
    got = fit(**own.request)
    assert got["converged"]
    assert got["iterations"] < 60
    assert got["cost"] < own.peer_fit(1e-4, 60)[1] + 0.01


def test_a_mixture_keeps_the_components_that_it_needs_and_one_seed_gives_one_answer(random):
    request = models.mixture(random, 300).request
    got, again = fit(**request), fit(**request | {"nodes": dict(reversed(request["nodes"].items()))})
    assert np.count_nonzero(got["nodes"]["pi"]["mean"] > 0.01) == 3
    assert got["cost"] == again["cost"]


def test_lines_that_cross_are_told_apart(random):
    x = random.uniform(-1, 1, 300)
    nodes = {"x": node("input", "row"), "slope": gaussian("class", precision=0.01), "tau": gamma()}
    nodes |= {
        "pi": node("dirichlet", "", "class", concentration=1),
        "z": node("categorical", "row", "class", probabilities=term("pi")),
    }
    nodes["y"] = gaussian("row", None, [term("x", "slope", select="z")], "tau")
    y = x * random.choice([-2, 0.5, 3], 300) + 0.1 * random.normal(size=300)
    got = fit(plates={"row": 300, "class": 3}, nodes=nodes, data={"x": x, "y": y})
    close(np.sort(got["nodes"]["slope"]["mean"]), [-2, 0.5, 3], 0, 0.06)


def test_a_few_labels_name_the_classes(random):
    request, truth = models.mixture(random, 150, 3).request, np.arange(150) % 3
    request["data"] = {
        "y": 6 * np.eye(3)[truth, 1:] + random.normal(size=(150, 2)),
        "z": np.where(np.arange(150) < 2, truth, np.nan),
    }
    got = fit(**request)["nodes"]["z"]["mean"]
    close(got[:2], np.eye(3)[:2])
    assert np.mean(got.argmax(axis=1) == truth) > 0.97


def test_a_chain_with_known_parameters_is_exact_and_forecasts(random):
    nodes = {"A": node("input", "dim from"), "before": delay("x", over="from", starts=[0, 5])}
    nodes["x"] = gaussian(
        "row series", "dim", [term("A", "before", sum_over="from")], 2.0, first={"precision": {"constant": 0.1}}
    )
    nodes["y"] = gaussian("row series", None, [term("x", sum_over="dim")], 4.0)
    y = np.where(np.isin(np.arange(9), [2, 7, 8])[:, None], np.nan, random.normal(size=(9, 2)))
    request = {
        "plates": {"row": 9, "series": 2, "dim": 2, "from": 2},
        "nodes": nodes,
        "data": {"A": np.array([[0.9, 0.3], [-0.2, 0.5]]), "y": y},
    }
    (cost, moments), got = graphs.exact_posterior(request), fit(**request)
    close(got["cost"], cost)
    for name, (mean, variance) in moments.items():
        close(got["nodes"][name]["mean"], mean, 1e-8, 1e-9)
        close(got["nodes"][name]["variance"], variance, 1e-8, 1e-9)


def test_a_hidden_markov_chain_with_known_parameters_is_the_sum_over_its_paths(random):
    nodes = {"A": node("input", "from class"), "pi": node("input", "class"), "B": node("input", "class word")}
    nodes["before"] = delay("z", over="from", starts=[0, 4])
    nodes["z"] = node(
        "categorical", "row", "class", probabilities=term("A", select="before"), first={"probabilities": term("pi")}
    )
    nodes["y"] = node("categorical", "row", "word", probabilities=term("B", select="z"))
    a, pi, b, y = (
        np.array([[0.7, 0.3], [0, 1]]),
        np.array([0.6, 0.4]),
        random.dirichlet([1] * 3, 2),
        np.array([0, 2, 1, 1, 0, np.nan, 2]),
    )
    got = fit(plates={"row": 7, "class": 2, "from": 2, "word": 3}, nodes=nodes, data={"A": a, "pi": pi, "B": b, "y": y})
    paths = np.array(list(product([0, 1], repeat=7)))
    moves = np.where(np.isin(np.arange(7), [0, 4]), pi[paths], a[np.roll(paths, 1, axis=1), paths])
    chances = (moves * np.where(np.isnan(y), 1, b[paths, np.nan_to_num(y).astype(int)])).prod(axis=1)
    close(got["cost"], -np.log(chances.sum()))
    close(got["nodes"]["z"]["mean"][:, 1], chances @ paths / chances.sum())
    close(got["nodes"]["y"]["mean"][4:6], [[1, 0, 0], got["nodes"]["z"]["mean"][5] @ b])


def test_the_noise_follows_its_inputs_in_any_units(random):
    z = random.uniform(-1, 1, 2000)
    nodes = {"z": node("input", "row"), "slope": gaussian(precision=0.01), "level": gaussian(precision=1e-4)}
    nodes["y"] = gaussian("row", log_precision=[term("z", "slope"), term("level")])
    for unit in (1e-8, 1, 1e8):
        got = fit(plates={"row": 2000}, nodes=nodes, data={"z": z, "y": unit * np.exp(z) * random.normal(size=2000)})
        close([got["nodes"][name]["mean"] for name in ("slope", "level")], [-2, -2 * np.log(unit)], 0, 0.15)


def test_a_planted_variance_source_is_recovered(random):
    source = 2 * np.sin(np.arange(300) / 15)
    signals = random.normal(size=(300, 2)) * np.exp(-0.5 * np.outer(source, [1, -1]))
    y = signals @ random.normal(size=(2, 4)) + 0.05 * random.normal(size=(300, 4))
    nodes = {
        name: gaussian(plates, precision=0.04)
        for name, plates in {"a": "", "b": "source", "level": "source", "noise": ""}.items()
    }
    nodes |= {"before": delay("r"), "B": gaussian("source"), "A": gaussian("sensor", "source")}
    nodes["r"] = gaussian(
        "row", None, [term("before")], log_precision=[term("a")], first={"precision": {"constant": 1}}
    )
    nodes["u"] = gaussian("row source", None, [term("B", "r"), term("level")], log_precision=[term("b")])
    nodes["s"] = gaussian("row", "source", log_precision=[term("u")])
    nodes["y"] = gaussian("row sensor", None, [term("A", "s", sum_over="source")], log_precision=[term("noise")])
    got = fit(plates={"row": 300, "source": 2, "sensor": 4}, nodes=nodes, data={"y": y}, tolerance=1e-4)
    assert abs(np.corrcoef(got["nodes"]["r"]["mean"], source)[0, 1]) > 0.9


def test_data_far_from_the_origin_keeps_its_digits(random):
    request = models.sample(random, 50).request
    request["nodes"]["mu"]["precision"]["constant"], near = 1e-30, 1e-3 * request["data"]["y"]
    request["nodes"]["Lambda"]["inverse_scale"] = 1e-8
    here, there = (fit(**request | {"data": {"y": near + shift}})["nodes"]["Lambda"]["mean"] for shift in (0, 6.4e6))
    close(there, here, 1e-5)


def test_a_null_under_a_mixture_has_the_mixtures_moments(random):
    request = models.mixture(random, 200, 3).request
    request["data"]["y"][0], request["data"]["y"][1, 0] = np.nan, np.nan
    got = fit(**request, posteriors=["y", "mu", "Lambda", "pi"])["nodes"]
    shares, mu, wishart = got["z"]["mean"][0], got["mu"]["posterior"], got["Lambda"]["posterior"]
    close(shares, special.softmax(special.digamma(got["pi"]["posterior"]["concentration"])), 1e-3)
    apart = mu["mean"] - shares @ mu["mean"]
    own = (
        wishart["inverse_scale"] / (wishart["dof"] - 3)[:, None, None]
        + mu["covariance"]
        + apart[:, None] * apart[..., None]
    )
    close(got["y"]["mean"][0], shares @ mu["mean"])
    close(got["y"]["posterior"]["covariance"][0], np.tensordot(shares, own, 1))
    close(got["y"]["variance"], got["y"]["posterior"]["covariance"].diagonal(0, 1, 2))
    assert (got["y"]["variance"][:3] > 0).tolist() == [[True, True], [True, False], [False, False]]
    close(got["y"]["mean"][2:], request["data"]["y"][2:])


def test_a_selector_may_itself_be_picked_by_a_group(random):
    group, kind = np.arange(120) % 12, np.arange(12) % 2
    nodes = {"group": node("categorical", "row", "school"), "pi": node("dirichlet", "", "class", concentration=1)}
    nodes |= {
        "z": node("categorical", "school", "class", probabilities=term("pi")),
        "mu": gaussian("class", precision=0.01),
    }
    nodes["y"] = gaussian("row", None, [term("mu", select=["z", "group"])])
    data = {"group": 1.0 * group, "y": 3 * kind[group] + random.normal(size=120)}
    got = fit(plates={"row": 120, "school": 12, "class": 2}, nodes=nodes, data=data)["nodes"]
    close(got["z"]["mean"] @ got["mu"]["mean"], 3 * kind, 0, 0.4)


def test_partly_seen_rows_of_a_mixture_go_to_their_own_cluster(random):
    request, truth = models.mixture(random, 300, 3).request, np.arange(300) % 3
    whole = np.array([[0, 0], [10, 10], [20, 0]])[truth] + random.normal(size=(300, 2))
    request["data"] = {"y": np.where(np.arange(300)[:, None] < [0, 75], np.nan, whole)}
    got = fit(**request)
    new = fit(**request, fixed=got["state"])
    for each in (got, new):
        assert np.std(each["nodes"]["y"]["mean"][:75, 1] - whole[:75, 1]) < 1.15


def test_a_spike_and_slab_finds_its_weights(random):
    x, truth = random.normal(size=(100, 8)), np.array([3, -2, 1, 0, 0, 0, 0, 0])
    nodes = {"x": node("input", "row feature"), "sharpness": node("input", "class"), "tau": gamma()}
    nodes |= {
        "pi": node("dirichlet", "", "class", concentration=1),
        "z": node("categorical", "feature", "class", probabilities=term("pi")),
    }
    nodes["w"] = gaussian("feature", precision=term("sharpness", select="z"))
    nodes["y"] = gaussian("row", None, [term("x", "w", sum_over="feature")], "tau")
    data = {"x": x, "sharpness": [1e4, 0.1], "y": x @ truth + 0.5 * random.normal(size=100)}
    got = fit(plates={"row": 100, "feature": 8, "class": 2}, nodes=nodes, data=data)["nodes"]
    close(got["w"]["mean"], truth, 0, 0.15)
    assert (got["z"]["mean"][:3, 1] > 0.99).all()


def test_one_sensor_shows_a_cycle(random):
    request = models.state_space(random, 200, 1, 2).request
    request["data"] = {"y": 2 * np.sin(0.3 * np.arange(200))[:, None] + 0.3 * random.normal(size=(200, 1))}
    turns = np.linalg.eigvals(fit(**request, restarts=1, tolerance=1e-4)["nodes"]["A"]["mean"])
    close(np.abs(np.angle(turns)), [0.3, 0.3], 0, 0.02)


def test_a_null_in_an_autoregression_leaves_its_parameters_joint(random):
    nodes = {"a": gaussian(precision=1e-4), "c": gaussian(precision=1e-8), "tau": gamma(), "before": delay("y")}
    nodes["y"] = gaussian("row", None, [term("a", "before"), term("c")], "tau", first={"precision": {"constant": 1e-8}})
    y = 500 + random.normal(size=100)
    whole, longer = (
        fit(plates={"row": len(each)}, nodes=nodes, data={"y": each}) for each in (y, np.append(y, np.nan))
    )
    close(longer["nodes"]["a"]["variance"], whole["nodes"]["a"]["variance"], 0.1)


def test_a_group_with_no_rows_under_a_vague_log_precision_has_an_infinite_variance(random):
    nodes = {"g": node("categorical", "row", "group"), "v": gaussian("group", precision=1e-6)}
    nodes["y"] = gaussian("row", log_precision=[term("v", select="g")])
    got = fit(plates={"row": 4, "group": 2}, nodes=nodes, data={"g": [0, 0, 0, 1], "y": [1, -2, 0.5, None]})
    assert got["nodes"]["y"]["variance"].tolist() == [0, 0, 0, np.inf]
