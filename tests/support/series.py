"""Requests for the series routes, and their answers from the joint Gaussian of all states and readings."""

import mpmath
import numpy as np

EVERYTHING = ["log_likelihood", "mean", "variance", "covariance", "next", "forecast", "predicted"]
EVERYTHING += ["log_tail_probability", "rejected"]
LEVEL = {"transition": [[1.0]], "transition_noise": [[0.5]], "observation": [[1.0]], "observation_variance": [2.0]}
TREND = {
    "transition": np.array([[1.0, 1.0], [0.0, 1.0]]),
    "transition_noise": np.array([[1 / 3, 0.5], [0.5, 1.0]]),
    "observation": np.array([[1.0, 0.0]]),
    "observation_variance": np.array([1.0]),
}
# A flat prior is this variance, and a variance that stays near it is undetermined.
VAST = 10**60


def leaves(value, path=""):
    if not isinstance(value, dict):
        return {path[1:]: np.array(value, float)}
    return {at: leaf for name, each in value.items() for at, leaf in leaves(each, f"{path}/{name}").items()}


def drawn(random, system, steps):
    def normal(covariance):
        values, vectors = np.linalg.eigh(covariance)
        return vectors @ (np.sqrt(np.where(values > 1e-12, values, 0)) * random.normal(size=len(values)))

    state, y = random.normal(size=len(system["observation"][0])), []
    noise = system["observation_noise"] if "observation_noise" in system else np.diag(system["observation_variance"])
    for _ in range(steps):
        y.append(system["observation"] @ state + normal(noise))
        state = system["transition"] @ state + normal(system["transition_noise"])
    return np.array(y)


def random_request(random, steps=6, varies=True):
    """With gaps, and any of: a diffuse or singular start, singular noises, and fields that vary."""
    states, readings, horizon = (int(each) for each in random.integers([1, 1, 0], [5, 4, 3]))

    def covariance(size, rank):
        root = random.integers(-8, 9, (size, rank)) / 8 + 1.25 * np.eye(size, rank)[random.permutation(size)]
        return root @ root.T

    # One reading may be exact, if the state has noise enough that it never just repeats another.
    rank = random.integers(states + 1)
    exact = int(rank == states and random.uniform() < 0.7)
    makers = {
        "transition": lambda: np.linalg.qr(random.normal(size=(states, states)))[0] * random.uniform(0.7, 1.2, states),
        "transition_noise": lambda: covariance(states, rank) + exact * np.eye(states),
        "transition_offset": lambda: random.normal(size=states),
        "observation": lambda: random.normal(size=(readings, states)),
        "observation_offset": lambda: random.normal(size=readings),
    }
    if random.uniform() < 0.5:
        makers["observation_noise"] = lambda: covariance(readings, readings - exact) + (1 - exact) * np.eye(readings)
    else:
        makers["observation_variance"] = lambda: random.uniform(0.5, 2, readings) * (np.arange(readings) >= exact)
    varying = {
        name: np.array([make() for _ in range(steps + horizon)])
        for name, make in makers.items()
        if varies and random.uniform() < 0.3
    }
    system = {name: make() for name, make in makers.items() if name not in varying}
    y, start = random.normal(size=(steps, readings)), covariance(states, random.integers(exact, states + 1))
    y.flat[random.choice(y.size, (y.size - states) // 3, replace=False)] = np.nan
    initial = {"mean": random.normal(size=states), "covariance": start} if random.uniform() < 0.5 else None
    return {"y": y, "system": system, "varying": varying, "initial": initial, "horizon": horizon}


def _exact(values):
    return np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(values, float))


class Joint:
    """Each of its moments is a pair: means and covariances."""

    @mpmath.workdps(160)
    def __init__(self, request):
        y, varying, initial = np.asarray(request["y"], float), request.get("varying", {}), request.get("initial")
        (steps, readings), total = y.shape, len(y) + request.get("horizon", 0)

        def field(name, step, otherwise=0.0):
            return _exact(varying[name][step] if name in varying else request["system"].get(name, otherwise))

        states = field("observation", 0).shape[1]
        self.mean = _exact(initial["mean"] if initial else np.zeros(states))
        self.covariance = _exact(initial["covariance"]) if initial else _exact(np.eye(states)) * VAST
        xs, ys = [np.arange(states)], []
        for step in range(total):
            variances = np.eye(readings) * field("observation_variance", step)
            noise = field("observation_noise", step) + variances
            ys.append(self._append(xs[-1], field("observation", step), field("observation_offset", step), noise))
            moves = (field(name, step) for name in ("transition", "transition_offset", "transition_noise"))
            xs.append(self._append(xs[-1], *moves))

        log_likelihood = 0 if initial else states * mpmath.log(2 * mpmath.pi * VAST) / 2
        predicted, filtered = [], []
        for step in range(steps):
            predicted.append(self._moments(ys[step]))
            for index, value in zip(ys[step], y[step], strict=True):
                log_likelihood += 0 if np.isnan(value) else self._condition(index, mpmath.mpf(value))
            filtered.append(self._moments(xs[step]))

        def stacked(moments):
            return [np.array(each) for each in zip(*moments, strict=True)]

        self.log_likelihood, self.next = float(log_likelihood), self._moments(xs[steps])
        self.predicted, self.filtered = stacked(predicted), stacked(filtered)
        self.smoothed, self.forecast = stacked(map(self._moments, xs[:steps])), stacked(map(self._moments, ys[steps:]))
        self.cross_covariance = np.array([self.covariance[np.ix_(xs[t], xs[t - 1])] for t in range(1, steps)], float)

    def _append(self, parent, matrix, offset, noise):
        cross, first = matrix @ self.covariance[parent], len(self.mean)
        self.mean = np.concatenate([self.mean, matrix @ self.mean[parent] + offset])
        self.covariance = np.block([[self.covariance, cross.T], [cross, cross[:, parent] @ matrix.T + noise]])
        return np.arange(first, len(self.mean))

    def _condition(self, index, value):
        column, residual = self.covariance[index], value - self.mean[index]
        variance = column[index]
        self.mean = self.mean + column * (residual / variance)
        self.covariance = self.covariance - np.outer(column, column / variance)
        return -(mpmath.log(2 * mpmath.pi * variance) + residual**2 / variance) / 2

    def _moments(self, indices):
        mean, covariance = self.mean[indices].astype(float), self.covariance[np.ix_(indices, indices)].astype(float)
        unknown = np.where(np.diag(covariance) > 1e45, np.nan, 0.0)
        covariance = np.where(np.abs(covariance) < 1e-50, 0.0, covariance)
        return mean + unknown, covariance + unknown + unknown[:, None]
