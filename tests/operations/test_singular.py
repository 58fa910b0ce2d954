"""Singular Gaussians and noises, against mpmath and SciPy, and the identities between routes over them."""

import mpmath
import numpy as np
import pytest
from scipy import stats

from gaussnode.engines.cpu import NumpyEngine
from tests.support.calls import call
from tests.support.gaussians import SINGULAR_FORMS, close, draw, exact, refused, rounded, singular_fields

WRITTEN = ("covariance", "covariance_cholesky", "second_moment")
LINE = {"mean": [0.0, 0.0], "covariance": [[1.0, 2.0], [2.0, 4.0]]}
SCORES = ["log_density", "mahalanobis_squared", "log_tail_probability", "observed_count", "z_scores", "imputed"]
UPDATE = ["gaussian", "log_evidence", "innovation", "mahalanobis_squared"]


def covariance_of(gaussian):
    if "covariance_cholesky" in gaussian:
        return gaussian["covariance_cholesky"] @ gaussian["covariance_cholesky"].mT
    if "second_moment" in gaussian:
        return gaussian["second_moment"] - gaussian["mean"][..., :, None] * gaussian["mean"][..., None, :]
    return gaussian["covariance"]


def on_support(random, mean, root):
    return mean + np.einsum("...ij,...j", root, random.normal(size=(*mean.shape[:-1], root.shape[-1])))


def density(post, x, gaussian):
    return post("gaussian/log-density", x=x, gaussian=gaussian, allow_singular=True)["log_density"]


def kalman(mean, covariance, matrix, y, noise):
    """In mpmath, for a predicted covariance that has an inverse."""
    mean, covariance, matrix, y, noise = (
        a if hasattr(a, "rows") else exact(a) for a in (mean, covariance, matrix, y, noise)
    )
    gain = covariance * matrix.T * (matrix * covariance * matrix.T + noise) ** -1
    return rounded(mean + gain * (y - matrix * mean)), rounded(covariance - gain * matrix * covariance)


def kernel(points, length=0.25):
    return np.exp(-0.5 * (np.subtract.outer(points, points) / length) ** 2)


@pytest.mark.parametrize("form", SINGULAR_FORMS)
@pytest.mark.parametrize("target", WRITTEN)
def test_every_covariance_form_converts_and_reads_back(post, random, form, target):
    for count, size, rank in ((20, 4, 3), (1, 70, 66), (2, 5, 1)):
        mean, root = random.normal(size=(count, size)), random.normal(size=(count, size, rank))
        root[:, 1] = root[:, 0]
        result = post("gaussian/convert", gaussian=singular_fields(form, mean, root), form=target)["gaussian"]
        again = post("gaussian/moments", gaussian=result, outputs=["mean", "covariance", "second_moment"])
        close(again["covariance"], root @ root.mT, 1e-9, 1e-10)
        close(again["second_moment"], root @ root.mT + mean[:, :, None] * mean[:, None], 1e-9, 1e-10)
        if target == "covariance_cholesky":
            assert (np.count_nonzero(result[target].any(axis=1), axis=-1) == rank).all()


@pytest.mark.parametrize("units", [[1, 1, 1], [1e-100, 1, 1e100]])
def test_how_far_below_zero_an_eigenvalue_may_be(post, units):
    def sent(eigenvalue):
        correlations = np.full((3, 3), (eigenvalue - 1) / 2) + np.eye(3) * (3 - eigenvalue) / 2
        return {"mean": np.zeros(3), "covariance": correlations * np.outer(units, units)}

    result = post("gaussian/convert", gaussian=sent(-2.9e-6))["gaussian"]
    close(np.linalg.eigvalsh(result["covariance"] / np.outer(units, units)), [0, 1.5, 1.5], 1e-5, 1e-14)
    with refused("not_positive_definite", "/gaussian/covariance", "negative"):
        post("gaussian/convert", gaussian=sent(-3.1e-6))


