"""The filter and the smoother, against the joint Gaussian in mpmath, and against the routes for one step."""

import tracemalloc
from functools import partial
from unittest.mock import Mock

import mpmath
import numpy as np
import pytest
from scipy import linalg, stats

from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.models.series import chain
from gaussnode.operations.catalogue import OPERATIONS
from gaussnode.operations.jobs import series as jobs
from tests.support.calls import LIMITS, call, copied
from tests.support.gaussians import close, refused
from tests.support.series import EVERYTHING, LEVEL, TREND, Joint, drawn, leaves, random_request

post = partial(call, NumpyEngine())
smooth, filter_ = partial(post, "series/smooth"), partial(post, "series/filter")


@pytest.fixture(params=["one window", "many windows"])
def windows(request, monkeypatch):
    if request.param == "many windows":
        monkeypatch.setattr(chain, "WINDOW_NUMBERS", 100)
        monkeypatch.setattr(chain, "TAPE_NUMBERS", 1)
        monkeypatch.setattr(jobs, "PART_NUMBERS", 20)


def within_sds(got, mean, covariance, share):
    """Errors are held to a share of each sd, so that a sharp coordinate cannot hide behind a vague one."""
    variance = np.diagonal(covariance, 0, -2, -1)
    sd = np.sqrt(variance) + 1e-30
    assert np.array_equal(np.isnan(got["mean"]), np.isnan(mean))
    assert not (
        np.abs(got["mean"] - mean) > share * sd + 1e-12 * np.nanmax(np.abs(mean), initial=0) * (sd < 1e-20)
    ).any()
    close(got["variance"], variance, share, 1e-26)
    if "covariance" in got:
        assert np.array_equal(np.isnan(got["covariance"]), np.isnan(covariance))
        assert not (
            np.abs(got["covariance"] - covariance)
            > share * sd[..., None] * sd[..., None, :] + 1e-14 * np.nanmax(variance)
        ).any()


def check(request, share=1e-9):
    joint, smoothed, filtered = (
        Joint(request),
        smooth(**request, outputs=EVERYTHING),
        filter_(**request, outputs=EVERYTHING),
    )
    within_sds(smoothed, *joint.smoothed, share)
    within_sds(filtered, *joint.filtered, share)
    for got in (smoothed, filtered):
        close(got["log_likelihood"], joint.log_likelihood, share, share)
        within_sds(got["predicted"], *joint.predicted, share)
        if request.get("horizon"):
            within_sds(got["forecast"], *joint.forecast, share)
        lower = got["next"]["covariance_cholesky"]
        assert (np.diag(lower) >= 0).all()
        assert not np.triu(lower, 1).any()
        within_sds(
            {"mean": got["next"]["mean"], "variance": np.vecdot(lower, lower), "covariance": lower @ lower.T},
            *joint.next,
            share,
        )


