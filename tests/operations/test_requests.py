"""The rules that hold for every route: shapes, outputs, nulls, and bad input."""

import copy
import random as stdlib_random
from functools import reduce
from operator import getitem

import numpy as np
import pytest

from gaussnode.engines.cpu import NumpyEngine
from gaussnode.errors import Refusal
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import call
from tests.support.gaussians import close, refused

G = {"mean": [0, 0], "covariance": [[1, 0], [0, 1]]}
THREE = G | {"mean": [[0, 0], [1, 1], [2, 2]]}
NODE = {"x": [[1, 2], [3, 4]], "mean": [0, 0], "precision": G["covariance"]}
MODEL = OPERATIONS["regression/predict"].example["model"]
UNBATCHED = {"indices", "count", "seed", "components", "horizon", "version", "has_z", "sum", "form", "outputs"}
UNBATCHED |= {"allow_singular"}


def leaves(value, path=()):
    if isinstance(value, dict):
        for name, each in value.items():
            yield from leaves(each, (*path, name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, each in enumerate(value):
            yield from leaves(each, (*path, index))
    else:
        yield path, value


def changed(document, path, value):
    document = copy.deepcopy(document)
    reduce(getitem, path[:-1], document)[path[-1]] = value
    return document


SINGLES = {
    "gaussian/log-density": {
        "x": [1, None],
        "gaussian": G | {"fitted": {"count": 9, "ddof": 1}},
        "outputs": ["log_density", "z_scores", "imputed", "observed_count", "log_tail_probability"],
    },
    "gaussian/statistics": {"x": [1, 2]},
    "gaussian/convert": {"gaussian": G | {"fitted": {"count": 9, "ddof": 1}}, "form": "natural"},
    "gaussian/product": {"factors": [G, G], "powers": [1, 2]},
    "gaussian/fit": {
        "x": [[1, 2], [3, 1], [0, 0]],
        "weights": [1, 2, 1],
        "ddof": 1,
        "shrinkage": 0.1,
        "summaries": [{"count": 2, "mean": [0, 1], "scatter": [[1, 0], [0, 1]], "weight": 0.5}],
    },
    "vector-node/cost": {
        "x": G,
        "mean": [1, 0],
        "precision": {"dof": 3, "inverse_scale": G["covariance"]},
        "weights": 2,
        "outputs": ["cost"],
    },
    "scalar-node/cost": OPERATIONS["scalar-node/cost"].example | {"weights": 2, "outputs": ["cost", "cost_q"]},
    **{
        f"gaussian/{name}": OPERATIONS[f"gaussian/{name}"].example
        for name in ("moments", "kl", "marginal", "condition", "affine", "observe")
    },
}
LINE = {"mean": [1, 2], "covariance": [[1, 2], [2, 4]]}
FACTOR = {"mean": [1, 2], "covariance_factor": [[1], [2]], "variance": [0, 1]}
SCORES = {"allow_singular": True, "outputs": SINGLES["gaussian/log-density"]["outputs"]}
EXACT = {"matrix": [[1, 0], [1, 1]], "offset": [0, 1], "y": [2, None], "outputs": ["gaussian", "innovation"]}
SINGULARS = [
    ("gaussian/log-density", {"x": [2, None], "gaussian": LINE | {"fitted": {"count": 9, "ddof": 1}}} | SCORES),
    ("gaussian/log-density", {"x": [2, 4], "gaussian": {"mean": [2, 2], "variance": [0, 1]}} | SCORES),
    ("gaussian/log-density", {"x": [2, 4], "gaussian": {"mean": [1, 2], "covariance_factor": [[1], [2]]}} | SCORES),
    ("gaussian/log-density", {"x": [None, 3], "gaussian": FACTOR, "outputs": SCORES["outputs"]}),
    ("gaussian/moments", {"gaussian": {"mean": [1, 2], "second_moment": [[2, 4], [4, 8]]}, "outputs": ["covariance"]}),
    ("gaussian/convert", {"gaussian": LINE, "form": "covariance_cholesky"}),
    ("gaussian/kl", {"p": LINE, "q": FACTOR}),
    ("gaussian/kl", {"p": FACTOR, "q": FACTOR}),
    ("gaussian/marginal", {"gaussian": FACTOR | {"variance": [0, 0]}, "indices": [1, 0]}),
    ("gaussian/condition", {"gaussian": LINE, "indices": [1], "values": [3]}),
    ("gaussian/affine", {"gaussian": LINE, "matrix": [[1, 0], [2, -1]], "noise_variance": [1, 0]}),
    ("gaussian/observe", {"gaussian": FACTOR, "noise_variance": [0, None]} | EXACT),
    ("gaussian/observe", {"gaussian": LINE, "noise_covariance": LINE["covariance"]} | EXACT | {"y": [2, 7]}),
    ("gaussian/product", {"factors": [LINE, G, LINE, FACTOR], "powers": [1, 2, 1, -0.1]}),
    (
        "gaussian/sample",
        {"gaussian": FACTOR | {"covariance_factor": [[0], [0]], "variance": [0, 0]}, "count": 2, "seed": 1},
    ),
    ("gaussian/sample", {"gaussian": LINE | {"covariance": [[0, 0], [0, 0]]}, "count": 2, "seed": 1}),
]


@pytest.mark.parametrize(("path", "sent"), [*SINGLES.items(), *SINGULARS])
@pytest.mark.parametrize("length", [0, 1, 3, 20])
def test_a_batch_axis_on_any_field_gives_one_on_every_result(post, path, sent, length):
    request = sent | ({"outputs": ["x"]} if path == "gaussian/sample" else {})
    single = dict(leaves(post(path, **request)))
    for place, value in leaves(request):
        if (place[-1] in UNBATCHED and "fitted" not in place and "summaries" not in place) or (
            not length and path in ("gaussian/fit", "gaussian/statistics") and place[0] in ("x", "weights")
        ):
            continue
        batched = dict(leaves(post(path, **changed(request, place, [value] * length))))
        for name, expected in single.items():
            close(batched[name], np.broadcast_to(expected, (length, *np.shape(expected))))


@pytest.mark.parametrize(
    ("x", "gaussian", "shape", "total"),
    [
        ([1, 2], G, (), ()),
        ([[1, 2]], G, (1,), ()),
        ([1, 2], THREE, (3,), (3,)),
        ([[1, 2]] * 4, THREE, (4, 3), (3,)),
        ([], THREE, (0, 3), (3,)),
        ([[1, None]], G | {"mean": []}, (1, 0), (0,)),
    ],
)
def test_all_pairs_lack_the_axis_of_a_side_with_no_batch(post, x, gaussian, shape, total):
    results = post(
        "gaussian/log-density",
        x=x,
        gaussian=gaussian,
        pairing="all",
        outputs=["log_density", "total", "imputed", "log_tail_probability"],
    )
    assert (results["log_density"].shape, results["total"].shape, results["imputed"].shape) == (
        shape,
        total,
        (*shape, 2),
    )
    if None not in np.ravel(x):
        costs = post(
            "vector-node/cost",
            x=x,
            mean=gaussian["mean"],
            precision=G["covariance"],
            pairing="all",
            weights=np.ones(shape),
        )
        close(costs["cost"], -results["log_density"])
        assert post("gaussian/kl", p=G | {"mean": x}, q=gaussian, pairing="all")["kl"].shape == shape


@pytest.mark.parametrize("x", [[], [[1, 2]], [[1, 2], [0, 1]]])
def test_what_goes_to_a_belief_has_its_batch_axis(post, x):
    node = {"x": x, "mean": [[0, 0]], "precision": G["covariance"]}
    sent = post("vector-node/messages", **node, outputs=["to_mean", "to_precision", "to_x"])
    assert [sent[name]["phi1"].shape for name in ("to_mean", "to_precision", "to_x")] == [(1, 2), (2, 2), (len(x), 2)]
    assert sent["to_precision"]["phi2"] == len(x) / 2
    close(
        post("vector-node/update-mean", x=x, precision=G["covariance"], prior=G)["posterior"]["covariance"],
        np.eye(2) / (1 + len(x)),
    )
    prior = {"concentration": [[1, 1]], "rate": [1, 1]}
    assert post("vector-node/update-precision", x=x, mean=[0, 0], prior=prior)["kl"].shape == (1,)
    numbers = [row[0] for row in x]
    gradients = post("scalar-node/gradients", x=numbers, mean={"mean": [0.0], "variance": 1.0}, log_precision=0.0)
    assert {path: value.shape for path, value in leaves(gradients)} == {
        ("x",): (len(x),),
        ("mean", "mean"): (1,),
        ("mean", "variance"): (),
        ("log_precision",): (),
    }
    for route, other in (("update-mean", "log_precision"), ("update-log-precision", "mean")):
        assert post(f"scalar-node/{route}", x=numbers, prior={"mean": 0, "variance": 1}, **{other: 0})["kl"].shape == ()


@pytest.mark.parametrize("path", OPERATIONS)
def test_each_output_can_be_asked_for_alone(post, path):
    example = OPERATIONS[path].example
    whole = post(path, **example | {"outputs": None})
    for name in whole:
        alone = post(path, **example | {"outputs": [name, name]})
        assert list(alone) == [name]
        for (_, got), (_, expected) in zip(leaves(alone), leaves(whole[name]), strict=True):
            assert got == expected if isinstance(got, str) else close(got, expected) is None


BAD = [
    ("gaussian/log-density", {"x": [[1, 2], [3]]}, "shape_mismatch", "/x/1", "ragged"),
    ("gaussian/log-density", {"x": [1, 2, 3]}, "shape_mismatch", "/x", "D = 2"),
    ("gaussian/log-density", {"x": 1}, "shape_mismatch", "/x", "a number"),
    ("gaussian/log-density", {"x": [[[1, 2]]]}, "shape_mismatch", "/x", "(B, D)"),
    ("gaussian/log-density", {"x": [[]]}, "shape_mismatch", "/x", "empty"),
    ("gaussian/log-density", {"x": [[1, 2], [True, 2]]}, "invalid_request", "/x/1", "boolean"),
    ("gaussian/log-density", {"x": ["1", 2]}, "invalid_request", "/x", "string"),
    ("gaussian/log-density", {"x": [[1, 2], [1, np.inf]]}, "not_finite", "/x/1", "[1][1]"),
    ("gaussian/log-density", {"gaussian": THREE}, "shape_mismatch", "/x", '"pairing": "all"'),
    ("gaussian/log-density", {"gaussian": G | {"mean": [0, None]}}, "not_finite", "/gaussian/mean", "null"),
    (
        "gaussian/log-density",
        {"gaussian": G | {"covariance": [[1, 0, 0], [0, 1, 0]]}},
        "shape_mismatch",
        "/gaussian/covariance",
        "",
    ),
    (
        "gaussian/log-density",
        {"gaussian": G | {"precision": G["covariance"]}},
        "invalid_request",
        "/gaussian",
        "exactly one",
    ),
    (
        "gaussian/log-density",
        {"gaussian": {"mean": [0], "covarience": [[1]]}},
        "invalid_request",
        "/gaussian/covarience",
        "`covariance`",
    ),
    (
        "gaussian/log-density",
        {"gaussian": {"mean": [0, 0], "variance": [[1, 1], [1, 0]]}},
        "not_positive",
        "/gaussian/variance/1",
        "above 0",
    ),
    (
        "gaussian/log-density",
        {"gaussian": {"phi1": [0, 0], "phi2": G["covariance"]}},
        "not_positive_definite",
        "/gaussian/phi2",
        "minus half",
    ),
    ("gaussian/log-density", {"gaussian": [G]}, "invalid_request", "/gaussian", "object"),
    ("gaussian/log-density", {"outputs": ["density"]}, "invalid_request", "/outputs/0", "log_density"),
    ("gaussian/log-density", {"a/b~": None}, "invalid_request", "/a~1b~0", "unknown"),
    ("gaussian/moments", {"gaussian": G | {"mean": [1e200, 0]}}, "out_of_range", "", "second_moment[0][0]"),
    ("gaussian/statistics", {"sum": False, "weights": [1, 1]}, "invalid_request", "/weights", "ignored"),
    ("gaussian/marginal", {"indices": [0, 0]}, "invalid_request", "/indices/1", "repeated"),
    ("gaussian/marginal", {"indices": [-1]}, "out_of_range", "/indices/0", "0 to 2"),
    ("gaussian/marginal", {"indices": [0.5]}, "invalid_request", "/indices/0", "whole"),
    ("gaussian/marginal", {"indices": []}, "shape_mismatch", "/indices", "empty"),
    ("gaussian/condition", {"indices": [0, 1, 2], "values": [1, 2, 3]}, "out_of_range", "/indices", "at least one"),
    ("gaussian/condition", {"values": [1]}, "shape_mismatch", "/values", "M = 2"),
    ("gaussian/observe", {"noise_covariance": [[1]]}, "invalid_request", "", "exactly one"),
    ("gaussian/product", {"powers": [1]}, "shape_mismatch", "/powers", "2 factors"),
    (
        "gaussian/product",
        {"factors": [G, G | {"covariance": [[1, 2], [2, 1]]}]},
        "not_positive_definite",
        "/factors/1/covariance",
        "",
    ),
    ("gaussian/sample", {"count": 10**12}, "too_large", "", "MAX_RESULT_NUMBERS"),
    ("gaussian/sample", {"count": True}, "invalid_request", "/count", ""),
    ("gaussian/sample", {"seed": 2**53}, "out_of_range", "/seed", ""),
    ("gaussian/fit", {"x": []}, "degenerate_data", "/x", ""),
    ("gaussian/fit", {"weights": [1, 1, -1, 1, 1]}, "not_positive", "/weights/2", ""),
    ("gaussian/fit", {"shrinkage": 2}, "out_of_range", "/shrinkage", ""),
    ("gaussian/fit", {"x": np.ones((1, 5000))}, "too_large", "", "MAX_DIMENSION"),
    (
        "gaussian/log-density",
        {
            "x": np.ones((10**6, 2)),
            "gaussian": G | {"mean": np.ones((10**6, 2))},
            "pairing": "all",
            "outputs": ["total"],
        },
        "too_large",
        "",
        "MAX_WORK",
    ),
    (
        "vector-node/cost",
        {"precision": {"dof": [3, 1, 3], "inverse_scale": G["covariance"]}},
        "out_of_range",
        "/precision/dof/1",
        "D − 1",
    ),
    ("vector-node/cost", {"precision": {"dof": 3, "rate": [1, 1]}}, "invalid_request", "/precision", ""),
    (
        "vector-node/cost",
        {"mean": THREE, "pairing": "all", "weights": [1, 1, 1]},
        "shape_mismatch",
        "/weights",
        "(3, 3)",
    ),
    ("scalar-node/cost", {"x": {"mean": 0, "variance": 0}}, "not_positive", "/x/variance", ""),
    (
        "scalar-node/cost",
        {"log_precision": {"mean": 1, "mean_exp": [3, 2.7]}},
        "out_of_range",
        "/log_precision/mean_exp/1",
        "",
    ),
    ("mixture/fit", {"x": [[None, 2], [None, 1]]}, "degenerate_data", "/x", "null"),
    (
        "mixture/score",
        {"model": {"weights": [1, 1], "gaussians": THREE}, "x": [0, 0]},
        "shape_mismatch",
        "/model/gaussians/mean",
        "",
    ),
    ("mixture/fit", {"weights": [0.125] * 8}, "degenerate_data", "/weights", "count rows"),
    ("mixture/score", {"model": {"model": {}, "cost": 1}}, "invalid_request", "/model/model", "whole result"),
    (
        "gaussian/log-density",
        {"gaussian": G | {"fitted": {"count": 2.0000001, "ddof": 0}}},
        "out_of_range",
        "/gaussian/fitted/count",
        "weights",
    ),
    (
        "gaussian/affine",
        {"matrix": [[1, 0], [0, 1], [1, 1]], "noise_covariance": None, "form": "precision"},
        "not_positive_definite",
        "/form",
        "add noise",
    ),
    ("gaussian/fit", {"weights": [{"a": 1}]}, "invalid_request", "/weights/0", "only rows of data"),
    ("gaussian/affine", {"noise_variance": [1, 1]}, "invalid_request", "", "exactly one"),
    ("gaussian/observe", {"noise_variance": [-1]}, "not_positive", "/noise_variance", "0 or more"),
    ("gaussian/convert", {"gaussian": G | {"covariance_factor": [[1], [1]]}}, "invalid_request", "/gaussian", "one of"),
    (
        "gaussian/convert",
        {"gaussian": {"mean": [0, 0], "covariance_factor": [[1, 1]]}},
        "shape_mismatch",
        "/gaussian/covariance_factor",
        "(D, R)",
    ),
    ("regression/predict", {"x": [[1], [1e4]]}, "out_of_range", "/x/1", "outside the data"),
    ("regression/fit", {"y": [1, 2]}, "shape_mismatch", "/y", "N = 8"),
    ("regression/predict", {"z": [1]}, "invalid_request", "/z", "ignored"),
    ("regression/predict", {"model": MODEL | {"has_z": True}}, "invalid_request", "/z", ""),
    ("regression/predict", {"model": MODEL | {"version": 3}}, "out_of_range", "/model/version", ""),
    ("regression/predict", {"model": MODEL | {"version": 2}}, "invalid_request", "/model/x_range", "needs"),
    ("regression/predict", {"x": [1, 2]}, "shape_mismatch", "/x", "1 columns"),
    ("volatility/fit", {"y": [[1, 2, 3, 5], [None] * 4]}, "degenerate_data", "/y/1", "4 are gaps"),
]


@pytest.mark.parametrize(("path", "change", "code", "pointer", "says"), BAD)
def test_bad_input_is_refused_with_its_place(post, path, change, code, pointer, says):
    with refused(code, pointer, says):
        post(path, **OPERATIONS[path].example | change)


ODD = [0, -1, 1, 2.5, 1e-320, 1e-200, 1e-30, 1e30, 1e160, 1.7e308, -1.7e308, None]


def mutated(random, value):
    match random.randrange(8):
        case 0:
            return random.choice([[], [[]], {}, "a", True, [value], [value] * 3, None, random.choice(ODD)])
        case 1 | 2 if isinstance(value, list) and not isinstance(value[0], str):
            with np.errstate(all="ignore"):
                return (np.array(value, float) * (random.choice(ODD) or 0)).tolist()
    if isinstance(value, list):
        at = random.randrange(len(value))
        return [*value[:at], mutated(random, value[at]), *value[at + 1 :]]
    return random.choice(ODD)


@pytest.mark.parametrize("path", OPERATIONS)
def test_any_odd_request_is_answered_without_nan_or_refused(path):
    random, engine, answered = stdlib_random.Random(path), NumpyEngine(), 0
    for _ in range(120 if OPERATIONS[path].streams else 600):
        singulars = [each for route, each in SINGULARS if route == path]
        request = base = random.choice(
            [OPERATIONS[path].example, SINGLES.get(path, OPERATIONS[path].example), *singulars]
        )
        for place, value in random.choices(list(leaves(base)), k=random.choice([1, 1, 2, 3])):
            request = changed(request, place, mutated(random, value))
        try:
            results = call(engine, path, **request)
        except Refusal:
            continue
        answered += 1
        exempt = ("kind", "z_scores", "innovation", "tail_dof", "rows", "axes", "along")
        exempt += ("log_density",) * (path == "volatility/score")
        # Before the first reading, a diffuse state is undetermined.
        exempt += ("mean", "variance") * (path == "series/filter" and request["y"][0] == [None])
        assert not any(np.isnan(value).any() for place, value in leaves(results) if place[-1] not in exempt)
        if "gaussian" in results and path != "gaussian/product":
            call(engine, "gaussian/moments", gaussian=results["gaussian"], outputs=["mean"])
    assert answered > 10
