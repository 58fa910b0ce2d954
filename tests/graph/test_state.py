"""A fit's state, sent back to predict new rows or to resume."""

import copy

import numpy as np
import pytest

from benchmarks import graph_models as models
from tests.support import graphs
from tests.support.gaussians import close, refused
from tests.support.graphs import gaussian, node, term

pytestmark = pytest.mark.whole_blocks


def crossed(random, rows, has_row_node):
    nodes = {"x": node("input", "row feature"), "beta": gaussian("", "feature", precision=0.01)}
    nodes |= {"user": node("categorical", "row", "users"), "item": node("categorical", "row", "items")}
    nodes |= {"centre": gaussian(), "u": gaussian("users", None, [term("centre")]), "v": gaussian("items")}
    mean = [term("x", "beta", sum_over="feature"), term("u", select="user"), term("v", select="item")]
    nodes |= {"true": gaussian("row", None, mean, 2.0)} if has_row_node else {}
    nodes["y"] = gaussian("row", None, [term("true")] if has_row_node else mean, 3.0)
    data = {"x": np.c_[np.ones(rows), random.normal(size=rows)], "y": random.normal(size=rows)}
    data |= {"user": 1.0 * random.integers(0, 5, rows), "item": 1.0 * random.integers(0, 3, rows)}
    return {"plates": {"row": rows, "feature": 2, "users": 5, "items": 3}, "nodes": nodes, "data": data}


def with_rows(request, rows):
    data = {name: values[rows] for name, values in request["data"].items()}
    return request | {"plates": request["plates"] | {"row": len(data["y"])}, "data": data}


@pytest.mark.parametrize("coupling", ["joint", "factorised"])
@pytest.mark.parametrize("has_row_node", [False, True])
def test_new_rows_get_the_exact_predictions(post, random, has_row_node, coupling):
    whole = crossed(random, 14, has_row_node)
    whole["data"]["y"][12:] = np.nan
    state = post("graph/fit", **with_rows(whole, slice(12)))["state"]
    assert (state["kind"], state["rows"], set(state["nodes"])) == ("graph", "row", {"beta", "centre", "u", "v"})
    got = post("graph/fit", **with_rows(whole, slice(12, 14)), fixed=state, coupling=coupling)
    mean, variance = graphs.exact_posterior(whole)[1]["y"]
    close(got["nodes"]["y"]["mean"], mean[12:], 1e-7, 1e-8)
    if coupling == "joint" or not has_row_node:
        close(got["nodes"]["y"]["variance"], variance[12:], 1e-7)
        close(got["cost"], 0, 0, 1e-8)
    assert got["nodes"]["u"]["cost"] == 0
    again = post("graph/fit", **with_rows(whole, slice(12, 14)), fixed=got["state"], coupling=coupling)
    close(again["nodes"]["y"]["variance"], got["nodes"]["y"]["variance"])


@pytest.mark.parametrize("model", [models.components, models.mixture, models.state_space, models.hidden_markov])
def test_a_state_resumes_its_fit_and_scores_its_own_rows(post, random, model):
    request = model(random, 40, size=3).request
    first = post("graph/fit", **request, restarts=1)
    resumed = post("graph/fit", **request, start=first["state"], max_iterations=2)
    assert abs(resumed["cost"] - first["cost"]) < 0.01
    scored = post("graph/fit", **request, fixed=first["state"])
    local = [name for name in first["nodes"] if name not in first["state"]["nodes"]]
    close(scored["cost"], sum(first["nodes"][name]["cost"] for name in local), 0, 0.02)
    for name, own in first["state"]["nodes"].items():
        close(scored["nodes"][name]["mean"], first["nodes"][name]["mean"])
        assert scored["state"]["nodes"][name].keys() == own.keys()


def test_one_new_row_of_many_columns_is_still_a_row(post, random):
    request = models.components(random, 40, 6, 3).request
    first = post("graph/fit", **request)
    got = post("graph/fit", **with_rows(request, slice(1)), fixed=first["state"])
    close(got["nodes"]["y"]["mean"], first["nodes"]["y"]["mean"][:1], 0, 0.01)
    assert got["state"]["nodes"].keys() == first["state"]["nodes"].keys()


@pytest.mark.parametrize(
    ("path", "value", "code"),
    [
        (("nodes", "beta", "mean"), [1, 2, 3], "shape_mismatch"),
        (("nodes", "tau", "rate"), -1, "out_of_range"),
        (("nodes", "y"), {"mean": 1}, "invalid_request"),
        (("nodes", "tau"), {"mean": 1}, "shape_mismatch"),
        (("sources", "0", "loadings", "tau"), [1], "shape_mismatch"),
    ],
)
def test_a_changed_state_is_refused(post, random, path, value, code):
    request = crossed(random, 8, False)
    request["nodes"] |= {"tau": graphs.gamma(), "y": request["nodes"]["y"] | {"precision": term("tau")}}
    part = state = copy.copy(post("graph/fit", **request, max_iterations=1)["state"])
    for step in path[:-1]:
        part = part[step]
    part[path[-1]] = value
    with refused(code, "/fixed/" + "/".join(path), "as a fit"):
        post("graph/fit", **request, fixed=state)


def test_a_state_goes_through_the_client_and_json_whatever_the_names(api, http):
    nodes = {
        "data": gaussian("", "data"),
        "errors": graphs.gamma(),
        "failed": gaussian("", "data", [term("data")], "errors"),
    }
    request = {"plates": {"data": 2}, "nodes": nodes, "data": {"failed": [1.0, 3.0]}}
    packed, plain = api("graph/fit", **request)["state"], http.post("/v1/graph/fit", json=request).json()["state"]
    new = request | {"data": {"failed": [None, 2.0]}}
    got = http.post("/v1/graph/fit", json=new | {"fixed": plain}).json()["nodes"]["failed"]
    close(api("graph/fit", **new, fixed=packed)["nodes"]["failed"]["mean"], got["mean"])
    close(got["mean"], [plain["nodes"]["data"]["mean"][0], 2])


def test_a_node_that_is_deleted_from_the_state_is_fitted_afresh(post, random):
    request = crossed(random, 12, False)
    state = post("graph/fit", **request)["state"]
    del state["nodes"]["v"]
    got = post("graph/fit", **request | {"plates": request["plates"] | {"items": 4}}, fixed=state)["nodes"]
    close([got["v"]["mean"][3], got["v"]["variance"][3]], [0, 1])
