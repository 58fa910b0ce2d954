"""Whole series in one packed call, beside statsmodels and jitted dynamax in process."""

import statistics
from functools import partial

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import inference
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from benchmarks.cases import Case, Cases
from benchmarks.libraries import in_jax
from benchmarks.servers import JSON, PACKED, body_of, poster
from benchmarks.survey.series import LEARN, SAME, peer_variances, structural
from benchmarks.timing import elapsed, heading, milliseconds, repeated, require_same, row, verdict
from gaussnode.client import Client


def _statsmodels(y, system, **method):
    """It has no batch axis. Only the smoothed states and their covariances are asked for."""
    readings, states = system["observation"].shape
    model = KalmanSmoother(readings, states, states, **method)
    model.bind(y[0].copy())
    model["transition"], model["state_cov"] = system["transition"], system["transition_noise"]
    model["design"], model["obs_cov"] = system["observation"], np.diag(system["observation_variance"])
    model["selection"] = np.eye(states)
    model.initialize_known(np.zeros(states), np.eye(states))
    model.set_smoother_output(0, smoother_state=True, smoother_state_cov=True)

    def smooth(series):
        # The compiled model keeps the gaps of the data that it was made for.
        if len(y) > 1:
            model.bind(series)
            model._representations.clear(), model._statespaces.clear()
        return model.smooth().smoothed_state.T

    return lambda: [smooth(series) for series in y]


def _dynamax(y, system):
    """It has no gaps, so a missing reading becomes a reading of nothing."""
    states, has_gaps = len(system["transition"]), np.isnan(y).any()

    def smooth(transition, noise, observation, reading_noise, series):
        if has_gaps:
            observation = ~jax.numpy.isnan(series)[:, :, None] * observation
        start = jax.numpy.zeros(states), jax.numpy.eye(states)
        parameters = inference.make_lgssm_params(*start, transition, noise, observation, reading_noise)
        posterior = inference.lgssm_smoother(parameters, jax.numpy.nan_to_num(series))
        return posterior.smoothed_means, posterior.smoothed_covariances, posterior.marginal_loglik

    matrices = (
        *map(system.get, ("transition", "transition_noise", "observation")),
        np.diag(system["observation_variance"]),
    )
    if len(y) == 1:
        return in_jax(smooth, *matrices, y[0])
    return in_jax(jax.vmap(smooth, (None, None, None, None, 0)), *matrices, y)


class SeriesCases(Cases):
    def about(self, count):
        return self.between(0.9 * count, 1.1 * count)

    def dense(self, states, readings):
        rotation, (_, noise) = np.linalg.qr(self.normal(states, states))[0], self.gaussians((), states)
        fields = {"transition": 0.95 * rotation, "transition_noise": 0.1 * noise}
        return fields | {"observation": self.normal(readings, states), "observation_variance": self.positive(readings)}

    def drawn(self, system, count, steps):
        """Readings (count, steps, M). The noise of the transition may be one for each series."""
        values, vectors = np.linalg.eigh(system["transition_noise"])
        moves = np.matvec(vectors * np.sqrt(np.abs(values))[..., None, :], self.normal(steps, count, values.shape[-1]))
        moves[0] = self.normal(*moves[0].shape)
        for step in range(1, steps):
            moves[step] += moves[step - 1] @ system["transition"].T
        y = moves @ system["observation"].T
        return np.ascontiguousarray(
            (y + np.sqrt(system["observation_variance"]) * self.normal(*y.shape)).swapaxes(0, 1)
        )

    def smooth(self, system, count, steps, gaps, target):
        y, (readings, states) = self.drawn(system, count, steps), system["observation"].shape
        y[self.random.uniform(size=y.shape) < gaps] = np.nan
        methods = {"statsmodels": {}, "statsmodels, univariate": {"filter_univariate": True}}
        methods |= {"statsmodels, collapsed": {"filter_collapsed": True}} if readings > states else {}
        peers = {name: _statsmodels(y, system, **method) for name, method in methods.items()}
        request = {"y": y, "system": system, "initial": {"mean": np.zeros(states), "variance": np.ones(states)}}
        label = f"Smooth {count:,} × {steps:,} steps; D = {states}, M = {readings}" + f"; {gaps:.0%} gaps" * (gaps > 0)
        return Case("series/smooth", label, request, "mean", peers | {"dynamax": _dynamax(y, system)}, target)

    def fit(self, count, steps):
        truth = 10 ** self.random.uniform([-1, -2, -5, -3], [0, 0, -2, -1], (count, 4))
        y = self.drawn(structural(12, truth), count, steps)
        starts = {"statsmodels": {}, "statsmodels, exact diffuse": {"use_exact_diffuse": True}}

        def peer(**start):
            return np.array([peer_variances(series, 12, **start) for series in y])

        request = {"y": y, "system": structural(12, np.ones(4)), "learn": LEARN}
        peers = {name: partial(peer, **start) for name, start in starts.items()}
        return Case("series/fit", f"Fit {count} × {steps} months; trend and season", request, None, peers, 10.0)

    def plan(self):
        yield self.smooth(self.dense(4, 2), 1, self.about(100_000), 0.0, 2.0)
        yield self.smooth(self.dense(4, 2), self.about(2000), 200, 0.1, 2.0)
        yield self.smooth(structural(12, 0.1 * self.positive(4)), 1, self.about(2000), 0.0, 1.0)
        yield self.smooth(self.dense(30, 100), 1, self.about(1000), 0.0, 1.0)
        yield self.fit(100, self.about(180))


def _peer_time(client, case, result, name):
    """After a check of its answer. A fit is timed once, and its estimates are scored by our filter."""
    peer, found = case.peers[name], []
    taken = elapsed(lambda: found.append(peer()))
    if case.answer:
        # dynamax adds 1e-9 to a diagonal, so its answers are not the same to every digit.
        scale = np.abs(result[case.answer]).max()
        require_same(1 + result[case.answer] / scale, 1 + np.asarray(found[0]) / scale, f"{case.label} by {name}")
        return milliseconds(peer)
    theirs = client.post("series/filter", y=case.request["y"], system=structural(12, found[0]))
    lead = result["log_likelihood"] - theirs["log_likelihood"]
    case.label += f"; likelier than {name} in {(lead > SAME).sum()}, less likely in {(lead < -SAME).sum()}"
    return taken


def table(seed, server):
    heading("Whole series (ms)", "Work", "JSON", "packed", "client", "best peer", "its time", "×")
    with Client(server.url) as client:
        for case in SeriesCases(seed).plan():
            result, calls = client.post(case.route, **case.request), []
            peers = {name: _peer_time(client, case, result, name) for name in case.peers}
            for media_type in (JSON, PACKED):
                with poster(server, f"/v1/{case.route}", body_of(case.request, media_type), media_type) as post:
                    calls.append(statistics.median(repeated(lambda: post()[0])))
            through_client, best = (
                milliseconds(partial(client.post, case.route, **case.request)),
                min(peers, key=peers.get),
            )
            ratio = verdict(peers[best] / calls[1], case.target)
            row(case.label, *calls, through_client, best, peers[best], ratio)