@pytest.mark.parametrize("form", SINGULAR_FORMS)
@pytest.mark.parametrize("known", [[3], [3, 0], [3, 0, 4]])
def test_marginal_times_conditional_is_the_joint(post, random, form, known):
    mean, root = random.normal(size=(20, 5)), random.normal(size=(20, 5, 2))
    joint, x = singular_fields(form, mean, root), on_support(random, mean, root)
    rest = np.setdiff1d(range(5), known)
    marginal = post("gaussian/marginal", gaussian=joint, indices=known)["gaussian"]
    results = post("gaussian/condition", gaussian=joint, indices=known, values=x[:, known])
    close(results["log_evidence"], density(post, x[:, known], marginal), 1e-7)
    gain = root[:, rest] @ np.linalg.pinv(root[:, known])
    close(results["gaussian"]["mean"], mean[:, rest] + np.einsum("bij,bj->bi", gain, (x - mean)[:, known]), 1e-8)
    left = root[:, rest] - gain @ root[:, known]
    close(results["gaussian"]["covariance"], left @ left.mT, 1e-8, 1e-12)
    assert results["gaussian"]["covariance"].any() == (len(known) == 1)


@pytest.mark.parametrize("form", SINGULAR_FORMS)
@pytest.mark.parametrize(("rank", "noise_rank"), [(2, 3), (1, 1), (4, 0)])
@pytest.mark.parametrize("correlated", [False, True])
def test_observe_is_affine_then_condition(post, random, form, rank, noise_rank, correlated):
    mean, root, matrix = random.normal(size=(6, 4)), random.normal(size=(6, 4, rank)), random.normal(size=(3, 4))
    noise_root = (random.normal(size=(3, 3)) if correlated else np.diag([0.5, 1, 2])) * (np.arange(3) < noise_rank)
    noise, offset, prior = noise_root @ noise_root.T, random.normal(size=3), singular_fields(form, mean, root)
    sent = {"noise_covariance": noise} if correlated else {"noise_variance": noise.diagonal()}
    y = on_support(random, on_support(random, mean, root) @ matrix.T + offset, noise_root)
    results = post("gaussian/observe", gaussian=prior, matrix=matrix, y=y, offset=offset, **sent, outputs=UPDATE)

    predicted = post("gaussian/affine", gaussian=prior, matrix=matrix, offset=offset, **sent)["gaussian"]
    close(predicted["covariance"], matrix @ root @ root.mT @ matrix.T + noise)
    close(results["innovation"], y - predicted["mean"])
    for item, (centre, spread) in enumerate(zip(*predicted.values(), strict=True)):
        close(results["log_evidence"][item], stats.multivariate_normal(centre, spread, True).logpdf(y[item]), 1e-7)
        inverse, innovation = np.linalg.pinv(spread, 1e-10), y[item] - centre
        close(results["mahalanobis_squared"][item], innovation @ inverse @ innovation, 1e-7)
    stacked = {"matrix": np.vstack([matrix, np.eye(4)]), "offset": np.pad(offset, (0, 4))}
    joint = post("gaussian/affine", gaussian=prior, **stacked, noise_covariance=np.pad(noise, (0, 4)))["gaussian"]
    expected = post("gaussian/condition", gaussian=joint, indices=[0, 1, 2], values=y)
    close(results["log_evidence"], expected["log_evidence"], 1e-7)
    for name, value in expected["gaussian"].items():
        close(results["gaussian"][name], value, 1e-6, 1e-8)


@pytest.mark.parametrize("units", [1.0, np.array([1e-90, 1e40, 1.0, 1e120])])
@pytest.mark.parametrize("correlated", [False, True])
def test_observe_against_mpmath_in_any_units(post, random, units, correlated):
    root, matrix, y = random.integers(-3, 4, (4, 3)), random.normal(size=(3, 4)), random.normal(size=3)
    noise = np.array([[1, 2, 0], [2, 4, 0], [0, 0, 0]]) if correlated else np.diag([0, 2, 0])
    mean, covariance = kalman(np.ones(4), root @ root.T, matrix, y, noise)
    units = units * np.ones(4)
    prior, own = {"mean": units, "covariance": root @ root.T * np.outer(units, units)}, units[[2, 0, 1]]
    sent = (
        {"noise_covariance": noise * np.outer(own, own)}
        if correlated
        else {"noise_variance": noise.diagonal() * own**2}
    )
    got = post("gaussian/observe", gaussian=prior, matrix=own[:, None] * matrix / units, y=y * own, **sent)["gaussian"]
    close(got["mean"] / units, mean)
    close(got["covariance"] / np.outer(units, units), covariance)


