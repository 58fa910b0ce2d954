"""Whole jobs, through the API alone."""

import numpy as np
import pytest
from bayespy.inference import VB
from bayespy.nodes import Gaussian, Wishart
from scipy import stats
from sklearn.datasets import load_breast_cancer

from tests.support.gaussians import close


def bounds(api, x, mean_prior, precision_prior, sweeps):
    mean, precision = mean_prior, precision_prior
    for _ in range(sweeps):
        mean, mean_kl = api("vector-node/update-mean", x=x, precision=precision, prior=mean_prior).values()
        precision, precision_kl = api("vector-node/update-precision", x=x, mean=mean, prior=precision_prior).values()
        yield api("vector-node/cost", x=x, mean=mean, precision=precision)["total"] + mean_kl + precision_kl


def test_message_passing_gives_the_bounds_of_bayespys_quick_start(api):
    x = np.random.RandomState(1).normal(5, 10, (10, 1))
    costs = bounds(api, x, {"mean": [0], "variance": [1e6]}, {"concentration": [1e-6], "rate": [1e-6]}, 4)
    close(list(costs), [60.20956, 58.20527, 58.20290, 58.20288], 0, 5e-6)


@pytest.mark.filterwarnings("ignore")
def test_and_those_of_bayespy_itself_with_a_wishart(api, random):
    x = random.normal(size=(40, 3)) + 2
    mean, precision = Gaussian(np.zeros(3), 0.1 * np.eye(3)), Wishart(4, 2 * np.eye(3))
    (observed := Gaussian(mean, precision, plates=(40,))).observe(x)
    (inference := VB(observed, mean, precision)).update(mean, precision, repeat=3, tol=0, verbose=False)
    costs = bounds(
        api, x, {"mean": np.zeros(3), "precision": 0.1 * np.eye(3)}, {"dof": 4, "inverse_scale": 2 * np.eye(3)}, 3
    )
    close(list(costs), -inference.L[:3])


def test_the_breast_cancer_data_that_scipy_refuses(api):
    x = load_breast_cancer().data
    gaussian = api("gaussian/fit", x=x)["gaussian"]
    close(api("gaussian/log-density", x=x, gaussian=gaussian, outputs=["total"])["total"], 18499.86507, 0, 5e-6)
    with pytest.raises(np.linalg.LinAlgError):
        stats.multivariate_normal(gaussian["mean"], gaussian["covariance"])


class Metrics:
    """30 correlated metrics in units from 1e-6 to 1e9."""

    def __init__(self, random):
        self.random, self.units = random, np.logspace(-6, 9, 30)
        self.mixing = random.normal(size=(45, 30)) / 45**0.5

    def rows(self, count, absent):
        x = (100 + self.random.normal(size=(count, 45)) @ self.mixing) * self.units
        return np.where(self.random.uniform(size=x.shape) < absent, np.nan, x)


def flagged(api, x, gaussian):
    tails = api("gaussian/log-density", x=x, gaussian=gaussian, outputs=["log_tail_probability"])
    return np.mean(tails["log_tail_probability"] < np.log(0.01))


def test_anomaly_scoring(api, http, random):
    metrics = Metrics(random)
    last_week = [[None if np.isnan(value) else value for value in row] for row in metrics.rows(2000, 0.05).tolist()]
    stored = http.post("/v1/gaussian/fit", json={"x": last_week, "outputs": ["gaussian", "summary"]}).json()
    merged = api("gaussian/fit", x=metrics.rows(300, 0.05), summaries=[stored["summary"]])
    assert merged["count"] == 2300
    gaussian = merged["gaussian"]
    close(flagged(api, metrics.rows(20_000, 0.2), gaussian), 0.01, atol=0.003)

    broken = metrics.rows(50, 0.1)
    broken[:, 17] = 112 * metrics.units[17]
    scores = api("gaussian/log-density", x=broken, gaussian=gaussian, outputs=["z_scores"])["z_scores"]
    assert flagged(api, broken, gaussian) == 1
    assert (np.nanargmax(np.abs(scores), axis=1) == 17).all()

    drifted = api("gaussian/fit", x=metrics.rows(2000, 0.05) + 3 * metrics.units * (np.arange(30) == 4))["gaussian"]
    assert (
        api("gaussian/kl", p=gaussian, q=stored["gaussian"])["kl"]
        < 0.1
        < 4
        < api("gaussian/kl", p=drifted, q=gaussian)["kl"]
    )


