"""Far origins, extreme units, fill values, and estimates that must follow what a job really costs."""

import tracemalloc

import numpy as np
import pytest
from scipy import special, stats

from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import LIMITS, call, copied
from tests.support.gaussians import close, refused

pytestmark = pytest.mark.whole_blocks


def test_many_rows_far_from_the_origin_keep_their_mean(post, random):
    centre = 1700000000.1
    x = centre + 1e-3 * random.normal(size=(100_000, 2))
    mean, ulp = centre + (x - centre).mean(0), np.spacing(centre)
    for start in (centre, 0.0):
        prior = {"mean": [start] * 2, "variance": [1e20] * 2}
        close(
            post("vector-node/update-mean", x=x, precision=1e6 * np.eye(2), prior=prior)["posterior"]["mean"],
            mean,
            0,
            ulp,
        )
        scalar = post("scalar-node/update-mean", x=x[:, 0], log_precision=14.0, prior={"mean": start, "variance": 1e20})
        close(scalar["posterior"]["mean"], mean[0], 0, 4 * ulp)
    sent = post("vector-node/messages", x=x, mean=[centre] * 2, precision=np.eye(2))
    close(sent["to_mean"]["phi1"] / 100_000, mean, 0, 4 * ulp)


@pytest.mark.parametrize("far", [1e12, -1e100])
def test_a_sharp_reading_survives_a_distant_vague_prior(post, far):
    prior = {"mean": [far], "variance": [1e6 * far**2]}
    result = post("gaussian/observe", gaussian=prior, matrix=[[1]], y=[0.0012345], noise_variance=[1e-12])
    close(result["gaussian"]["mean"], [0.0012345], 1e-9)
    close(result["log_evidence"], stats.norm.logpdf(0, far, 1e3 * abs(far)))


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("form", ["covariance_cholesky", "precision_cholesky"])
def test_a_factor_whose_square_a_double_cannot_hold(post, unit, form):
    lower = np.array([[1.0, 0.0], [0.5, 2.0]])
    plain, scaled = ({"mean": [0, 0], form: lower * size ** (1 if "cov" in form else -1)} for size in (1, unit))
    x, outputs = np.array([[1.0, 2.0], [1.0, np.nan]]), ["log_density", "z_scores"]
    expected = post("gaussian/log-density", x=x, gaussian=plain, outputs=outputs)
    for rows in (slice(1), slice(2)):
        got = post("gaussian/log-density", x=unit * x[rows], gaussian=scaled, outputs=outputs)
        close(got["z_scores"], expected["z_scores"][rows])
        close(got["log_density"], (expected["log_density"] - np.log(unit) * np.array([2, 1]))[rows])
    draws = (post("gaussian/sample", gaussian=each, count=3, seed=1)["x"] for each in (plain, scaled))
    close(next(draws), next(draws) / unit)


@pytest.mark.parametrize("fill", [9.96921e36, -1e100])
@pytest.mark.parametrize(("rows", "filled"), [(500, 1), (500, 20), (40, 1)])
def test_a_fill_value_does_not_ruin_a_model(post, random, fill, rows, filled):
    x, wrong = random.normal(size=(rows, 1)), np.isin(np.arange(rows), np.arange(filled) * 7)
    close(np.median(post("volatility/fit", y=np.where(wrong, fill, x[:, 0]))["std"]), 1.0, atol=0.3)
    line = post("regression/fit", x=x, y=np.where(wrong, fill, 2 * x[:, 0] + 0.3 * random.normal(size=rows)))
    close(line["model"]["weights"]["mean"], [0, 2], atol=0.2)
    clusters = post(
        "mixture/fit", x=np.where(wrong[:, None], fill, x + 20 * (np.arange(rows)[:, None] % 2)), components=5
    )
    close(np.sort(clusters["model"]["gaussians"]["mean"][:2, 0]), [0, 20], atol=1)


@pytest.mark.parametrize("dof", [None, 4.0])
@pytest.mark.parametrize(("variance", "y"), [(0.1, 30), (25, 1), (25, 0), (1e-3, 100), (0.3, 1e6), (0.01, 3)])
def test_a_predictive_density_in_the_tails(post, variance, y, dof):
    model = {
        "weights": {"mean": [0, 0], "variance": [1e-6] * 2},
        "noise_weights": {"mean": [0, 0], "variance": [variance, 1]},
    }
    s, noise = np.linspace(-12, 100, 40_000), stats.norm() if dof is None else stats.t(dof)
    scales, shares = np.sqrt(1e-6 / noise.var() + np.exp(s * variance**0.5)), stats.norm.logpdf(s) + np.log(s[1] - s[0])
    got = post("regression/predict", model=model | {"tail_dof": dof}, x=[0], y=y)
    close(got["log_density"], special.logsumexp(noise.logpdf(y / scales) - np.log(scales) + shares), 1e-6)
    close(np.exp(shares) @ noise.sf(got["upper"] / scales), 0.025, 1e-5)