@pytest.mark.parametrize("size", [12, 20, 100])
@pytest.mark.parametrize("noise", [1e-2, 1e-10, 0.0])
def test_gaussian_process_regression_against_mpmath(post, size, noise):
    points, seen = np.linspace(0, 1, size), np.linspace(0, size - 3, 7).astype(int)
    prior, matrix, y = (
        {"mean": np.zeros(size), "covariance": kernel(points)},
        np.eye(size)[seen],
        np.sin(6 * points[seen]),
    )
    got = post("gaussian/observe", gaussian=prior, matrix=matrix, y=y, noise_variance=[noise] * 7)["gaussian"]
    crossed, own = exact(kernel(points)[seen]), exact(kernel(points[seen]) + noise * np.eye(7))
    gain = rounded(own**-1 * crossed).T
    close(got["mean"], gain @ y, 1e-8, 1e-9)
    close(got["covariance"], kernel(points) - gain @ kernel(points)[seen], 1e-8, 1e-11)
    close(got["covariance"].diagonal()[seen], noise * gain[seen, range(7)], 1e-6, 0)
    assert np.isfinite(post("gaussian/sample", gaussian=got, count=2)["x"]).all()


def test_a_product_of_gaussian_processes(post):
    points = np.linspace(0, 1, 25)
    prior = {"mean": np.sin(points), "covariance": kernel(points)}
    close(post("gaussian/product", factors=[prior, prior])["gaussian"]["covariance"], kernel(points) / 2, 0, 1e-7)


def test_a_vague_singular_prior_keeps_what_a_sharp_sensor_tells(post):
    root = 1e6 * np.array([[1.0, 0], [0, 1], [0, 1]])
    request = {"matrix": [[1, 1, 0]], "y": [3.0], "noise_variance": [1e-6]}
    for form in ("covariance", "covariance_factor"):
        prior = singular_fields(form, np.zeros(3), root)
        result = post("gaussian/observe", gaussian=prior, **request, form="covariance_cholesky")["gaussian"]
        close(np.linalg.norm([[1, 1, 0], [0, 1, -1]] @ result["covariance_cholesky"], axis=1), [1e-3, 0], 1e-6, 1e-9)
        with refused("ill_conditioned", "/form", "cholesky"):
            post("gaussian/observe", gaussian=prior, **request)
        direct = post("gaussian/observe", gaussian=prior, **request | {"matrix": [[0, 1, 0]]})["gaussian"]
        close(direct["covariance"][1:, 1:], np.full((2, 2), 1e-6), 1e-6, 0)


def test_exact_readings_of_coordinates_that_differ_greatly_in_spread(post):
    prior = {"mean": [0, 0], "covariance": np.diag([1e16, 1])}
    one = post("gaussian/observe", gaussian=prior, matrix=[[1, 1]], y=[5], noise_variance=[0])["gaussian"]
    close(one["covariance"], [[1, -1], [-1, 1]], 1e-7)
    both = post("gaussian/observe", gaussian=prior, matrix=[[1, 1], [1, 0]], y=[5, 4], noise_variance=[0, 0])
    close(both["gaussian"]["mean"], [4, 1])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("convert", {"gaussian": {"mean": [0] * 3, "covariance_cholesky": [[1, 0, 0], [1, 1e-9, 0], [0, 0, 0]]}}),
        ("affine", {"gaussian": {"mean": [0, 0], "variance": [1, 1]}, "matrix": [[1, 1], [1, 1 + 1e-9], [0, 0]]}),
        ("affine", {"gaussian": LINE, "matrix": 1e8 * np.eye(2), "noise_variance": [1e-2, 1e-2]}),
    ],
)
def test_spread_that_the_inputs_determine_is_not_rounded_away(post, path, fields):
    with refused("ill_conditioned", "/form"):
        post(f"gaussian/{path}", **fields)
    assert post(f"gaussian/{path}", **fields, form="covariance_cholesky")["gaussian"]["covariance_cholesky"][1, 1] > 0