@pytest.mark.parametrize(("rows", "absent_in_fit"), [(60, 0.0), (120, 0.05)])
def test_the_threshold_holds_after_a_fit_on_few_rows(api, random, rows, absent_in_fit):
    metrics = Metrics(random)
    fits = (api("gaussian/fit", x=metrics.rows(rows, absent_in_fit))["gaussian"] for _ in range(40))
    close(np.mean([flagged(api, metrics.rows(500, 0.1), each) for each in fits]), 0.01, atol=0.004)


def test_fusing_tracks_in_earth_centred_metres(api, random):
    count, site, eye = 500, np.array([3978893.0, -8123.0, 4968362.0]), np.eye(3)
    spread = np.array([1.0] * 3 + [0.01] * 3)
    believed = np.hstack([site + random.uniform(-5e3, 5e3, (count, 3)), random.normal(0, 10, (count, 3))])
    move, position = np.block([[eye, eye], [0 * eye, eye]]), np.eye(3, 6)
    push = 0.05 * np.vstack([eye / 2, eye])
    truth = (believed + spread**0.5 * random.normal(size=(count, 6))) @ move.T + random.normal(size=(count, 3)) @ push.T
    tracks = api(
        "gaussian/affine", gaussian={"mean": believed, "variance": spread}, matrix=move, noise_covariance=push @ push.T
    )["gaussian"]

    order = random.permutation(count)
    detections = (truth[:, :3] + 1e-3 * random.normal(size=(count, 3)))[order]
    expected = api("gaussian/affine", gaussian=tracks, matrix=position, noise_covariance=1e-6 * eye)["gaussian"]
    gates = api("gaussian/log-density", x=detections, gaussian=expected, pairing="all", outputs=["mahalanobis_squared"])
    nearest = gates["mahalanobis_squared"].argmin(axis=0)
    assert (order[nearest] == np.arange(count)).all()
    tracks = api(
        "gaussian/observe", gaussian=tracks, matrix=position, y=detections[nearest], noise_variance=[1e-6] * 3
    )["gaussian"]

    # A sensor that measures one direction is a factor of rank one, held in a frame with its origin at the site.
    origin = np.concatenate([site, np.zeros(3)])
    local = api("gaussian/affine", gaussian=tracks, matrix=np.eye(6), offset=-origin)["gaussian"]
    factors = []
    for _ in range(2):
        direction = np.pad(stats.uniform_direction(3).rvs(count, random), [(0, 0), (0, 3)])
        reading = np.vecdot(direction, truth - origin) + 1e-3 * random.normal(size=count)
        factors.append(
            {"phi1": 1e6 * direction * reading[:, None], "phi2": -5e5 * direction[:, :, None] * direction[:, None]}
        )
    fused = api("gaussian/product", factors=[local, *factors])["gaussian"]
    errors = api("gaussian/log-density", x=truth - origin, gaussian=fused, outputs=["mahalanobis_squared"])
    assert stats.kstest(errors["mahalanobis_squared"], stats.chi2(6).cdf).pvalue > 0.01

    retracted = api("gaussian/product", factors=[fused, *factors], powers=[1, -1, -1])["gaussian"]
    assert api("gaussian/kl", p=retracted, q=local)["kl"].max() < 1e-12
    places = api("gaussian/marginal", gaussian=fused, indices=[0, 1, 2])["gaussian"]
    assert np.abs(places["mean"] + site - truth[:, :3]).max() < 5e-3
    assert (np.linalg.eigvalsh(places["covariance"]) > 1e-7).all()