def test_fits_with_a_null_take_what_complete_ones_do(post, random):
    e, noise, other = random.normal(size=(3, 500))
    x = np.column_stack([e, e + 5e-6 * noise, np.where(np.arange(500) == 3, np.nan, other)])
    close(post("gaussian/fit", x=x)["gaussian"]["covariance"][:2, :2], np.cov(x[:, :2].T, ddof=0))
    close(
        post("gaussian/fit", x=[[1, 2], [2, 4], [3, 6], [None, 5]], variance_floor=100)["gaussian"][
            "covariance"
        ].diagonal(),
        [100, 100],
    )
    assert post("gaussian/fit", x=np.tile(x, (10, 2)), shrinkage=[])["count"].shape == (0,)

    sound, collinear = (
        np.where(np.eye(20, 2, dtype=bool), np.nan, random.normal(size=(20, 2))),
        np.outer(range(20), [1.0, 2.0]),
    )
    collinear[3, 0] = np.nan
    plain, both = post("gaussian/fit", x=sound), post("gaussian/fit", x=[sound, collinear], shrinkage=0.5)
    close(both["gaussian"]["covariance"][0], plain["gaussian"]["covariance"] * [[1, 0.5], [0.5, 1]], 1e-7)


def test_an_empty_shard_merges(post):
    shards = [post("gaussian/fit", x=x, outputs=["summary"])["summary"] for x in ([], [[1, 2], [2, 1], [3, 6]])]
    close(post("gaussian/fit", summaries=shards)["gaussian"]["mean"], [2, 3])


def test_the_first_offender_comes_first_whatever_its_fault(post):
    with refused("not_positive_definite", "/gaussian/covariance/0") as caught:
        post(
            "gaussian/moments",
            gaussian={"mean": [0, 0], "covariance": [[[1, 2], [2, 1]], np.eye(2).tolist(), [[1, 0], [3, 1]]]},
        )
    assert caught.value.offenders[1].code == "not_symmetric"


def unit(size, *batch):
    return {"mean": np.zeros((*batch, size)), "covariance": np.eye(size) + 0.1}


def diagonal(size, *batch):
    return {"mean": np.zeros(size), "variance": np.ones((*batch, size))}


ALL = {"pairing": "all"}
CHEAP = [
    ("mixture/score", {"model": {"weights": np.ones(10_000), "gaussians": unit(48)}, "x": np.zeros((99, 48))}),
    (
        "mixture/score",
        {"model": {"weights": [1], "gaussians": diagonal(128, 100)}, "x": np.where(np.eye(8000, 128), np.nan, 1)},
    ),
    (
        "gaussian/log-density",
        {"x": np.zeros(2000), "gaussian": diagonal(2000) | {"fitted": {"count": [5] * 2000, "ddof": 0}}} | ALL,
    ),
    (
        "gaussian/log-density",
        {
            "x": [0],
            "gaussian": {"mean": [], "variance": [1], "fitted": {"count": [], "ddof": 0}},
            "outputs": ["log_tail_probability"],
        }
        | ALL,
    ),
    ("gaussian/kl", {"p": unit(40, 300), "q": unit(40, 3000)} | ALL),
    ("gaussian/marginal", {"gaussian": diagonal(1000, 700), "indices": [0]}),
    (
        "gaussian/condition",
        {"gaussian": unit(600), "indices": [0], "values": np.zeros((30_000, 1)), "outputs": ["log_evidence"]},
    ),
    ("vector-node/cost", {"x": np.zeros((1, 128)), "mean": np.zeros((1500, 128)), "precision": np.eye(128)} | ALL),
    ("vector-node/cost", {"x": unit(40, 30), "mean": unit(40, 3000), "precision": np.eye(40)} | ALL),
    (
        "vector-node/messages",
        {"x": np.zeros((20, 60)), "mean": np.zeros((3000, 60)), "precision": np.eye(60), "outputs": ["to_precision"]}
        | ALL,
    ),
    (
        "vector-node/update-precision",
        {"x": np.zeros((9, 100)), "mean": np.zeros((3000, 100)), "prior": {"dof": 100, "inverse_scale": np.eye(100)}}
        | ALL,
    ),
]


@pytest.mark.parametrize(("path", "fields"), CHEAP)
def test_a_cheap_request_is_served_within_its_estimate_of_memory(path, fields):
    job, engine = OPERATIONS[path].plan(copied(fields), LIMITS), NumpyEngine()
    tracemalloc.start()
    try:
        OPERATIONS[path].run(job, engine, Watch())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < job.estimate.memory(33) + 16 * 2**20


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("mixture/score", {"model": {"weights": np.ones(2_000_000), "gaussians": unit(48)}, "x": np.zeros(48)}),
        (
            "gaussian/log-density",
            {"x": np.zeros(4096), "gaussian": diagonal(4096) | {"fitted": {"count": np.ones(10**6), "ddof": 0}}} | ALL,
        ),
        ("gaussian/product", {"factors": [unit(1, 300_000)] + [diagonal(1)] * 5000}),
    ],
)
def test_a_small_body_that_asks_for_huge_work_is_refused(path, fields):
    with refused("too_large"):
        call(NumpyEngine(), path, **fields)