@pytest.mark.parametrize("form", ["covariance", "covariance_cholesky"])
def test_a_constraint_may_be_repeated_but_not_contradicted(post, random, form):
    (mean, covariance), matrix = draw(random, 200, 4), np.array([[1, 0, 0, 0], [0, 1, -2, 0.3]])
    request = {"matrix": matrix, "y": [0.0, 1.0], "noise_variance": [0, 0], "form": form}
    first = post("gaussian/observe", gaussian={"mean": mean, "covariance": covariance}, **request)["gaussian"]
    assert not first["mean"][:, 0].any()
    assert not first[form][:, 0].any()
    second = post("gaussian/observe", gaussian=first, **request)
    close(covariance_of(second["gaussian"]), covariance_of(first))
    close(second["log_evidence"], np.zeros(200))
    for y in ([1e-9, 1.0], [0.0, 1.01]):
        assert len(post("gaussian/observe", gaussian=first, **request | {"y": y}, on_error="skip")["failed"]) == 200


def test_contradictions_are_out_of_range_at_the_values(post):
    vague = {"mean": [0], "variance": [1e12]}
    with refused("out_of_range", "/y/1", "contradict"):
        post("gaussian/observe", gaussian=vague, matrix=[[1], [1]], y=[[1, 1], [1, 2]], noise_variance=[0, 0])
    with refused("out_of_range", "/y"):
        post("gaussian/observe", gaussian=vague, matrix=[[1], [1]], y=[1, 2], noise_covariance=np.ones((2, 2)))
    with refused("out_of_range", "/values"):
        post("gaussian/condition", gaussian={"mean": [1, 1], "variance": [0, 1]}, indices=[0], values=[1.001])
    with refused("out_of_range", "/factors"):
        post("gaussian/product", factors=[LINE, LINE | {"mean": [0, 1]}])


def test_inputs_in_single_precision(post, random):
    mean, root = random.normal(size=(100, 4)), random.normal(size=(100, 4, 1))
    sent = {"mean": mean.astype("f4"), "covariance": (root @ root.mT).astype("f4")}
    x = on_support(random, mean, root)
    result = post("gaussian/condition", gaussian=sent, indices=[0, 1, 2], values=x[:, :3].astype("f4"))["gaussian"]
    close(result["mean"], x[:, 3:], 1e-4, 1e-4)
    close(density(post, x, sent), density(post, x, singular_fields("covariance", mean, root)), 1e-5, 1e-5)


@pytest.mark.parametrize("form", ["covariance", "covariance_cholesky"])
@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_filter_runs_on_from_a_known_state(random, form, noise):
    """Beside the two states that the noise drives are a constant, and a mode that dies away. None is on an axis."""
    turn, engine = np.linalg.qr(random.normal(size=(4, 4)))[0], NumpyEngine()
    inner = np.array([[0.9, 0.1, 0, 0.2], [0, 0.8, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0.5]])
    transition, push, matrix = turn @ inner @ turn.T, turn @ [0.3, 1, 0, 0], np.array([[1, 0, 1, 0]]) @ turn.T
    state = mean = np.ones(4)
    belief, covariance = {"mean": mean, "variance": np.zeros(4)}, np.zeros((4, 4))
    for step in range(90):
        root = np.column_stack([push, turn[:, 3] * (step == 3)])
        state = on_support(random, transition @ state, root)
        y = matrix @ state + noise**0.5 * random.normal()
        moved = {"matrix": transition, "noise_covariance": root @ root.T, "form": form}
        belief = call(engine, "gaussian/affine", gaussian=belief, **moved)["gaussian"]
        seen = {"matrix": matrix, "y": y, "noise_variance": [noise], "form": form}
        belief = call(engine, "gaussian/observe", gaussian=belief, **seen)["gaussian"]
        mean, covariance = transition @ mean, transition @ covariance @ transition.T + root @ root.T
        gain = covariance @ matrix.T / (matrix @ covariance @ matrix.T + noise)
        mean, covariance = mean + gain @ (y - matrix @ mean), covariance - gain @ matrix @ covariance
    close(belief["mean"], mean, 1e-7, 1e-7)
    close(covariance_of(belief), covariance, 1e-7, 1e-10)


