"""A graph that cannot be fitted is refused before the first sweep, with its place and its rewrite."""

import copy
import random as choices
from functools import partial

import numpy as np
import pytest

from gaussnode.engines.cpu import NumpyEngine
from gaussnode.errors import Refusal
from tests.support.calls import call
from tests.support.gaussians import refused
from tests.support.graphs import RandomGraph, delay, gamma, gaussian, node, term

fit = partial(call, NumpyEngine(), "graph/fit")
PLATES = {"row": 3, "dim": 2, "other": 2}
FIRST = {"precision": {"constant": 1}}
A, CHAIN = gaussian(), {"before": delay("x"), "x": gaussian("row", None, [term("before")], first=FIRST)}
PI = node("dirichlet", "", "dim", concentration=1)
Z = node("categorical", "row", "dim", probabilities=term("pi"))


def y(*mean, **fields):
    return {"y": gaussian("row", None, mean, **fields)}


@pytest.mark.parametrize(
    ("nodes", "data", "pointer", "says"),
    [
        ({"mu": A, **y(term("mu_"))}, {}, "/y/mean/0/nodes/0", "Did you mean 'mu'"),
        ({"y": gaussian("rows")}, {}, "/y/plates/0", "Did you mean 'row'"),
        ({"y": gaussian("row") | {"means": []}}, {}, "/y/means", "Did you mean `mean`"),
        ({"y": {"type": "normal"}}, {}, "/y", "gaussian"),
        ({"y": node("gaussian", "row")}, {}, "/y", "exactly one"),
        (y(), {"why": 1}, "", "no node named 'why'"),
        ({"a": gaussian("dim"), **y(term("a"))}, {}, "/y/mean/0", "sum_over"),
        ({"a": A, **y(term("a", sum_over="dim"))}, {}, "/y/mean/0/sum_over", "Drop it"),
        (y(), {"y": [1, 2]}, "/y", "row = 3"),
        ({"a": A, **y()}, {}, "/a", "send nulls"),
        ({"x": node("input"), **y()}, {"x": 1}, "/x", "No observed node"),
        ({"x": node("input"), **y(term("x"))}, {}, "/x", "no data"),
        ({"a": gaussian(mean=[term("b")]), "b": gaussian(mean=[term("a")]), **y(term("a"))}, {}, "/a", "`delay`"),
        ({"a": A, **y(term("a", "a"))}, {}, "/y/mean/0/nodes", "second Gaussian"),
        ({"a": A, **y(term("a"), log_precision=[term("a")])}, {}, "/y/log_precision/0", "Gaussian between"),
        ({"a": A, "b": A, **y(log_precision=[term("a", "b")])}, {}, "/y/log_precision/0", "Gaussian between"),
        (CHAIN | y(log_precision=[term("x")]), {}, "/y/log_precision/0", "Gaussian between"),
        (CHAIN | y(term("x"), term("before")), {}, "/y/mean/1/nodes/0", "Only 'x'"),
        (CHAIN | y(term("x", sum_over="row")), {}, "/x", "one step"),
        (CHAIN | {"x": gaussian("row", None, [term("before")])} | y(term("x")), {}, "/x/first", "needs `first`"),
        (CHAIN | {"before": delay("x", starts=[1])} | y(term("x")), {}, "/before/starts", "0 among them"),
        ({"a": A, **y(precision="a")}, {}, "/y/precision/nodes/0", "`log_precision`"),
        ({"a": gamma(), **y(term("a"))}, {}, "/y/mean/0/nodes/0", "Use a Gaussian"),
        ({"a": gamma(), "b": gamma(), **y(precision=term("a", "b"))}, {}, "/y/precision/nodes/1", "at most one"),
        ({"a": node("wishart", "", "dim", dof=2, inverse_scale=1), **y(precision="a")}, {}, "/y/precision", "`over`"),
        ({"a": node("wishart", "", "dim", dof=1, inverse_scale=1), **y(precision="a")}, {}, "/a/dof", "above D − 1"),
        ({"x": node("input", "row"), **y(term("x"))}, {"x": [1, None, 2]}, "/x", "'x'[1] is null"),
        ({"x": node("input", "row"), **y(precision="x")}, {"x": [1, 0, 2]}, "/x", "above 0"),
        (
            {"g": node("categorical", "row", "dim"), "a": gaussian("dim"), **y(term("a", select="g"))},
            {"g": [0, None, 1]},
            "/g",
            "`probabilities`",
        ),
        (
            {"g": node("categorical", "row", "dim"), "a": gaussian("dim"), **y(term("a", select="g"))},
            {"g": [0, 2, 1]},
            "/g",
            "0 to 1",
        ),
        (
            {"pi": PI, "z": Z, "w": Z, "a": gaussian("dim"), **y(term("a", select="z"), term("a", select="w"))},
            {},
            "/y/mean/1/select",
            "one latent selector",
        ),
        ({"pi": node("input", "dim"), "y": Z}, {"pi": [0.5, 0.6], "y": [0, 0, 1]}, "/pi", "add up to 1"),
        ({"pi": node("input", "dim"), "y": Z}, {"pi": [1, 0], "y": [0, 0, 1]}, "/y", "probability is 0"),
    ],
)
def test_the_refusal_has_a_pointer_and_the_rewrite(nodes, data, pointer, says):
    with pytest.raises(Refusal) as caught:
        fit(plates=PLATES, nodes=nodes, data={"y": [1, 2, 3]} | data)
    assert (caught.value.pointer, says in str(caught.value)) == ("/nodes" + pointer, True), caught.value


