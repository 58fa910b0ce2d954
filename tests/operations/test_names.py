"""Tables and names: what has names meets by name, and gives what the same numbers give by position."""

import numpy as np
import pytest
from scipy import stats

from tests.support.gaussians import close, refused

NAMES = ["cpu", "memory", "disk"]
COVARIANCE = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, -1.0], [0.5, -1.0, 2.0]])
MEAN = np.array([1.0, 20.0, -3.0])
GAUSSIAN = {"names": NAMES, "mean": MEAN, "covariance": COVARIANCE}
TURN = [2, 0, 1]


def columns(x, names=NAMES):
    return dict(zip(names, x.T, strict=True))


def records(x, names=NAMES):
    return [{name: cell for name, cell in zip(names, row, strict=True) if cell == cell} for row in x.tolist()]


def turned(post, form):
    """The same Gaussian, with its coordinates in another order."""
    sent = {"mean": MEAN[TURN], "covariance": COVARIANCE[np.ix_(TURN, TURN)], "names": [NAMES[at] for at in TURN]}
    return post("gaussian/convert", gaussian=sent, form=form)["gaussian"]


@pytest.fixture
def x(random):
    rows = random.multivariate_normal(MEAN, COVARIANCE, 60)
    rows[5, 1] = np.nan
    return rows


@pytest.mark.parametrize("spelling", [columns, records])
@pytest.mark.parametrize(
    ("fit", "score", "held", "options", "output"),
    [
        ("gaussian/fit", "gaussian/log-density", "gaussian", {}, "imputed"),
        ("anomaly/fit", "anomaly/score", "model", {}, "z_scores"),
        ("mixture/fit", "mixture/score", "model", {"components": 2}, "log_density"),
        ("regression/fit", "regression/predict", "model", {"y": np.sin(np.arange(60.0))}, "upper"),
    ],
)
def test_a_table_in_any_order_and_case_scores_as_the_array_does(post, x, spelling, fit, score, held, options, output):
    plain, named = (post(fit, x=rows, **options)[held] for rows in (x, spelling(x)))
    assert named["names"] == NAMES
    assert "names" not in plain
    expected = post(score, x=x, outputs=[output], **{held: plain})[output]
    shuffled = spelling(x[:, TURN], ["DISK", " cpu ", "memory"])
    if spelling is columns:
        shuffled |= {"site": ["north"] * 60, "junk": {"any": [1]}, "short": [1]}
    else:
        shuffled[3] |= {"site": "north", "junk": [[1]]}
    for rows in (shuffled, x):
        close(post(score, x=rows, outputs=[output], **{held: named})[output], expected, 1e-7, 1e-9)
    close(post(score, x=spelling(x), outputs=[output], **{held: plain})[output], expected, 1e-7, 1e-9)


def test_booleans_are_numbers_and_one_record_is_a_batch(post):
    got = post("gaussian/log-density", x=[{"disk": True, "cpu": False, "memory": None}], gaussian=GAUSSIAN)
    close(got["log_density"], [stats.multivariate_normal(MEAN[::2], COVARIANCE[::2, ::2]).logpdf([0, 1])])


@pytest.mark.parametrize("form", ["covariance", "precision", "covariance_cholesky", "precision_cholesky", "natural"])
def test_two_gaussians_meet_by_name_in_every_form(post, form):
    other = turned(post, form)
    close(post("gaussian/kl", p=GAUSSIAN, q=other)["kl"], 0, 0, 1e-12)
    both = post("gaussian/product", factors=[GAUSSIAN, other])["gaussian"]
    assert both["names"] == NAMES
    close(both["mean"], MEAN)
    close(both["covariance"], COVARIANCE / 2)
    updated = post("vector-node/update-mean", x=GAUSSIAN, precision=np.eye(3), prior=other)["posterior"]
    close(updated["mean"], [MEAN[NAMES.index(name)] for name in updated["names"]])


def test_summaries_and_rows_merge_by_name(post, x):
    x = x[6:]
    first = post("gaussian/fit", x=columns(x[:20]), outputs=["summary"])["summary"]
    second = post("gaussian/fit", x=columns(x[20:40, ::-1], NAMES[::-1]), outputs=["summary"])["summary"]
    merged = post("gaussian/fit", x=columns(x[40:, TURN], ["disk", "cpu", "memory"]), summaries=[first, second])
    assert merged["gaussian"]["names"] == NAMES
    close(merged["gaussian"]["covariance"], np.cov(x.T, ddof=0))


def test_names_follow_the_coordinates_that_are_kept(post):
    kept = post("gaussian/marginal", gaussian=GAUSSIAN, indices=["Disk", "cpu"])["gaussian"]
    assert kept["names"] == ["disk", "cpu"]
    close(kept["mean"], [-3, 1])
    by_name, by_number = (post("gaussian/condition", gaussian=GAUSSIAN, indices=[at], values=[2]) for at in ("cpu", 0))
    assert by_name["gaussian"]["names"] == by_number["gaussian"]["names"] == ["memory", "disk"]
    close(by_name["gaussian"]["mean"], [20.25, -2.875])
    seen = post("gaussian/observe", gaussian=GAUSSIAN, matrix=[[1, 0, 0]], y=[1], noise_variance=[1])
    assert seen["gaussian"]["names"] == NAMES
    assert "names" not in post("gaussian/affine", gaussian=GAUSSIAN, matrix=np.eye(3))["gaussian"]