@pytest.mark.parametrize("form", ["covariance", "covariance_cholesky"])
def test_a_spread_may_decay_to_nothing_but_not_underflow_at_once(post, form):
    belief, moved = {"mean": [1, 1], "variance": [1e-280, 1]}, {"matrix": np.diag([1e-5, 1]), "noise_variance": [0, 1]}
    for _ in range(6):
        belief = post("gaussian/affine", gaussian=belief, **moved, form=form)["gaussian"]
        belief = post("gaussian/observe", gaussian=belief, matrix=[[1, 1]], y=[1], noise_variance=[2], form=form)[
            "gaussian"
        ]
    close(covariance_of(belief), np.diag([0.0, 1]))
    with refused("ill_conditioned", "/form"):
        post("gaussian/affine", gaussian=LINE, matrix=1e-200 * np.eye(2))


@pytest.mark.parametrize("form", SINGULAR_FORMS)
def test_a_product_is_a_reading_of_every_coordinate(post, random, form):
    mean, root, (centre, spread) = random.normal(size=3), random.normal(size=(3, 2)), draw(random, 1, 3)
    flat, other = singular_fields(form, mean, root), {"mean": centre[0], "covariance": spread[0]}
    precision = np.linalg.inv(spread[0])
    natural = {"phi1": precision @ centre[0], "phi2": -precision / 2}
    expected = kalman(mean, exact(root) * exact(root).T / 2, np.eye(3), centre[0], spread[0])
    for factors, powers in (
        ([flat, other], [2, 1]),
        ([other, flat], [1, 2]),
        ([natural, flat, flat], [1, 1, 1]),
        ([LINE | {"mean": [9] * 3, "covariance": np.zeros((3, 3))}, other, flat, other], [0, 1.5, 2, -0.5]),
    ):
        for got, wanted in zip(
            post("gaussian/product", factors=factors, powers=powers)["gaussian"].values(), expected, strict=True
        ):
            close(got, wanted, 1e-8, 1e-10)
    with refused("not_positive_definite", "/factors", "divide"):
        post("gaussian/product", factors=[other, flat], powers=[1, -0.1])


def test_two_lines_cross_at_a_point(post):
    result = post("gaussian/product", factors=[LINE, {"mean": [3, 0], "variance": [0, 5]}])["gaussian"]
    close(result["mean"], [3, 6])
    assert not result["covariance"].any()


def test_one_seed_gives_the_same_draws_on_the_support_from_every_form(post, random):
    mean, root = random.normal(size=(20, 4)), random.normal(size=(20, 4, 2))
    root[:, 1] = -2 * root[:, 0]
    standard = np.random.Generator(np.random.SFC64(5)).standard_normal((20, 30, 4))
    lower = singular_fields("covariance_cholesky", mean, root[:, [0, 2, 1, 3]])["covariance_cholesky"][
        :, [0, 2, 1, 3], :2
    ]
    for form in WRITTEN:
        x = post("gaussian/sample", gaussian=singular_fields(form, mean, root), count=30, seed=5)["x"]
        close(x, mean[:, None] + standard[:, :, [0, 2]] @ lower.mT, 1e-7, 1e-8)
    x = post("gaussian/sample", gaussian={"mean": [1, 2], "variance": [0, 4]}, count=60, seed=5)["x"]
    close(x, [1, 2] + standard.reshape(-1, 2)[:60] * [0, 2])


@pytest.mark.parametrize("form", SINGULAR_FORMS)
def test_a_singular_p_is_infinitely_far_and_a_singular_q_is_refused(post, random, form):
    root, (mean, covariance) = random.normal(size=(60, 4, 4)), draw(random, 3, 4)
    root[1:, :, 3] = 0
    p, q = singular_fields(form, np.zeros((60, 4)), root), {"mean": mean, "covariance": covariance}
    pairs = post("gaussian/kl", p=p, q=q, pairing="all")["kl"]
    assert np.isfinite(pairs[0]).all()
    assert np.isposinf(pairs[1:]).all()
    close(post("gaussian/kl", p=p, q={name: each[1] for name, each in q.items()})["kl"], pairs[:, 1])
    with refused("not_positive_definite", "/q/covariance"):
        post("gaussian/kl", p=LINE, q=LINE)