def test_a_dense_remainder_past_the_limit_names_the_other_coupling_and_that_fits(random):
    nodes = {name: node("categorical", "row", f"{name}s") for name in ("user", "item")}
    nodes |= {"u": gaussian("users"), "v": gaussian("items"), **y(term("u", select="user"), term("v", select="item"))}
    data = {name: 1.0 * random.integers(0, 5000, 9000) for name in ("user", "item", "y")}
    request = {"plates": {"row": 9000, "users": 6000, "items": 5000}, "nodes": nodes, "data": data}
    with refused("too_large", says='"factorised"'):
        fit(**request)
    assert fit(**request, coupling="factorised")["converged"]


@pytest.mark.parametrize("nodes", [CHAIN | {"y": gaussian()}, {f"n{at}": A for at in range(101)}])
def test_a_vast_graph_is_refused_with_nothing_built(nodes):
    nodes = nodes | {"g": node("categorical", "", "row"), "y": gaussian(mean=[term("x", select="g")])}
    with refused("too_large"):
        fit(plates={"row": 2**31 - 1}, nodes=nodes, data={"y": 1, "g": 0})


def places(value):
    if isinstance(value, dict | list):
        for step, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, step
            yield from places(each)


@pytest.mark.parametrize("seed", range(6))
def test_a_graph_with_any_part_changed_is_fitted_or_refused(seed):
    graph, pick = RandomGraph(400 + seed, chains=True, nulls=seed % 2), choices.Random(seed).choice
    for _ in range(60):
        request = copy.deepcopy(graph.request())
        holder, step = pick(list(places(request["nodes"])))
        own = holder[step]
        if isinstance(own, str):
            holder[step] = pick(list(graph.nodes if own in graph.nodes else graph.plates))
        elif isinstance(own, list) and not any(isinstance(each, dict | int) for each in own):
            own.append(pick(list(graph.plates if step in ("plates", "sum_over") else graph.nodes)))
        elif isinstance(own, float):
            holder[step] = pick([0, -1, 1e-90, 1e90])
        else:
            del holder[step]
        try:
            got = fit(**request, max_iterations=2, restarts=1)
        except Refusal:
            continue
        assert np.isfinite(got["cost"])