def test_names_outlast_a_skipped_item(post):
    batch = GAUSSIAN | {"covariance": np.stack([COVARIANCE, -COVARIANCE])}
    got = post("gaussian/kl", p=batch, q=turned(post, "covariance_cholesky"), on_error="skip")
    assert list(got["failed"]) == [1]
    close(got["kl"][0], 0, 0, 1e-12)
    assert post("gaussian/convert", gaussian=batch, on_error="skip")["gaussian"]["names"] == NAMES


WHOLE = {"cpu": [1, 2], "memory": [3, 4], "disk": [5, 6]}


@pytest.mark.parametrize(
    ("x", "code", "pointer", "words"),
    [
        ({"cpu": [1], "memory_": [3], "disk": [5]}, "shape_mismatch", "/x", "nearest is 'memory_'"),
        ({"cpu": [1], "disk": [5]}, "shape_mismatch", "/x", "null"),
        ({"CPU": [1], "Cpu": [1], "memory": [3], "disk": [5]}, "shape_mismatch", "/x", "could be"),
        (WHOLE | {"disk": [5]}, "shape_mismatch", "/x/disk", "1 rows"),
        (WHOLE | {"disk": 5}, "shape_mismatch", "/x/disk", "flat list"),
        (WHOLE | {"disk": ["a", "b"]}, "invalid_request", "/x/disk", "'disk' holds text"),
        (WHOLE | {"disk": [5, "n/a"]}, "invalid_request", "/x/disk/1", "'n/a'"),
        ([{"cpu": 1, "memory": 1, "disk": 1}, {"disk": [1]}], "invalid_request", "/x/1/disk", "nested"),
        ([{"cpu": 1, "memory": 1, "disk": 1}, [1, 2, 3]], "shape_mismatch", "/x/1", "not an object"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_by_name(post, x, code, pointer, words):
    with refused(code, pointer, words):
        post("gaussian/log-density", x=x, gaussian=GAUSSIAN)


@pytest.mark.parametrize(
    ("names", "code", "words"),
    [
        (["cpu", "memory"], "shape_mismatch", "2 names for 3"),
        (["cpu", "cpu", "disk"], "invalid_request", "more than once"),
        (["cpu", "memory", "net"], "shape_mismatch", "'disk'"),
    ],
)
def test_names_that_do_not_fit_are_refused(post, names, code, words):
    with refused(code, "/q/names", words):
        post("gaussian/kl", p=GAUSSIAN, q=GAUSSIAN | {"names": names})


EFFECTS = {"north": 0.0, "south": 10.0, "east": 4.0, "west": -6.0, "data": 2.0}


@pytest.fixture
def sites(random):
    site, dose = random.choice(list(EFFECTS), 600).tolist(), random.uniform(0, 5, 600)
    noise = np.where(np.array(site) == "south", 2.0, 0.5) * random.normal(size=600)
    return {"dose": dose, "site": site}, 3 * dose + np.array([EFFECTS[each] for each in site]) + noise


def test_each_category_has_its_own_mean_and_noise(post, sites):
    x, y = sites
    model = post("regression/fit", x=x, y=y)["model"]
    assert (model["names"], sorted(model["categories"]["site"])) == (["dose", "site"], sorted(EFFECTS))
    got = post("regression/predict", model=model, x={"site": [*EFFECTS, " NORTH"], "dose": [2] * 6})
    close(got["mean"], 6 + np.array([*EFFECTS.values(), 0]), 0, 0.5)
    close(np.sqrt(got["variance"]), [0.5, 2, 0.5, 0.5, 0.5, 0.5], 0.25)
    assert not got["extrapolated"].any()


def test_an_unseen_or_missing_category_has_the_spread_among_them(post, sites):
    x, y = sites
    model, effects = post("regression/fit", x=x, y=y)["model"], np.array([*EFFECTS.values()])
    got = post("regression/predict", model=model, x=[{"site": "moon", "dose": 2}, {"dose": 2}, {"site": "moon"}])
    close(got["mean"][:2], [6 + effects.mean()] * 2, 0, 0.6)
    close(got["variance"][:2], [effects.var(ddof=1) * (1 + 1 / 5), effects.var()], 0.15)
    assert got["variance"][2] > got["variance"][0] + 15
    assert got["extrapolated"].tolist() == [True, False, True]


def test_the_noise_may_have_categories_of_its_own(post, sites):
    x, y = sites
    model = post("regression/fit", x=x, y=y, z={"place": x["site"]})["model"]
    new = {"dose": [1] * 3, "site": ["north"] * 3, "place": ["north", "south", "moon"]}
    got = post("regression/predict", model=model, x=new, z=new)
    close(np.sqrt(got["variance"]), [0.5, 2, 0.66], 0.25)
    assert got["extrapolated"].tolist() == [False, False, True]


def test_a_column_keeps_its_kind_and_a_model_its_names(post, sites):
    x, y = sites
    model = post("regression/fit", x=x, y=y)["model"]
    with refused("invalid_request", "/x/site", "fit had text"):
        post("regression/predict", model=model, x={"dose": [1], "site": [1]})
    with refused("invalid_request", "/x/dose", "fit had numbers"):
        post("regression/predict", model=model, x={"dose": ["1"], "site": ["north"]})
    with refused("shape_mismatch", "/model/names", "has 6"):
        post(
            "regression/predict", model=model | {"categories": {"site": ["north"]}}, x={"dose": [1], "site": ["north"]}
        )
    with refused("too_large", "", "'row' has 5,000"):
        post("regression/fit", x={"row": list(map(str, range(5000)))}, y=np.arange(5000.0))