@pytest.mark.parametrize("form", SINGULAR_FORMS)
def test_the_density_on_the_support_against_scipy(post, random, form):
    mean, root = random.normal(size=(3, 5)), random.normal(size=(3, 5, 5)) * (np.arange(5) < [[[2]], [[5]], [[3]]])
    gaussians, x = singular_fields(form, mean, root), on_support(random, np.tile(mean, (8, 1, 1)), root).reshape(24, 5)
    for gaps in (False, True):
        x[3:, 1] = np.nan if gaps else x[3:, 1]
        got = post(
            "gaussian/log-density",
            x=x,
            gaussian=gaussians,
            pairing="all",
            allow_singular=True,
            outputs=[*SCORES, "total"],
        )
        close(got["total"], got["log_density"].sum(0))
        for row, item in np.ndindex(6, 3):
            seen, covariance = ~np.isnan(x[row]), root[item] @ root[item].T
            part, deviation = covariance[seen][:, seen], (x[row] - mean[item])[seen]
            close(got["log_density"][row, item], stats.multivariate_normal(None, part, True).logpdf(deviation), 1e-8)
            solved, is_on = np.linalg.pinv(part, 1e-10) @ deviation, item in (1, row % 3)
            tail = stats.chi2.logsf(deviation @ solved, np.linalg.matrix_rank(part, 1e-10)) if is_on else -np.inf
            close(got["log_tail_probability"][row, item], tail, 1e-7)
            if is_on:
                close(got["imputed"][row, item], mean[item] + covariance[:, seen] @ solved, 1e-7)
        paired = post("gaussian/log-density", x=x[3:6], gaussian=gaussians, allow_singular=True, outputs=SCORES)
        for name, value in paired.items():
            close(value, got[name][[3, 4, 5], [0, 1, 2]])


@pytest.mark.parametrize("units", [1, np.array([1e-60, 1e60])])
def test_the_thresholds_of_allow_singular(post, units):
    def score(eigenvalue, away):
        correlations = np.array([[1, 1 - eigenvalue], [1 - eigenvalue, 1]])
        gaussian = {"mean": [0, 0], "covariance": correlations * np.outer(units, units)}
        return density(post, (1 + away * np.array([1, -1]) / 2**0.5) * units, gaussian), correlations

    limit, on_line = 2e-6**0.5, -0.5 - 0.5 * np.log(2 * np.pi * np.sum(np.ones(2) * units**2))
    for eigenvalue in (-1.9e-6, 0, 1.9e-6):
        close(score(eigenvalue, 0.99 * limit)[0], on_line, 1e-5)
        assert score(eigenvalue, 1.01 * limit)[0] == -np.inf
    got, correlations = score(2.1e-6, 0)
    close(got, stats.multivariate_normal.logpdf([1, 1], cov=correlations))
    with refused("not_positive_definite"):
        score(-2.1e-6, 0)


@pytest.mark.parametrize("spread", [{"variance": [0, 4, 1]}, {"covariance": np.diag([0, 4, 1])}])
def test_a_constant_coordinate(post, spread):
    x, gaussian = [[7, 2, None], [None, 2, 0], [7.001, 2, 0]], {"mean": [7, 0, 0]} | spread
    got = post("gaussian/log-density", x=x, gaussian=gaussian, allow_singular=True, outputs=SCORES)
    close(got["log_density"], stats.norm.logpdf(2, 0, 2) + np.array([0, stats.norm.logpdf(0), -np.inf]))
    close(got["z_scores"], [[0, 1, np.nan], [np.nan, 1, 0], [np.inf, 1, 0]])
    close(got["imputed"][:2], [[7, 2, 0]] * 2)
    close(got["log_tail_probability"], [stats.chi2.logsf(1, 1), -0.5, -np.inf])
    assert got["observed_count"].tolist() == [2, 2, 3]


@pytest.mark.parametrize(
    ("path", "fields", "pointer", "says"),
    [
        ("log-density", {"x": [1, 2]}, "/gaussian/covariance", "allow_singular"),
        ("moments", {}, "/gaussian/covariance", "`entropy`"),
        ("convert", {"form": "precision"}, "/gaussian/covariance", ""),
        ("marginal", {"indices": [1, 0], "form": "natural"}, "/form", "no precision"),
    ],
)
def test_what_a_singular_gaussian_lacks_is_refused(post, path, fields, pointer, says):
    with refused("not_positive_definite", pointer, says):
        post(f"gaussian/{path}", gaussian=LINE, **fields)


