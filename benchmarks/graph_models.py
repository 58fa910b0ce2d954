"""Models as graph requests, each beside the same model in BayesPy, on fresh data of any length."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from bayespy import nodes as theirs
from bayespy.inference import VB
from bayespy.inference.vmp import transformations as turns

from tests.support.graphs import delay, gamma, gaussian, node, term


class Model(NamedTuple):
    request: dict
    peer: Callable[[], VB]
    """Builds BayesPy's inference, started and ordered as its own examples are."""

    def peer_fit(self, tolerance=1e-6, most=5000):
        """Until a sweep gains less than `tolerance` a row, as here. It gives the inference, and its cost."""
        rows, cost = self.request["plates"]["row"], np.inf
        with warnings.catch_warnings(action="ignore"):
            inference = self.peer()
            for _ in range(most):
                inference.update(repeat=1, verbose=False)
                if cost - (cost := -inference.L[inference.iter - 1]) < tolerance * rows:
                    break
        return inference, cost


def _with_nulls(random, y, share):
    return np.where(random.random(y.shape) < share, np.nan, y)


def _observe(node, y):
    node.observe(np.nan_to_num(y), mask=~np.isnan(y))
    return node


def _wishart(plates=""):
    return node("wishart", plates, "dim", dof=3, inverse_scale=0.5)


def sample(random, rows):
    y = random.normal(size=(rows, 2)) @ [[1, 0.5], [0, 2]] + [3, 70]
    nodes = {
        "mu": gaussian("", "dim", precision=1e-6),
        "Lambda": _wishart(),
        "y": gaussian("row", "dim", [term("mu")], "Lambda"),
    }

    def peer():
        mu, precision = theirs.Gaussian(np.zeros(2), 1e-6 * np.eye(2), name="mu"), theirs.Wishart(3, 0.5 * np.eye(2))
        (own := theirs.Gaussian(mu, precision, plates=(rows,))).observe(y)
        return VB(own, mu, precision)

    return Model({"plates": {"row": rows, "dim": 2}, "nodes": nodes, "data": {"y": y}}, peer)


def regression(random, rows, size=10):
    x = random.normal(size=(rows, size)) + random.normal(size=(rows, 1))
    y = 5 + x @ (random.normal(size=size) * (np.arange(size) % 2)) + 2 * random.normal(size=rows)
    nodes = {
        "x": node("input", "row feature"),
        "alpha": gamma("feature"),
        "w": gaussian("", "feature", precision="alpha"),
    }
    nodes |= {"b": gaussian(precision=1e-6), "tau": gamma()}
    nodes["y"] = gaussian("row", None, [term("x", "w", sum_over="feature"), term("b")], "tau")

    def peer():
        alpha, tau = theirs.Gamma(1e-3, 1e-3, plates=(size,)), theirs.Gamma(1e-3, 1e-3)
        w, b = theirs.GaussianARD(0, alpha, shape=(size,), name="w"), theirs.GaussianARD(0, 1e-6, name="b")
        return VB(_observe(theirs.GaussianARD(theirs.Add(theirs.Dot(w, x), b), tau), y), b, w, alpha, tau)

    return Model({"plates": {"row": rows, "feature": size}, "nodes": nodes, "data": {"x": x, "y": y}}, peer)


def components(random, rows, columns=12, size=6):
    y = random.normal(size=(rows, 3)) @ random.normal(size=(3, columns)) + random.normal(size=columns)
    y = _with_nulls(random, y + 0.3 * random.normal(size=y.shape), 0.2)
    nodes = {
        "x": gaussian("row", "factor"),
        "alpha": gamma("factor"),
        "w": gaussian("column", "factor", precision="alpha"),
    }
    nodes |= {"mu": gaussian("column", precision=1e-3), "tau": gamma()}
    nodes["y"] = gaussian("row column", None, [term("w", "x", sum_over="factor"), term("mu")], "tau")

    def peer():
        alpha, tau = theirs.Gamma(1e-3, 1e-3, plates=(size,)), theirs.Gamma(1e-3, 1e-3)
        x, w = (theirs.GaussianARD(0, a, shape=(size,), plates=b) for a, b in ((1, (rows, 1)), (alpha, (1, columns))))
        mu = theirs.GaussianARD(0, 1e-3, plates=(1, columns))
        w.initialize_from_value(np.random.default_rng(0).normal(size=(1, columns, size)))
        # From 0, the factors would take up the columns' means, and need hundreds of sweeps to give them back.
        mu.initialize_from_value(np.nanmean(y, axis=0, keepdims=True))
        inference = VB(_observe(theirs.GaussianARD(theirs.Add(theirs.Dot(x, w), mu), tau), y), x, w, mu, alpha, tau)
        rotation = turns.RotationOptimizer(turns.RotateGaussianARD(x), turns.RotateGaussianARD(w, alpha), size)
        inference.set_callback(rotation.rotate)
        return inference

    return Model({"plates": {"row": rows, "column": columns, "factor": size}, "nodes": nodes, "data": {"y": y}}, peer)


def _emissions(y, z, size):
    mu = theirs.Gaussian(np.zeros(2), 0.01 * np.eye(2), plates=(size,))
    precision = theirs.Wishart(3, 0.5 * np.eye(2), plates=(size,))
    (own := theirs.Mixture(z, theirs.Gaussian, mu, precision)).observe(y)
    mu.initialize_from_value(y[np.random.default_rng(0).choice(len(y), size, replace=False)])
    return own, mu, precision


