"""The fit of a series: its gradient against differences, and its maximum against other programs."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.sarimax import SARIMAX

from benchmarks.survey.series import LEARN, peer_variances, structural
from gaussnode.batching.blocks import Runner
from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.models.series import chain
from gaussnode.models.series.likelihood import Likelihood
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import LIMITS, call, copied
from tests.support.gaussians import close, refused
from tests.support.series import LEVEL, TREND, drawn

ENGINE = NumpyEngine()
fit, filter_ = partial(call, ENGINE, "series/fit"), partial(call, ENGINE, "series/filter")
NILE = nile.load().data["volume"].to_numpy()[:, None]
SCALES = {"transition_noise": "scale", "observation_variance": "scale"}


def level(noise, variance):
    return LEVEL | {"transition_noise": [[noise]], "observation_variance": [variance]}


@pytest.mark.parametrize("start", [(1, 1), (1e-20, 1e20), (1e20, 1e-20), (1e-40, 1e-40), (1e40, 1e40)])
@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_the_nile_has_durbin_and_koopmans_variances_from_any_start(start, unit):
    got = fit(y=unit * NILE, system=level(*start), learn=SCALES)
    close(got["system"]["observation_variance"] / unit**2, [15099], 1e-4)
    close(got["system"]["transition_noise"] / unit**2, [[1469]], 4e-4)
    close(got["log_likelihood"], filter_(y=unit * NILE, system=got["system"])["log_likelihood"])
    assert got["converged"]
    assert got["cost"] == got["cost_trace"][-1] == -got["log_likelihood"]
    assert (np.diff(got["cost_trace"]) <= 0).all()


@pytest.mark.parametrize("how", ["full", "diagonal", "scale"])
@pytest.mark.parametrize("kind", ["regular", "irregular", "diffuse"])
def test_the_gradient_is_that_of_the_cost(how, kind, random, monkeypatch):
    monkeypatch.setattr(chain, "TAPE_NUMBERS", 1)
    monkeypatch.setattr(chain, "WINDOW_NUMBERS", 400)
    moves = ("drift", "diffusion") if kind == "irregular" else ("transition", "transition_noise")
    shapes = {moves[0]: (2, 2), moves[1]: (2, 2), "transition_offset": (2,), "observation": (3, 2)}
    shapes |= {"observation_offset": (3,)} | {"observation_noise": (3, 3)}
    if how == "diagonal":
        shapes["observation_variance"] = shapes.pop("observation_noise")[:1]
    fields = {name: 0.5 * random.normal(size=(1, 1, *shape)) for name, shape in shapes.items()}
    fields |= {name: 1 + np.abs(each) for name, each in fields.items() if name == "observation_variance"}
    y = np.where(random.uniform(size=(1, 14, 3)) < 0.3, np.nan, random.normal(size=(1, 14, 3)))
    times = random.uniform(size=(1, 14)).cumsum(axis=1) if kind == "irregular" else None
    initial = None if kind == "diffuse" else (random.normal(size=(1, 2)), random.normal(size=(1, 2, 2)))
    learn = {name: how for name in fields if initial or name not in ("transition", "observation")}
    likelihood = Likelihood(Runner(ENGINE), y, fields, times, initial, learn)
    steps = 1e-6 * np.eye(likelihood.sent.shape[1])
    points = likelihood.sent + np.vstack([0 * steps[:1], steps, -steps])
    found = likelihood(np.zeros(len(points), int), points, lambda: None)
    up, down = np.split(found.cost[1:], 2)
    close(found.gradient[0], (up - down) / 2e-6, 1e-5, 1e-5)


def test_each_seasonal_series_of_a_batch_is_as_likely_as_by_statsmodels(random):
    y = np.array([drawn(random, structural(4, each), 60) for each in 10 ** random.uniform(-3, 0, (4, 4))])
    y[0, 50:] = y[1, 10:13] = np.nan
    got = fit(y=y, system=structural(4, 10 ** random.uniform(-12, 12, (4, 4))), learn=LEARN)
    theirs = structural(4, np.array([peer_variances(each, 4, use_exact_diffuse=True) for each in y]))
    assert (got["log_likelihood"] > filter_(y=y, system=theirs)["log_likelihood"] - 1e-5).all()
    close(filter_(y=y, system=got["system"])["log_likelihood"], got["log_likelihood"])
    assert not got["system"]["transition_noise"][:, 3:].any()
    alone = fit(y=y[2], system=structural(4, np.ones(4)), learn=LEARN)
    close(alone["log_likelihood"], got["log_likelihood"][2], 0, 1e-5)


def test_diagonal_drops_the_other_entries_and_scale_keeps_them(random):
    y = drawn(random, TREND, 80)
    diagonal = fit(y=y, system=TREND, learn={"transition_noise": "diagonal"})["system"]
    assert diagonal["transition_noise"][0, 1] == 0
    close(diagonal["observation_variance"], TREND["observation_variance"], 0, 0)
    ratio = fit(y=y, system=TREND, learn={"transition_noise": "scale"})["system"]["transition_noise"]
    ratio /= TREND["transition_noise"]
    close(ratio, np.full((2, 2), ratio[0, 0]))


@pytest.mark.parametrize("start", [1e-12, 0.0, 1e12])
def test_a_full_noise_about_a_constant_is_the_sample_covariance(start, random):
    y = random.normal(size=(50, 3)) @ np.array([[1, 0.99, 0], [0, 0.1, 0], [0, 0.05, 1]]) * [1e-4, 1, 1e5]
    system = {"transition": np.eye(3), "transition_noise": np.zeros((3, 3)), "observation": np.eye(3)}
    got = fit(y=y, system=system | {"observation_noise": start * (np.eye(3) + 1)}, learn={"observation_noise": "full"})
    sds = np.outer(*[y.std(axis=0)] * 2)
    close(got["system"]["observation_noise"] / sds, np.cov(y.T) / sds, 0, 1e-3)


@pytest.mark.parametrize("start", [1e-6, 0.5, 30.0])
def test_an_autoregression_with_no_reading_noise_is_least_squares(start, random):
    y = np.full(200, 1e5)
    for step in range(1, 200):
        y[step] = 0.7 * y[step - 1] + 30_000 + random.normal()
    y = y[50:]
    system = level(1e6, 0.0) | {"transition": [[start]], "transition_offset": [0.0]}
    learn = dict.fromkeys(("transition", "transition_noise", "transition_offset"), "full")
    got = fit(y=y[:, None], system=system, initial={"mean": [0], "variance": [1e10]}, learn=learn)["system"]
    slope, intercept = np.polyfit(y[:-1], y[1:], 1)
    close(got["transition"], [[slope]], 1e-3)
    close(got["transition_noise"], [[np.var(y[1:] - slope * y[:-1] - intercept)]], 1e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_drift_at_whole_times_is_the_autoregression_of_statsmodels(random):
    y = drawn(random, level(1.0, 0.3) | {"transition": np.array([[0.8]])}, 300)
    times = np.flatnonzero(random.uniform(size=300) < 0.7)
    system = {"drift": [[-1e-4]], "diffusion": [[1e4]], "observation": [[1.0]], "observation_variance": [1e-5]}
    learn = dict.fromkeys(("drift", "diffusion", "observation_variance"), "scale")
    got = fit(y=y[times], times=times, system=system, initial={"mean": [0], "variance": [3]}, learn=learn)
    gapped = np.where(np.isin(np.arange(300), times), y[:, 0], np.nan)[times[0] :]
    peer = SARIMAX(gapped, order=(1, 0, 0), measurement_error=True)
    peer.initialize_known([0.0], [[3.0]])
    theirs = peer.fit(disp=False)
    close(got["log_likelihood"], theirs.llf, 0, 1e-4)
    close(np.exp(got["system"]["drift"][0, 0]), theirs.params[0], 1e-3)


def test_a_yearly_wave_in_daily_readings_has_the_variance_of_least_squares(random):
    angles = 2 * np.pi * np.arange(400)[:, None] / 365.25 * np.arange(1, 7)
    design = np.hstack([np.ones((400, 1)), np.cos(angles), np.sin(angles)])
    y = design @ random.normal(size=13) + random.normal(size=400)
    system = {"transition": np.eye(13), "transition_noise": np.zeros((13, 13)), "observation_variance": [1e-6]}
    varying, learn = {"observation": design[:, None]}, {"observation_variance": "full"}
    got = fit(y=y[:, None], system=system, varying=varying, learn=learn)["system"]
    assert "observation" not in got
    close(got["observation_variance"], np.linalg.lstsq(design, y)[1] / 387, 1e-3)


def test_series_with_no_maximum_are_skipped():
    y = np.array([NILE, 0 * NILE, 0 * NILE + 3.7, np.where(np.arange(100)[:, None], np.nan, NILE), NILE[::-1]])
    got = fit(y=y, system=LEVEL, learn=SCALES, on_error="skip")
    assert [(each["pointer"], each["code"]) for each in got["errors"]] == [
        (f"/y/{at}", "degenerate_data") for at in (1, 2, 3)
    ]
    close(got["system"]["observation_variance"][:, 0], [15099, np.nan, np.nan, np.nan, 15099], 1e-4)
    assert fit(y=y[:0], system=LEVEL, learn=SCALES)["system"]["transition"].shape == (0, 1, 1)
    steady = fit(y=y[2], system=LEVEL, learn={"transition_noise": "scale"})
    assert steady["system"]["transition_noise"] < 1e-9


@pytest.mark.parametrize("name", ["transition", "observation", "observation_noise", "transition_offset", "level"])
def test_a_field_that_cannot_be_learned_is_named(name):
    with refused("invalid_request", f"/learn/{name}"):
        fit(y=NILE, system=LEVEL, learn={name: "full"})


def test_a_fit_reports_its_sweeps_and_returns_its_state_when_time_is_up():
    operation = OPERATIONS["series/fit"]
    job, report = operation.plan(copied({"y": NILE, "system": LEVEL, "learn": SCALES}), LIMITS), Mock()
    whole = operation.run(job, ENGINE, Watch(report=report))
    assert [each.args for each in report.call_args_list] == list(enumerate(whole["cost_trace"], 1))
    cut = operation.run(job, ENGINE, Watch(has_time=lambda: False))
    assert not cut["converged"]
    close(cut["log_likelihood"], filter_(y=NILE, system=cut["system"])["log_likelihood"])


def test_a_drift_or_an_observation_may_start_where_the_likelihood_is_flat(random):
    y = np.convolve(random.normal(size=240), 0.9 ** np.arange(40), "valid")[:, None] + 0.5 * random.normal(
        size=(201, 1)
    )
    request = {"y": y, "initial": {"mean": [0], "variance": [5]}}
    seen = {"observation": [[1]], "observation_variance": [1]}
    learn = {"drift": "full", "diffusion": "full", "observation_variance": "full"}
    hourly = partial(fit, **request, times=3600.0 * np.arange(201), learn=learn)
    good, wrong = (hourly(system=seen | {"drift": [[each]], "diffusion": [[1]]}) for each in (-3e-5, -1))
    close(wrong["cost"], good["cost"], 0, 1e-3)
    system, learn = (
        LEVEL | {"transition": [[0.5]], "transition_noise": [[1]]},
        {"transition": "full", "observation": "full"},
    )
    costs = [
        fit(**request, system=system | seen | {"observation": [[each]]}, learn=learn)["cost"] for each in (1, 1e-9, 0)
    ]
    assert np.ptp(costs) < 1e-3