@pytest.mark.parametrize("seed", range(16))
def test_a_random_model_is_the_joint_gaussian_conditioned(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(chain, "TAPE_NUMBERS", 1)
    check(random_request(np.random.default_rng(seed)), 1e-8)


@pytest.mark.parametrize("prior", [1e12, 1e30])
def test_a_vague_prior_with_a_sharp_sensor(prior, random):
    y = np.arange(8.0)[:, None] + 1e-3 * random.normal(size=(8, 1))
    y[0] = np.nan
    system = TREND | {"transition_noise": 1e-6 * TREND["transition_noise"], "observation_variance": [1e-6]}
    check({"y": y, "system": system, "initial": {"mean": [0.0, 0.0], "covariance": prior * np.eye(2)}})


def test_millimetres_in_earth_centred_metres(random):
    site, eye = np.array([3978893.0, 4968362.0]), np.eye(2)
    system = {"transition": np.kron(TREND["transition"], eye), "observation": np.eye(2, 4)}
    system |= {"transition_noise": 1e-8 * np.kron(TREND["transition_noise"], eye)}
    system |= {"observation_noise": 1e-6 * np.array([[1, 0.5], [0.5, 1]])}
    y = site + 1e-3 * random.normal(size=(8, 2))
    for initial in (None, {"mean": np.zeros(4), "covariance": 1e14 * (np.eye(4) + 0.5)}):
        check({"y": y, "system": system, "initial": initial}, 2e-5)


def test_a_yearly_wave_from_its_first_days_is_least_squares(random):
    """The first readings tell the harmonics apart only in their last digits."""
    angles = 2 * np.pi * np.arange(500)[:, None] / 365.25 * np.arange(1, 9)
    design = np.hstack([np.ones((500, 1)), np.cos(angles), np.sin(angles)])
    y = design @ random.normal(size=17) + random.normal(size=500)
    system = {"transition": np.eye(17), "transition_noise": np.zeros((17, 17)), "observation_variance": [1.0]}
    got = smooth(y=y[:, None], system=system, varying={"observation": design[:, None]})
    weights, (misfit,), *_ = np.linalg.lstsq(design, y)
    close(got["mean"], np.tile(weights, (500, 1)), 0, 1e-7)
    close(got["variance"], np.tile(np.diag(np.linalg.inv(design.T @ design)), (500, 1)), 1e-7)
    close(got["log_likelihood"], -(483 * np.log(2 * np.pi) + np.linalg.slogdet(design.T @ design)[1] + misfit) / 2)


def test_a_long_wait_for_the_first_reading_loses_no_direction(random):
    system = TREND | {"transition": np.array([[1.2, -0.27], [1.0, 0.0]])}
    y = random.normal(size=(10, 1))
    late, early = filter_(y=np.vstack([np.full((80, 1), np.nan), y]), system=system), filter_(y=y, system=system)
    close(late["mean"][80:], early["mean"])
    close(late["log_likelihood"], early["log_likelihood"] - 80 * np.log(0.27))


@pytest.mark.parametrize("seed", range(8))
def test_no_answer_depends_on_units(seed):
    random = np.random.default_rng(seed)
    request = random_request(random, varies=False)
    readings, states = request["system"]["observation"].shape
    x, y = 10 ** random.uniform(-12, 12, states), 10 ** random.uniform(-12, 12, readings)
    factors = {"transition": np.outer(x, 1 / x), "transition_noise": np.outer(x, x), "transition_offset": x}
    factors |= {"observation": np.outer(y, 1 / x), "observation_noise": np.outer(y, y), "observation_offset": y}
    factors |= {"observation_variance": y * y, "mean": x, "covariance": np.outer(x, x)}
    scaled = {
        part: {name: each * factors[name] for name, each in request[part].items()}
        for part in ("system", "initial")
        if request[part]
    }
    for route in (filter_, smooth):
        plain, got = route(**request), route(**request | scaled | {"y": request["y"] * y})
        close(got["mean"] / x, plain["mean"], 1e-7, 1e-8)
        close(got["variance"] / x**2, plain["variance"], 1e-7, 1e-8)
        shift = np.log(x).sum() * (request["initial"] is None) - (~np.isnan(request["y"]) * np.log(y)).sum()
        close(got["log_likelihood"], plain["log_likelihood"] + shift)


@pytest.mark.parametrize("noise", [[[1.0, 0.6, 0], [0.6, 2.0, 0], [0, 0, 1]], np.zeros((3, 3)), np.ones((3, 3))])
def test_the_filter_is_observe_and_affine_in_turn(noise, random):
    """The last two noises make some readings repeat others exactly."""
    system = TREND | {"observation": np.array([[1.0, 0], [1, 1], [1, 0]]), "observation_noise": np.array(noise)}
    del system["observation_variance"]
    gaussian = initial = {"mean": [0.0, 1.0], "covariance": np.eye(2)}
    y = drawn(random, system, 9)
    y[2], y[4, 0], y[5, 1] = np.nan, np.nan, np.nan
    got, total = filter_(y=y, system=system, initial=initial, outputs=EVERYTHING), 0.0
    for step, reading in enumerate(y):
        outputs = ["gaussian", "log_evidence"]
        seen = post(
            "gaussian/observe",
            gaussian=gaussian,
            y=reading,
            matrix=system["observation"],
            noise_covariance=np.array(noise),
            outputs=outputs,
        )
        close(got["mean"][step], seen["gaussian"]["mean"])
        close(got["covariance"][step], seen["gaussian"]["covariance"])
        moved = post(
            "gaussian/affine",
            gaussian=seen["gaussian"],
            matrix=system["transition"],
            noise_covariance=system["transition_noise"],
        )
        gaussian, total = moved["gaussian"], total + seen["log_evidence"]
    close(got["log_likelihood"], total)
    close(got["next"]["mean"], gaussian["mean"])


@pytest.mark.parametrize("seed", range(12))
def test_a_series_cut_in_two_and_resumed_is_the_whole(seed):
    request = random_request(np.random.default_rng(seed), steps=12) | {"horizon": 0}

    def part(steps, **change):
        varying = {name: each[steps] for name, each in request["varying"].items()}
        return filter_(**request | {"y": request["y"][steps], "varying": varying} | change)

    whole, first = part(slice(12)), part(slice(8))
    second = part(slice(8, 12), initial=first["next"])
    close(second["mean"], whole["mean"][8:])
    close(second["variance"], whole["variance"][8:])
    close(first["log_likelihood"] + second["log_likelihood"], whole["log_likelihood"])
    close(part(slice(0), initial=second["next"])["next"]["mean"], whole["next"]["mean"])


def van_loan(drift, diffusion, offset, interval):
    size = len(drift)
    with mpmath.workdps(120):
        blocks = np.block([[-drift, diffusion], [0 * drift, drift.T]])
        whole = mpmath.expm(mpmath.matrix(blocks.tolist()) * interval)
        transition = whole[size:, size:].T
        pushed = mpmath.expm(mpmath.matrix(np.vstack([np.c_[drift, offset], np.zeros(size + 1)]).tolist()) * interval)
        parts = (transition, transition * whole[:size, size:], pushed[:size, size].T)
        return [np.array(each.tolist(), float) for each in parts]


@pytest.mark.parametrize("drift", [[[0, 1], [0, 0]], [[0, 1], [-4, -0.3]], [[-3, 1e9], [0, -1e-7]]])
def test_irregular_times_are_the_exact_steps_and_resume(drift, random, windows):
    drift, diffusion, offset = np.array(drift, float), np.diag([0, 0.3]), np.array([0.2, -0.1])
    times, y = np.cumsum([5, 0.5, 0, 1e-4, 2, 25, 0.5, 1, 3.0]), random.normal(size=(7, 1))
    sensor = {"observation": [[1.0, 0.0]], "observation_variance": [0.04]}
    system = sensor | {"drift": drift, "diffusion": diffusion, "transition_offset": offset}
    steps = zip(*(van_loan(drift, diffusion, offset, each) for each in [*np.diff(times), 0.0]), strict=True)
    transition, noise, pushed = map(np.array, steps)
    varying = {"transition": transition, "transition_noise": noise, "transition_offset": pushed[:, 0]}
    got, expected = (
        smooth(y=y, system=system, times=times, horizon=2),
        smooth(y=y, system=sensor, varying=varying, horizon=2),
    )
    for name, value in leaves(expected).items():
        if not name.startswith("next"):
            close(leaves(got)[name], value, 1e-8, 0)
    each_step = {name: np.repeat([system[name]], 9, axis=0) for name in ("drift", "diffusion", "transition_offset")}
    close(smooth(y=y, system=sensor, varying=each_step, times=times, horizon=2)["mean"], got["mean"])
    first = filter_(y=y[:4], system=system, times=times[:4])
    second = filter_(y=np.vstack([[np.nan], y[4:]]), system=system, times=times[3:7], initial=first["next"])
    close(first["log_likelihood"] + second["log_likelihood"], got["log_likelihood"])
    close(second["next"]["mean"], got["mean"][-1])


def test_a_gap_of_a_million_time_constants_reaches_the_stationary_state():
    system = {"drift": [[-2.0]], "diffusion": [[3.0]], "observation": [[1.0]], "observation_variance": [1.0]}
    got = filter_(y=[[5.0], [None]], times=[0, 5e5], system=system)
    close(got["mean"][1], [0.0])
    close(got["variance"][1], [0.75])


def test_the_smoother_gives_the_covariance_of_neighbours(random, windows):
    request = random_request(random, varies=False) | {"initial": None, "horizon": 0}
    fields = {name: each[None, None] for name, each in request["system"].items()}
    states, readings = len(request["system"]["transition"]), request["y"].shape[1]
    request["system"] |= {"transition_noise": np.eye(states), "observation_variance": np.ones(readings)}
    request["system"].pop("observation_noise", None)
    transition = chain.Linear(fields["transition"], fields["transition_offset"], np.eye(states)[None, None])
    observation = chain.Linear(fields["observation"], fields["observation_offset"], np.ones((1, 1, readings)))
    solver = chain.Solver(chain.Chain(request["y"][None], states, transition.at, observation.at), lambda: None)
    got = solver.smooth(["cross_covariance"]).cross_covariance[0, 1:]
    close(got.reshape(-1, states, states), Joint(request).cross_covariance)


def test_a_gated_step_is_a_gap(random, windows):
    system = TREND | {"observation": np.eye(2), "observation_variance": [1.0, 2.0]}
    y = drawn(random, system, 30)
    y[[7, 20], 1] += 40
    y[[0, 12], 1] = y[15] = np.nan
    for route in (filter_, smooth):
        got = route(y=y, system=system, gate=1e-5, outputs=EVERYTHING)
        assert np.flatnonzero(got["rejected"]).tolist() == [7, 20]
        expected = route(y=np.where(got["rejected"][:, None], np.nan, y), system=system, outputs=EVERYTHING)
        for name in ("mean", "covariance", "log_likelihood"):
            close(got[name], expected[name])
    tail, (mean, variance) = got["log_tail_probability"], got["predicted"].values()
    assert np.array_equal(tail < np.log(1e-5), got["rejected"])
    assert np.isnan(tail[0])
    assert tail[15] == 0
    close(tail[12], stats.chi2(1).logsf((y[12, 0] - mean[12, 0]) ** 2 / variance[12, 0]))


def test_an_exact_constraint_may_be_repeated_but_not_contradicted(random):
    """Three tanks that exchange water, and a gauge of their total."""
    flows = linalg.null_space(np.ones((1, 3)))
    system = {"transition": [[0.7, 0.1, 0.2], [0.3, 0.6, 0.0], [0.0, 0.3, 0.8]], "transition_noise": flows @ flows.T}
    system |= {"observation": [[1.0, 1, 1], [1, 0, 0]], "observation_variance": [0.0, 1.0]}
    y = np.c_[np.full(3000, 6.3), random.normal(size=3000)]
    once = y.copy()
    once[1:, 0] = np.nan
    got, expected = smooth(y=y, system=system), smooth(y=once, system=system)
    for name in ("mean", "variance", "log_likelihood"):
        close(got[name], expected[name])
    y[40, 0] += 1e-4
    with refused("out_of_range", "/y", "Step 40"):
        filter_(y=y, system=system)
    assert np.flatnonzero(filter_(y=y, system=system, gate=1e-12, outputs=["rejected"])["rejected"]).tolist() == [40]


@pytest.mark.parametrize("kind", ["independent", "correlated", "sharp", "exact", "varying", "blind"])
def test_many_readings_of_few_states_are_collapsed_only_where_that_is_right(kind, random, windows):
    """Asking for `predicted` takes them one at a time."""
    sds = {"sharp": [1e-14, *[1] * 7], "exact": [0, *[1] * 7]}.get(kind, random.uniform(1, 2, 8))
    root = np.diag(sds) + (kind == "correlated") * random.normal(size=(8, 8))
    system = {name: TREND[name] for name in ("transition", "transition_noise")} | {"observation_noise": root @ root.T}
    matrices = random.normal(size=(5, 8, 2)) if kind != "blind" else np.outer(random.normal(size=8), [0.3, 0.7])[None]
    varying = {"observation_offset": random.normal(size=(5, 8))} | (
        {"observation": matrices} if kind == "varying" else {}
    )
    system |= {} if kind == "varying" else {"observation": matrices[0]}
    request = {"y": random.normal(size=(5, 8)), "system": system, "varying": varying}
    for route in (filter_, smooth):
        got, expected = route(**request), route(**request, outputs=EVERYTHING)
        for name in ("mean", "variance", "log_likelihood"):
            close(got[name], expected[name])


UNSEEN = [
    {"transition": [[0.68, 0.24], [0.24, 0.82]], "observation": [[0.6, 0.8]]},
    {"observation": [[0.0, 1.0]]},
    {"transition": np.eye(2), "observation": [[0.3, 0.7]]},
    {"transition": np.outer([0.3, 0.7], [0.1, 0.9])},
]


@pytest.mark.parametrize("change", UNSEEN)
def test_readings_that_never_determine_the_state_are_refused(change, random):
    y = np.vstack([[np.nan], random.normal(size=(500, 1))])
    with refused("degenerate_data", "/y", "1 of the first state's 2"):
        smooth(y=y, system=TREND | change)


def test_each_series_of_a_batch_is_as_it_would_be_alone(random, windows):
    class Threaded(NumpyEngine):
        def rows_per_block(self, width):
            return 2

    y, scales = random.normal(size=(5, 9, 1)), random.uniform(1, 2, 5)
    y[random.uniform(size=y.shape) < 0.2] = np.nan
    noise = np.multiply.outer(np.outer(scales, random.uniform(1, 2, 11)), TREND["transition_noise"])
    system = {name: each for name, each in TREND.items() if name != "transition_noise"}

    def request(items):
        own = {"y": y[items], "varying": {"transition_noise": noise[items]}, "horizon": 2, "outputs": EVERYTHING}
        return own | {"system": system | {"observation_variance": scales[items, None]}}

    for engine in (NumpyEngine(), Threaded(2)):
        whole = leaves(call(engine, "series/smooth", **request(slice(None))))
        for item in range(5):
            for name, value in leaves(smooth(**request(item))).items():
                close(whole[name][item], value)
    assert smooth(**request(slice(0)))["covariance"].shape == (0, 9, 2, 2)

    y[1], noise[3, 6, 0, 0] = np.nan, -1
    got = smooth(**request(slice(None)), on_error="skip")
    errors = [(each["pointer"], each["code"]) for each in got["errors"]]
    assert errors == [("/y/1", "degenerate_data"), ("/varying/transition_noise/3", "not_positive_definite")]
    assert "At step 6" in got["errors"][1]["detail"]
    assert np.isnan(got["mean"][[1, 3]]).all()
    close(got["mean"][[0, 2, 4]], whole["mean"][[0, 2, 4]])


@pytest.mark.parametrize("name", ["observation_variance", "observation_noise"])
def test_the_noise_of_a_gap_may_be_null(name, random):
    system = {"transition": TREND["transition"], "transition_noise": np.eye(2), "observation": np.eye(2)}
    y, whole = random.normal(size=(5, 2)), np.array([[1.0, 2.0] if name.endswith("variance") else np.eye(2) + 1] * 5)
    gapped = whole.copy()
    y[2, 1] = gapped[2, 1] = gapped[2, ..., 1] = np.nan
    got, expected = (smooth(y=y, system=system, varying={name: each}, outputs=EVERYTHING) for each in (gapped, whole))
    close(got["covariance"], expected["covariance"])
    assert np.isnan(got["predicted"]["variance"][2]).tolist() == [False, True]
    with refused("not_finite", f"/varying/{name}", "Step 2"):
        smooth(y=np.nan_to_num(y), system=system, varying={name: gapped})


def test_names_follow_from_initial_to_next():
    initial = {"mean": [0, 1], "covariance_factor": [[1.0], [2.0]], "names": ["level", "slope"]}
    assert filter_(y=[[1.0]], system=TREND, initial=initial)["next"]["names"] == ["level", "slope"]


SENSOR = {"observation": [[1.0]], "observation_variance": [1.0]}
DRIFTING = SENSOR | {"drift": [[0.0]], "diffusion": [[1.0]]}
FAULTS = [
    ({"y": [1.0, 2.0, 3.0]}, "shape_mismatch", "/y"),
    ({"y": [[1.0, 2.0]]}, "shape_mismatch", "/y"),
    ({"y": []}, "degenerate_data", "/y"),
    ({"system": SENSOR}, "invalid_request", "/system/transition"),
    ({"system": LEVEL | {"observation_noise": [[1.0]]}}, "invalid_request", "/system"),
    ({"system": LEVEL | {"transition_noise": [[-1.0]]}}, "not_positive_definite", "/system/transition_noise"),
    ({"system": LEVEL | {"observation_variance": [-1.0]}}, "not_positive", "/system/observation_variance"),
    ({"system": LEVEL | {"transition": [[1e200]]}}, "out_of_range", "/y"),
    ({"system": LEVEL | {"transition": [[10.0]]}, "horizon": 400}, "out_of_range", "/y"),
    ({"varying": {"transition": [[[1.0]]] * 3}}, "invalid_request", "/varying/transition"),
    ({"varying": {"transition_offset": [[1.0]] * 3}, "horizon": 1}, "shape_mismatch", "/varying/transition_offset"),
    ({"times": [0, 1, 2]}, "invalid_request", "/system/transition"),
    ({"system": DRIFTING}, "invalid_request", "/times"),
    ({"system": DRIFTING, "times": [0, 1]}, "shape_mismatch", "/times"),
    ({"system": DRIFTING, "times": [0, 2, 1]}, "out_of_range", "/times"),
    ({"system": DRIFTING | {"drift": [[1.0]]}, "times": [0, 1, 1e300]}, "out_of_range", "/y"),
    ({"horizon": 10**12}, "too_large", ""),
]


@pytest.mark.parametrize(("change", "code", "pointer"), FAULTS)
def test_a_faulty_request_is_refused_at_its_field(change, code, pointer):
    with refused(code, pointer):
        smooth(**{"y": [[1.0], [2.0], [3.0]], "system": LEVEL} | change)


def planned(path, steps, **more):
    request = {"y": np.ones((steps, 1)), "system": DRIFTING, "times": np.arange(steps) ** 1.1} | more
    return partial(OPERATIONS[path].run, OPERATIONS[path].plan(copied(request), LIMITS), NumpyEngine())


@pytest.mark.parametrize("path", ["series/filter", "series/smooth"])
def test_the_likelihood_alone_needs_no_memory_that_grows(path):
    peaks = []
    for steps in (2, 70_000, 400_000):
        run = planned(path, steps, outputs=["log_likelihood", "next"])
        tracemalloc.start()
        run(Watch())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_one_long_series_is_stopped_on_its_way():
    checkpoint = Mock([], side_effect=[None] * 5 + [TimeoutError])
    with pytest.raises(TimeoutError):
        planned("series/smooth", 50_000)(Watch(checkpoint))


@pytest.mark.parametrize("wait", [40, 150])
def test_a_sensor_that_begins_late_still_determines_its_states(wait):
    """The two blocks are independent, and the wait only multiplies the flat start by the transition's determinant."""
    block = {"transition": [[0.5, 0.3], [1, 0]], "transition_noise": np.eye(2), "observation": [[1, 0]]}
    y, noise = np.array([[1, np.nan]] * wait + [[1, 2], [2, 3], [1, 1]]), {"observation_variance": [1]}
    level = LEVEL | {"transition_noise": [[1]]} | noise
    whole = {name: linalg.block_diag(level[name], block[name]) for name in block} | {"observation_variance": [1, 1]}
    got, first, late = (
        smooth(y=y, system=whole),
        smooth(y=y[:, :1], system=level),
        smooth(y=y[wait:, 1:], system=block | noise),
    )
    close(got["log_likelihood"], first["log_likelihood"] + late["log_likelihood"] - wait * np.log(0.3))
    close(got["mean"][wait:], np.hstack([first["mean"][wait:], late["mean"]]))


def test_exact_readings_that_reach_zero_contradict_nothing():
    line = TREND | {"transition_noise": np.zeros((2, 2)), "observation_variance": [0]}
    close(filter_(y=[[0.3], [0.2], [0.1], [0], [-0.1]], system=line)["mean"][-1], [-0.1, -0.1])
    still = LEVEL | {"transition_noise": [[0]], "observation_variance": [0]}
    close(filter_(y=[[0], [0]], system=still, initial={"mean": [-0.3], "variance": [3.7]})["mean"], [[0], [0]])


def test_a_series_resumes_exactly_while_its_prior_is_still_vague():
    system, y = TREND | {"transition_noise": 1e-8 * np.eye(2), "observation_variance": [1e-6]}, [[1], [2], [3.001]]
    initial = {"mean": [0, 0], "variance": [1e22, 1e22]}
    resumed = filter_(y=y[1:], system=system, initial=filter_(y=y[:1], system=system, initial=initial)["next"])
    close(resumed["variance"], filter_(y=y, system=system, initial=initial)["variance"][1:], 1e-9, 0)