def _emission_nodes():
    y = gaussian("row", "dim", [term("mu", select="z")], term("Lambda", select="z"))
    return {"mu": gaussian("class", "dim", precision=0.01), "Lambda": _wishart("class"), "y": y}


def mixture(random, rows, size=6):
    y = np.array([[0, 0], [4, 1], [1, 5]])[random.integers(0, 3, rows)] + random.normal(size=(rows, 2))
    nodes = {"pi": node("dirichlet", "", "class", concentration=0.01), **_emission_nodes()}
    nodes["z"] = node("categorical", "row", "class", probabilities=term("pi"))

    def peer():
        z = theirs.Categorical(pi := theirs.Dirichlet(np.full(size, 0.01)), plates=(rows,))
        own, *parameters = _emissions(y, z, size)
        return VB(own, z, *parameters, pi)

    return Model({"plates": {"row": rows, "dim": 2, "class": size}, "nodes": nodes, "data": {"y": y}}, peer)


def random_effects(random, rows, groups=85):
    x, group = np.c_[np.ones(rows), random.normal(size=(rows, 2))], (groups * random.random(rows) ** 2).astype(int)
    y = x @ [1.5, -0.7, 0.4] + 0.3 * random.normal(size=groups)[group] + 0.7 * random.normal(size=rows)
    nodes = {"x": node("input", "row feature"), "group": node("categorical", "row", "county"), "tau": gamma()}
    nodes |= {
        "beta": gaussian("", "feature", precision=1e-6),
        "lambda": gamma(),
        "effect": gaussian("county", precision="lambda"),
    }
    nodes["y"] = gaussian("row", None, [term("x", "beta", sum_over="feature"), term("effect", select="group")], "tau")

    def peer():
        spread, tau = theirs.Gamma(1e-3, 1e-3), theirs.Gamma(1e-3, 1e-3)
        beta = theirs.GaussianARD(0, 1e-6, shape=(3,), name="beta")
        effect = theirs.GaussianARD(0, spread, plates=(groups,), name="effect")
        mean = theirs.Add(theirs.Dot(beta, x), theirs.Take(effect, group))
        return VB(_observe(theirs.GaussianARD(mean, tau), y), beta, effect, spread, tau)

    plates, data = {"row": rows, "feature": 3, "county": groups}, {"x": x, "group": 1.0 * group, "y": y}
    return Model({"plates": plates, "nodes": nodes, "data": data, "coupling": "factorised"}, peer)


def state_space(random, rows, sensors=8, size=5):
    states, turn = random.normal(size=(rows, 3)), np.array([[0.95, -0.28, 0], [0.28, 0.95, 0], [0, 0, 0.9]])
    for step in range(1, rows):
        states[step] += turn @ states[step - 1]
    y = _with_nulls(random, states @ random.normal(size=(3, sensors)) + 2 * random.normal(size=(rows, sensors)), 0.3)
    nodes = {
        "alpha": gamma("from"),
        "A": gaussian("state", "from", precision="alpha"),
        "before": delay("x", over="from"),
    }
    nodes["x"] = gaussian(
        "row", "state", [term("A", "before", sum_over="from")], first={"precision": {"constant": 1e-3}}
    )
    nodes |= {"gamma": gamma("state"), "C": gaussian("sensor", "state", precision="gamma"), "tau": gamma()}
    nodes["y"] = gaussian("row sensor", None, [term("C", "x", sum_over="state")], "tau")

    def peer():
        alpha, spread = (theirs.Gamma(1e-3, 1e-3, plates=(size,)) for _ in range(2))
        a = theirs.GaussianARD(0, alpha, shape=(size,), plates=(size,))
        x = theirs.GaussianMarkovChain(np.zeros(size), 1e-3 * np.eye(size), a, np.ones(size), n=rows)
        c, tau = theirs.GaussianARD(0, spread, shape=(size,), plates=(sensors, 1)), theirs.Gamma(1e-3, 1e-3)
        c.initialize_from_value(np.random.default_rng(0).normal(size=(sensors, 1, size)))
        inference = VB(_observe(theirs.GaussianARD(theirs.Dot(c, x), tau), y.T), x, c, spread, a, alpha, tau)
        chain = turns.RotateGaussianMarkovChain(x, turns.RotateGaussianARD(a, alpha))
        inference.set_callback(turns.RotationOptimizer(chain, turns.RotateGaussianARD(c, spread), size).rotate)
        return inference

    plates = {"row": rows, "sensor": sensors, "state": size, "from": size}
    return Model({"plates": plates, "nodes": nodes, "data": {"y": y}}, peer)


def hidden_markov(random, rows, size=3):
    states = np.cumsum(random.integers(1, 3, rows) * (random.random(rows) < 0.1)) % 3
    y = np.array([[0, 0], [3, 1], [1, 4]])[states] + random.normal(size=(rows, 2))
    nodes = {
        "pi": node("dirichlet", "", "class", concentration=1),
        "A": node("dirichlet", "from", "class", concentration=1),
    }
    nodes |= {"before": delay("z", over="from"), **_emission_nodes()}
    nodes["z"] = node(
        "categorical", "row", "class", probabilities=term("A", select="before"), first={"probabilities": term("pi")}
    )

    def peer():
        pi, a = theirs.Dirichlet(np.ones(size)), theirs.Dirichlet(np.ones((size, size)))
        own, *parameters = _emissions(y, z := theirs.CategoricalMarkovChain(pi, a, states=rows), size)
        return VB(own, z, *parameters, pi, a)

    return Model(
        {"plates": {"row": rows, "dim": 2, "class": size, "from": size}, "nodes": nodes, "data": {"y": y}}, peer
    )
