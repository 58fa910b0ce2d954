"""The work that is timed. Sizes are drawn at random within ranges, so that none is tuned to."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import filterpy.kalman
import jax
import numpy as np
import torch
from scipy import signal, stats
from sklearn.covariance import EmpiricalCovariance, MinCovDet
from sklearn.linear_model import BayesianRidge
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture
from statsmodels.tsa.statespace.sarimax import SARIMAX

from benchmarks import box, formulas
from benchmarks.libraries import in_both, in_jax, in_torch
from benchmarks.survey.common import as_decoded, post

Normal = partial(torch.distributions.MultivariateNormal, validate_args=False)
SIZES = ((2, 4), (5, 8), (12, 32), (90, 150), (900, 1100))


@dataclass
class Case:
    route: str
    label: str
    request: dict
    answer: str | None
    """The path in the result that each peer's answer must match. None where the models differ."""
    peers: dict[str, Callable]
    target: float | None = 2.0
    """For a whole call, the least ratio. Otherwise it is None if the peers do a simpler job, and are only for scale."""


class Cases:
    """Each method gives a case of about `count` items with about `size` coordinates."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def normal(self, *shape):
        return self.random.normal(size=shape)

    def positive(self, *shape):
        return self.random.uniform(0.5, 2, shape)

    def gaussians(self, batch, size):
        root = self.normal(*batch, size, size + 4)
        return self.normal(*batch, size), root @ root.mT / size + 0.1 * np.eye(size)

    def log_density(self, batch, size, per_item=False, gaps=False):
        (mean, covariance), x = self.gaussians(batch if per_item else (), size), self.normal(*batch, size)
        if gaps:
            x[self.random.uniform(size=x.shape) < 0.1] = np.nan
            peers = in_both(formulas.log_density_with_gaps, x, mean, covariance)
        else:
            peers = in_both(formulas.log_density, x, mean, covariance)
            peers["torch.distributions"] = in_torch(lambda x, m, c: [Normal(m, c).log_prob(x)], x, mean, covariance)
            if not per_item:
                peers["SciPy"] = lambda: stats.multivariate_normal(mean, covariance).logpdf(x)
        label = ", ".join(["per item" if per_item else "shared"] + ["10% missing"] * gaps)
        request = {"x": x, "gaussian": {"mean": mean, "covariance": covariance}}
        return Case("gaussian/log-density", label, request, "log_density", peers)

    def all_pairs(self, batch, size):
        (mean, covariance), x = self.gaussians((self.between(24, 40),), size), self.normal(*batch, size)
        request = {"x": x, "gaussian": {"mean": mean, "covariance": covariance}, "pairing": "all"}
        peers = in_both(formulas.all_pairs, x, mean, covariance)
        return Case("gaussian/log-density", f"all pairs, K = {len(mean)}", request, "log_density", peers)

    def moments(self, batch, size):
        phi1, precision = self.gaussians(batch, size)
        peers, request = (
            in_both(formulas.moments, phi1, -precision / 2),
            {"gaussian": {"phi1": phi1, "phi2": -precision / 2}},
        )
        return Case("gaussian/moments", "", request, "second_moment", peers)

    def convert(self, batch, size):
        mean, covariance = self.gaussians(batch, size)
        peers = in_both(formulas.to_precision, covariance) | {"NumPy": lambda: np.linalg.inv(covariance)}
        request = {"gaussian": {"mean": mean, "covariance": covariance}, "form": "precision"}
        return Case("gaussian/convert", "to precision", request, "gaussian/precision", peers)

    def statistics(self, batch, size):
        x = self.normal(*batch, size)
        peers = in_both(lambda _, x: (formulas.outer(x),), x) | {"NumPy": lambda: np.einsum("...i,...j->...ij", x, x)}
        return Case("gaussian/statistics", "", {"x": x}, "u2", peers)

    def kl(self, batch, size):
        p, q = self.gaussians(batch, size), self.gaussians(batch, size)
        peers = in_both(formulas.kl, *p, *q)
        peers["torch.distributions"] = in_torch(
            lambda a, b, c, d: [torch.distributions.kl_divergence(Normal(a, b), Normal(c, d))], *p, *q
        )
        return Case("gaussian/kl", "", {"p": _sent(p), "q": _sent(q)}, "kl", peers)

    def marginal(self, batch, size):
        joint = self.gaussians(batch, size)
        request = {"gaussian": _sent(joint), "indices": list(range(0, size, 2))}
        return Case("gaussian/marginal", "", request, "gaussian/covariance", in_both(formulas.marginal, *joint))

    def condition(self, batch, size):
        joint, values = self.gaussians(batch, size), self.normal(*batch, size // 2)
        order = self.random.permutation(size)
        order[size // 2 :].sort()
        request = {"gaussian": _sent(joint), "indices": order[: size // 2].tolist(), "values": values}
        peers = in_both(formulas.condition, *joint, order, values)
        return Case("gaussian/condition", "", request, "gaussian/mean", peers)

    def affine(self, batch, size):
        prior, matrix, noise = self.gaussians(batch, size), self.normal(size, size), self.gaussians((), size)[1]
        peers = in_both(formulas.affine, *prior, matrix, noise)
        peers["filterpy"] = _looped(lambda m, c: filterpy.kalman.predict(m, c, matrix, noise)[1], *prior)
        request = {"gaussian": _sent(prior), "matrix": matrix, "noise_covariance": noise}
        return Case("gaussian/affine", "", request, "gaussian/covariance", peers)

    def observe(self, batch, size):
        prior, matrix, y = self.gaussians(batch, size), self.normal(size // 2, size), self.normal(*batch, size // 2)
        variance = self.positive(size // 2)
        peers = in_both(formulas.observe, *prior, matrix, y, np.diag(variance))
        peers["filterpy"] = _looped(
            lambda m, c, z: filterpy.kalman.update(m, c, z, np.diag(variance), matrix)[0], *prior, y
        )
        request = {"gaussian": _sent(prior), "matrix": matrix, "y": y, "noise_variance": variance}
        return Case("gaussian/observe", "", request, "gaussian/mean", peers)

    def product(self, batch, size):
        a, b = self.gaussians(batch, size), self.gaussians(batch, size)
        return Case(
            "gaussian/product",
            "2 factors",
            {"factors": [_sent(a), _sent(b)]},
            "gaussian/mean",
            in_both(formulas.product, *a, *b),
        )

    def sample(self, batch, size):
        (mean, covariance), count = self.gaussians((), size), int(np.prod(batch))
        peers = {
            "NumPy": lambda: self.random.multivariate_normal(mean, covariance, count, method="cholesky"),
            "torch.distributions": in_torch(lambda m, c: [Normal(m, c).sample((count,))], mean, covariance),
            "jax.random": in_jax(
                lambda m, c: [jax.random.multivariate_normal(jax.random.key(0), m, c, (count,))], mean, covariance
            ),
        }
        return Case("gaussian/sample", "", {"gaussian": _sent((mean, covariance)), "count": count}, None, peers)

    def fit(self, batch, size):
        x = self.normal(max(int(np.prod(batch)), 3 * size), size)
        peers = {
            "NumPy": lambda: np.cov(x.T, ddof=0),
            "scikit-learn": lambda: EmpiricalCovariance(store_precision=False).fit(x).covariance_,
            "torch.cov": in_torch(lambda x: [torch.cov(x.T, correction=0)], x),
            "jax.numpy.cov": in_jax(lambda x: [jax.numpy.cov(x.T, ddof=0)], x),
        }
        return Case("gaussian/fit", "", {"x": x}, "gaussian/covariance", peers)

    def _wishart(self, size):
        return {"dof": np.array(size + 3.0), "inverse_scale": self.gaussians((), size)[1]}

    def vector_cost(self, batch, size):
        x, mean, wishart = self.gaussians(batch, size), self.normal(size), self._wishart(size)
        peers = in_both(formulas.vector_cost, *x, mean, *wishart.values())
        return Case(
            "vector-node/cost", "Gaussian x", {"x": _sent(x), "mean": mean, "precision": wishart}, "cost", peers
        )

    def _weighted(self, batch, size):
        return {"x": self.normal(*(batch or (1,)), size), "weights": self.positive(*(batch or (1,)))}

    def messages(self, batch, size):
        data, mean, wishart = self._weighted(batch, size), self.normal(size), self._wishart(size)
        peers = in_both(formulas.messages, *data.values(), mean, *wishart.values())
        return Case("vector-node/messages", "", data | {"mean": mean, "precision": wishart}, "to_precision/phi1", peers)

    def update_mean(self, batch, size):
        data, prior, precision = self._weighted(batch, size), self.gaussians((), size), self.gaussians((), size)[1]
        peers = in_both(formulas.update_mean, *data.values(), precision, *prior)
        return Case(
            "vector-node/update-mean",
            "",
            data | {"precision": precision, "prior": _sent(prior)},
            "posterior/mean",
            peers,
        )

    def update_precision(self, batch, size):
        data, mean, wishart = self._weighted(batch, size), self.normal(size), self._wishart(size)
        peers = in_both(formulas.update_precision, *data.values(), mean, *wishart.values())
        return Case(
            "vector-node/update-precision",
            "",
            data | {"mean": mean, "prior": wishart},
            "posterior/inverse_scale",
            peers,
        )

    def _belief(self, batch):
        return {"mean": self.normal(*batch), "variance": self.positive(*batch)}

    def _scalar_node(self, batch):
        node = {name: self._belief(batch) for name in ("x", "mean", "log_precision")}
        return node, [array for belief in node.values() for array in belief.values()]

    def scalar_cost(self, batch, _):
        node, arrays = self._scalar_node(batch)
        return Case("scalar-node/cost", "", node, "cost", in_both(formulas.scalar_cost, *arrays))

    def scalar_gradients(self, batch, _):
        node, arrays = self._scalar_node(batch)
        return Case("scalar-node/gradients", "", node, "x/mean", in_both(formulas.scalar_gradients, *arrays))

    def scalar_update_mean(self, batch, _):
        x, v, prior = self.normal(*batch), self.normal(*batch), self._belief(batch)
        peers = in_both(formulas.scalar_update_mean, x, v, *prior.values())
        return Case(
            "scalar-node/update-mean", "", {"x": x, "log_precision": v, "prior": prior}, "posterior/mean", peers
        )

    def update_log_precision(self, batch, _):
        x, prior = self.normal(*batch), self._belief(batch)
        peers = in_both(formulas.update_log_precision, x, *prior.values())
        return Case(
            "scalar-node/update-log-precision", "", {"x": x, "mean": 0.0, "prior": prior}, "posterior/mean", peers
        )

    def clusters(self, count, size, components):
        return 4 * self.normal(components, size)[self.random.integers(components, size=count)] + self.normal(
            count, size
        )

    def anomaly_fit(self, batch, size):
        x = self.normal(*batch, size) @ self.normal(size, size)
        peers = {"MinCovDet": lambda: MinCovDet(random_state=0).fit(x)}
        return Case("anomaly/fit", "", {"x": x}, None, peers, 10.0 if batch[0] > 1000 else None)

    def anomaly_score(self, batch, size):
        train, x = self.normal(20 * size, size), self.normal(*batch, size)
        peers = {"scikit-learn (distance alone)": partial(EmpiricalCovariance().fit(train).mahalanobis, x)}
        return Case("anomaly/score", "", {"model": _model("anomaly/fit", x=train), "x": x}, None, peers, None)

    def mixture_fit(self, batch, size, sweeps=20):
        """With no `sweeps`, each side stops by its own default."""
        components = self.between(12, 18) if batch[0] > 1000 else 3 if sweeps else 6
        x = self.clusters(*batch, size, components if sweeps else 3)
        ours, theirs = (
            ({"max_iterations": sweeps, "tolerance": 0}, {"max_iter": sweeps, "tol": 0}) if sweeps else ({}, {})
        )

        def peer():
            with warnings.catch_warnings(action="ignore"):
                return BayesianGaussianMixture(n_components=components, random_state=0, **theirs).fit(x)

        label = f"K = {components}, " + (f"{sweeps} sweeps" if sweeps else "to convergence")
        target = 2 if len(x) < 1000 else 10 if size <= 8 else 5
        return Case(
            "mixture/fit", label, {"x": x, "components": components} | ours, None, {"scikit-learn": peer}, target
        )

    def mixture_score(self, batch, size):
        # Few enough for the body to be within its limit as JSON.
        count = min(self.between(6, 12), 8_000_000 // size**2)
        (mean, covariance), x = self.gaussians((count,), size), self.normal(*(batch or (1,)), size)
        peer = GaussianMixture(len(mean))
        peer.weights_, peer.means_ = np.full(len(mean), 1 / len(mean)), mean
        peer.precisions_cholesky_ = np.linalg.inv(np.linalg.cholesky(covariance)).mT
        peers = in_both(formulas.mixture_score, x, peer.weights_, mean, covariance) | {
            "scikit-learn": lambda: peer.score_samples(x)
        }
        request = {"model": {"weights": peer.weights_, "gaussians": _sent((mean, covariance))}, "x": x}
        return Case("mixture/score", f"K = {len(mean)}", request, "log_density", peers)

    def _regression_data(self, count, size):
        x = self.normal(count, size)
        return x, x @ self.normal(size) + np.exp(0.5 * x[:, 0]) * self.normal(count)

    def regression_fit(self, batch, size):
        x, y = self._regression_data(*batch, size)
        peers = {"BayesianRidge (constant noise)": lambda: BayesianRidge().fit(x, y)}
        return Case("regression/fit", "to convergence", {"x": x, "y": y}, None, peers, 0.2 if len(x) > 1000 else None)

    def regression_predict(self, batch, size):
        x, seen = self.normal(*(batch or (1,)), size), self._regression_data(2 * size + 200, size)
        ridge, model = (
            BayesianRidge().fit(*seen),
            _model("regression/fit", x=seen[0], y=seen[1], max_iterations=3),
        )
        peers = {"BayesianRidge (constant noise)": lambda: ridge.predict(x, return_std=True)}
        return Case("regression/predict", "", {"model": model, "x": x}, None, peers, None)

    def volatility(self, batch, _):
        y = self.normal(*batch) * np.exp(signal.lfilter([0.08], [1, -0.98], self.normal(*batch)))

        def peer():
            with warnings.catch_warnings(action="ignore"):
                logs = np.log(y**2)
                return SARIMAX(logs - logs.mean(), order=(1, 0, 0), measurement_error=True).fit(disp=False)

        return Case("volatility/fit", "to convergence", {"y": y}, None, {"statsmodels": peer}, 1.0)

    def volatility_score(self, batch, _):
        request = self.volatility(batch, 1).request
        model = _model("volatility/fit", y=request["y"][:2000])
        peer = SARIMAX(np.log(request["y"] ** 2), order=(1, 0, 0), measurement_error=True)
        peers = {"statsmodels": lambda: peer.filter([0.98, 4.93, 0.03])}
        return Case("volatility/score", "", request | {"model": model}, None, peers, None)

    def about(self, count):
        return (self.between(int(0.8 * count), int(1.2 * count)),)

    def plan(self):
        """(method, batch, size) for every row that compares compute time."""
        about, (tiny, small, medium, large, huge) = self.about, (partial(self.between, *span) for span in SIZES)
        per_item, gaps = partial(self.log_density, per_item=True), partial(self.log_density, gaps=True)
        matrices = (
            self.convert,
            self.kl,
            self.marginal,
            self.condition,
            self.affine,
            self.observe,
            self.product,
            self.vector_cost,
        )
        rows = (
            self.sample,
            self.fit,
            self.messages,
            self.update_mean,
            self.update_precision,
            self.mixture_score,
            self.regression_predict,
        )
        scalars = (self.scalar_cost, self.scalar_gradients, self.scalar_update_mean, self.update_log_precision)
        for method, sizes, numbers, power in (
            (self.log_density, (lambda: 1, tiny, small, medium, large, huge), 3e6, 1),
            (gaps, (small, medium, large), 6e5, 1),
            (partial(gaps, per_item=True), (tiny, medium), 1e6, 2),
            (self.all_pairs, (tiny, medium, large), 3e5, 1),
            (per_item, (tiny, small, medium, large, huge), 2e6, 2),
            (self.moments, (lambda: 1, tiny, small, medium, large, huge), 2e6, 2),
            (self.statistics, (tiny, medium, large), 2e6, 2),
            *((each, (tiny, small, medium, large, huge), 1e6, 2) for each in matrices),
            *((each, (tiny, medium, large, huge), 2e6, 1) for each in rows),
            *((each, (lambda: 1,), 1.5e6, 1) for each in scalars),
        ):
            for size in (draw() for draw in sizes):
                yield method, about(max(numbers / size**power, 3)), size
            if method != self.all_pairs and "per_item" not in getattr(method, "keywords", ()):
                size = 1 if method in scalars else small()
                yield from ((method, (), size), (method, about(100), size))
        yield from ((self.anomaly_score, about(count), medium()) for count in (10, 100_000))

    def whole_calls(self):
        """As `plan`, for the rows that compare a whole call."""
        about, (tiny, small) = self.about, (partial(self.between, *span) for span in SIZES[:2])
        yield from ((self.anomaly_fit, about(100), small()), (self.anomaly_fit, about(10_000), self.between(27, 33)))
        for size in (tiny(), small(), self.between(27, 33)):
            yield self.mixture_fit, about(60_000), size
        yield from ((partial(self.mixture_fit, sweeps=each), about(100), tiny()) for each in (20, None))
        yield from ((self.regression_fit, about(100), small()), (self.regression_fit, about(200_000), 5))
        yield from ((self.volatility, about(count), 1) for count in (100, 100_000))
        yield self.volatility_score, about(100_000), 1
        yield from box.plan(self, Case)


def _sent(gaussian):
    return dict(zip(("mean", "covariance"), gaussian, strict=True))


def _looped(function, *batches):
    """A library with no batch axis, called on each item."""
    if batches[0].ndim == 1:
        return lambda: function(*batches)
    return lambda: np.array([function(*item) for item in zip(*batches, strict=True)])


def _model(route, **request):
    return as_decoded(post(route, **request)["model"])