def test_all_pairs_name_a_faulty_item_beside_singular_ones(post):
    gaussians = LINE | {"covariance": [LINE["covariance"], np.eye(2).tolist(), [[2, 1], [0, 2]]]}
    with refused("not_symmetric", "/gaussian/covariance/2"):
        post("gaussian/log-density", x=[0, 0], gaussian=gaussians, pairing="all", allow_singular=True)


def test_a_definite_part_of_a_singular_gaussian_has_every_form(post):
    close(post("gaussian/marginal", gaussian=LINE, indices=[1], form="precision")["gaussian"]["precision"], [[0.25]])


def test_an_item_has_the_same_answer_beside_any_others(post, random):
    (mean, covariance), variances = draw(random, 40, 3), np.where(random.uniform(size=(40, 2)) < 0.2, 0.0, 1.0)
    covariance[::5, 2], covariance[::5, :, 2] = 0, 0
    covariance[[7, 30], 0, 0] = -1
    matrix, y = random.normal(size=(2, 3)), random.normal(size=(40, 2))

    def observed(items, **more):
        prior = {"mean": mean[items], "covariance": covariance[items]}
        return post(
            "gaussian/observe", gaussian=prior, matrix=matrix, y=y[items], noise_variance=variances[items], **more
        )

    together = observed(slice(None), on_error="skip")
    assert [each["pointer"] for each in together["errors"]] == ["/gaussian/covariance/7", "/gaussian/covariance/30"]
    for item in np.setdiff1d(range(40), together["failed"]):
        close(together["gaussian"]["covariance"][item], observed(item)["gaussian"]["covariance"], 1e-12, 1e-14)


@pytest.mark.parametrize("variance", [0.0, 1.0])
@pytest.mark.parametrize("form", ["covariance", "precision_cholesky"])
def test_offset_innovation_and_the_null_noise_of_a_null_reading(post, variance, form):
    prior = {"mean": [1.0, 2.0], "covariance": [[2.0, 0.5], [0.5, 1.0]]}
    request = {"gaussian": prior, "matrix": np.eye(2), "offset": [10, 20], "y": [[14, None]] * 2, "outputs": UPDATE[1:]}
    for noise in ({"noise_variance": [variance, None]}, {"noise_covariance": [[variance, None], [None, None]]}):
        got = post("gaussian/observe", **request, **noise, form=form)
        close(got["innovation"], [[3, np.nan]] * 2)
        close(got["mahalanobis_squared"], [9 / (2 + variance)] * 2)
        close(got["log_evidence"], [stats.norm.logpdf(3, 0, (2 + variance) ** 0.5)] * 2)
        with refused("not_finite", f"/{next(iter(noise))}", "Batch item 1"):
            post("gaussian/observe", **request | {"y": [[14, None], [14, 20]]}, **noise)


def test_many_independent_readings_form_no_matrix_of_their_own_size(post, random):
    design, variances = random.normal(size=(20_000, 3)), np.arange(20_000) % 2
    prior = {"mean": np.zeros(3), "variance": np.ones(3)}
    got = post("gaussian/observe", gaussian=prior, matrix=design, y=design @ [1, 2, 3], noise_variance=variances)
    close(got["gaussian"]["mean"], [1, 2, 3])
    volume = float(mpmath.log(mpmath.det(exact(design[::2].T @ design[::2]))))
    close(got["log_evidence"], -(14 + volume + 10_003 * np.log(2 * np.pi)) / 2)


def test_a_covariance_one_short_of_full_rank_never_passes_for_definite(post, random):
    roots = random.normal(size=(300, 5, 4))
    gaussians = {"mean": np.zeros(5), "covariance": roots @ roots.mT}
    assert len(post("gaussian/log-density", x=np.zeros(5), gaussian=gaussians, on_error="skip")["failed"]) == 300


def test_a_factor_with_a_known_coordinate_is_singular_and_not_ill_conditioned(post, random):
    roots = np.tril(random.normal(size=(100, 4, 4)))
    roots[np.arange(100), np.arange(100) % 4] = 0
    got = post("gaussian/convert", gaussian={"mean": np.zeros(4), "covariance_cholesky": roots})
    close(got["gaussian"]["covariance"], roots @ roots.mT)
