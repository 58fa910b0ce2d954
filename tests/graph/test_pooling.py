"""Many rows with nothing latent along them are fitted as a few weighted ones, and give the same answers."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

from benchmarks import graph_models as models
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.models.graph import pooling
from tests.support.calls import call
from tests.support.gaussians import close
from tests.support.graphs import gamma, gaussian, node, term

ROWS = 2100
fit = partial(call, NumpyEngine(), "graph/fit")
pytestmark = pytest.mark.whole_blocks


@pytest.fixture
def pooled(monkeypatch):
    """The sigma points of each factor that was tried, or None."""
    found, whole = [], pooling._sigma_points
    monkeypatch.setattr(pooling, "_sigma_points", lambda *arguments: found.append(whole(*arguments)) or found[-1])
    return found


def crossed_slopes(random, rows):
    """Two indices, a noise for each group, an empty group, a constant column, inputs on their side, and nulls."""
    nodes = {"x": node("input", "feature row"), "offset": node("input", "row"), "tau": gamma("users")}
    nodes |= {"user": node("categorical", "row", "users"), "item": node("categorical", "row", "items")}
    nodes |= {"slope": gaussian("users", "feature"), "v": gaussian("items")}
    mean = [term("x", "slope", select="user", sum_over="feature"), term("v", select="item"), term("offset")]
    nodes["y"] = gaussian("row", None, mean, term("tau", select="user"))
    data = {"x": np.array([np.ones(rows), random.normal(size=rows)]), "offset": random.normal(size=rows)}
    data |= {"user": 1.0 * random.integers(0, 3, rows), "item": 1.0 * random.integers(0, 5, rows)}
    data["y"] = np.where(np.arange(rows) % 7, data["user"] * data["x"][1] + random.normal(size=rows), np.nan)
    return models.Model(
        {"plates": {"row": rows, "feature": 2, "users": 4, "items": 5}, "nodes": nodes, "data": data}, 0
    )


@pytest.mark.parametrize(
    "model", [models.sample, models.regression, partial(models.random_effects, groups=9), crossed_slopes]
)
def test_pooled_rows_give_the_fit_of_the_rows_themselves(post, random, monkeypatch, pooled, model):
    request = model(random, ROWS).request | {"tolerance": 1e-14, "max_iterations": 40}
    got = post("graph/fit", **request)
    monkeypatch.setattr(pooling, "FEWEST_ROWS", np.inf)
    expected = fit(**request)
    assert [len(each) < ROWS / 4 for each in pooled] == [True]
    close(got["cost"], expected["cost"], 1e-12)
    for name, own in expected["nodes"].items():
        for field in own.keys() - {"posterior"}:
            close(got["nodes"][name][field], own[field], 1e-4, 1e-5)


def test_many_new_rows_are_predicted_as_a_few_are(random):
    request = models.regression(random, ROWS).request
    new = request | {"fixed": fit(**request)["state"], "data": request["data"] | {"y": np.full(ROWS, np.nan)}}
    few = new | {"plates": new["plates"] | {"row": 3}, "data": {name: each[:3] for name, each in new["data"].items()}}
    got, expected = fit(**new), fit(**few)
    close(got["cost"], 0, 0, 1e-12)
    for field in ("mean", "variance"):
        close(got["nodes"]["y"][field][:3], expected["nodes"]["y"][field])


def line(x, y, noise):
    nodes = {"x": node("input", "row"), "w": gaussian(precision=1e-2), "b": gaussian(precision=1e-20)}
    nodes["y"] = gaussian("row", None, [term("x", "w"), term("b")], noise**-2)
    return {"plates": {"row": len(x)}, "nodes": nodes, "data": {"x": x, "y": y}}


def evidence_of_line(x, y, noise):
    """Minus its log, as the joint density at the posterior's mean over the posterior's own."""
    design, prior, centre = np.c_[x, np.ones(len(x))], np.array([1e-2, 1e-20]), np.round(y.mean())
    precision = design.T @ design / noise**2 + np.diag(prior)
    w, b = np.linalg.solve(precision, design.T @ (y - centre) / noise**2)
    joint = (
        stats.norm.logpdf(y - centre, w * x + b, noise).sum() + stats.norm.logpdf([w, b + centre], 0, prior**-0.5).sum()
    )
    return 0.5 * np.linalg.slogdet(precision / (2 * np.pi))[1] - joint


@pytest.mark.parametrize(("slope", "level", "noise"), [(2, 5, 1.0), (2, 5, 1e-7), (0, 6.4e6, 1e-3)])
def test_the_evidence_is_exact_and_needs_the_bound_on_rounding(random, monkeypatch, pooled, slope, level, noise):
    x = random.normal(size=ROWS)
    data = x, slope * x + level + noise * random.normal(size=ROWS), noise
    close(fit(**line(*data))["cost"], evidence_of_line(*data), 0, 2e-6)
    assert (pooled[0] is not None) == (noise == 1)
    if noise != 1:
        monkeypatch.setattr(pooling, "MOST_MAGNIFICATION", np.inf)
        assert abs(fit(**line(*data))["cost"] - evidence_of_line(*data)) > 2e-5
