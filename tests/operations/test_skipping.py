"""`"on_error": "skip"`, against the same request without its bad items."""

import asyncio
import json
from functools import cache, partial, reduce
from operator import getitem

import numpy as np
import pytest

from gaussnode.batching.watch import Watch
from gaussnode.engines.cpu import NumpyEngine
from gaussnode.errors import MAX_OFFENDERS, Refusal
from gaussnode.operations.catalogue import OPERATIONS
from tests.support.calls import LIMITS, call, copied
from tests.support.gaussians import close, refused

SPREAD, INDEFINITE, LOPSIDED = [[2.0, 0.6], [0.6, 1.0]], [[1, 2], [2, 1]], [[2, 1], [0, 2]]
G = {"mean": [1.0, -2.0], "covariance": SPREAD}
FITTED = G | {"fitted": {"count": 9, "ddof": 1}}
ROWS = [[1.0, 2.0], [2.0, 3.5], [3.0, 1.0], [4.0, 4.5], [2.5, 2.0]]
SUMMARY = {"count": 4, "mean": [0.5, 1.0], "scatter": SPREAD, "weight": 0.5}
POINT, SCALAR = {"x": [0.5, -1.0], "weights": 2.0}, {"mean": 0.5, "variance": 2.0}
WISHART = {"dof": 4.0, "inverse_scale": SPREAD}
# For each route: how its example becomes a request with no batch axis, and the fields that may then be given one.
ROUTES = {
    "gaussian/log-density": ({"x": [0.5, None], "gaussian": FITTED}, "/x /gaussian/covariance /gaussian/fitted/count"),
    "gaussian/moments": ({"gaussian": G}, "/gaussian/mean /gaussian/covariance"),
    "gaussian/convert": ({"gaussian": FITTED}, "/gaussian/mean /gaussian/covariance /gaussian/fitted/count"),
    "gaussian/statistics": (POINT, "/x /weights"),
    "gaussian/kl": ({}, "/p/mean /p/covariance /q/variance"),
    "gaussian/probability": (
        {"gaussian": G, "lower": None, "upper": [2.0, -1.5]},
        "/gaussian/mean /gaussian/covariance",
    ),
    "gaussian/marginal": ({"gaussian": FITTED, "indices": [1]}, "/gaussian/mean /gaussian/covariance"),
    "gaussian/condition": ({"gaussian": G, "indices": [1], "values": [2.0]}, "/values /gaussian/covariance"),
    "gaussian/affine": ({}, "/matrix /gaussian/covariance /noise_covariance"),
    "gaussian/observe": ({}, "/y /gaussian/covariance /matrix /noise_variance"),
    "gaussian/product": ({"factors": [G, G], "powers": [1, 2]}, "/factors/0/mean /factors/1/covariance /powers"),
    "gaussian/sample": ({}, "/gaussian/mean /gaussian/covariance"),
    "gaussian/fit": ({"x": ROWS, "summaries": [SUMMARY] * 2, "ddof": 1}, "/x /summaries/1/scatter /ddof"),
    "vector-node/cost": (POINT, "/x /mean/covariance /precision/dof /weights"),
    "vector-node/messages": (POINT, "/x /mean/covariance /precision/inverse_scale /weights"),
    "vector-node/update-mean": (POINT | {"prior": G}, "/x /precision/inverse_scale /prior/covariance /weights"),
    "vector-node/update-precision": (POINT, "/x /mean/covariance /prior/inverse_scale /weights"),
    "scalar-node/cost": ({"weights": 2.0}, "/x/mean /x/variance /mean /weights"),
    "scalar-node/gradients": ({"weights": 2.0}, "/x/mean /x/variance /mean /log_precision/variance /weights"),
    "scalar-node/update-mean": ({"x": 0.3, "prior": SCALAR}, "/x /prior/variance"),
    "scalar-node/update-log-precision": ({"x": 0.3, "prior": SCALAR}, "/x /prior/variance"),
    "anomaly/score": ({"x": [21.0, None]}, "/x"),
    "mixture/score": ({"x": [1.0]}, "/x"),
    "regression/predict": ({"x": [2.5], "y": 6.0}, "/x /y"),
    "volatility/fit": ({"max_iterations": 2, "heavy_tails": False}, "/y"),
    "series/filter": ({}, "/y /system/transition_noise /system/observation_variance"),
    "series/smooth": ({"initial": {"mean": [4.0], "variance": [9.0]}}, "/y /system/observation /initial/variance"),
    "series/fit": ({"max_iterations": 2}, "/y /system/transition_noise"),
    "volatility/score": ({}, "/y /model/innovation_std /model/state/variance"),
}
FIELDS = [(path, pointer) for path, (_, pointers) in ROUTES.items() for pointer in pointers.split()]
MATRICES = [(path, pointer) for path, pointer in FIELDS if pointer.endswith(("covariance", "scatter", "scale"))]
on_cpu = partial(call, NumpyEngine())


def leaves(value, pointer=""):
    if not isinstance(value, dict):
        return {pointer: np.array(value, float)}
    parts = (leaves(each, f"{pointer}/{name}") for name, each in value.items() if name != "kind")
    return {at: leaf for part in parts for at, leaf in part.items()}


def slot(request, pointer):
    *steps, last = (int(step) if step.isdigit() else step for step in pointer.split("/")[1:])
    return reduce(getitem, steps, request), last


class Batch:
    """A route's request for every output, with `length` different items in the fields at `pointers`."""

    def __init__(self, path, pointers=None, length=5, **change):
        self.path, self.length, self.arrays = path, length, {}
        outputs = {"outputs": list(OPERATIONS[path].result.fields)}
        self.single, random = OPERATIONS[path].example | outputs | ROUTES[path][0] | change, np.random.default_rng(7)
        for pointer in (pointers or ROUTES[path][1]).split():
            value = np.array(getitem(*slot(self.single, pointer)), float)
            self.arrays[pointer] = np.multiply.outer(random.uniform(1, 2, length), value)
        self.sound = copied(self.request())

    def spoil(self, pointer, items, value):
        self.arrays[pointer][items] = value
        return self

    def request(self, items=slice(None), **change):
        request = copied(self.single | change)
        for pointer, values in self.arrays.items():
            parent, name = slot(request, pointer)
            parent[name] = values[items].copy()
        return request

    def check(self, post, bad):
        """Skip, and compare with the request that lacks the `bad` items. Returns the pointers and codes."""
        good = np.setdiff1d(np.arange(self.length), bad)
        answer = post(self.path, **self.request(on_error="skip"))
        assert answer.pop("failed").tolist() == list(bad)
        errors, got = answer.pop("errors"), leaves(answer)
        expected, whole = leaves(post(self.path, **self.request(good))), leaves(on_cpu(self.path, **self.sound))
        assert list(got) == list(expected)
        for name, value in expected.items():
            if whole[name].shape[:1] != (self.length,) or value.shape[:1] != (len(good),):
                close(got[name], value)
                continue
            assert got[name].shape == whole[name].shape or name == "/cost_trace"
            assert np.isnan(got[name][bad]).all()
            # Each item keeps the draws of its place in the batch that was sent.
            close(got[name][good], whole[name][good] if self.path == "gaussian/sample" else value)
        return [(each["pointer"], each["code"]) for each in errors]

    def offenders(self, post, **change):
        with pytest.raises(Refusal) as caught:
            post(self.path, **self.request(**change))
        return [(each.pointer, each.code) for each in caught.value.offenders]


def test_every_route_with_a_batch_takes_the_field():
    takers = {path for path, each in OPERATIONS.items() if "on_error" in each.request.model_fields}
    assert takers == set(ROUTES) == set(OPERATIONS) - {"anomaly/fit", "mixture/fit", "regression/fit", "graph/fit"}


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_clean_batch_is_as_with_fail(path, length):
    batch = Batch(path, length=length)
    answer = on_cpu(path, **batch.request(on_error="skip"))
    assert (answer.pop("failed").tolist(), answer.pop("errors")) == ([], [])
    np.testing.assert_equal(answer, on_cpu(path, **batch.request(on_error="fail")))


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_skips(post, path):
    batch = Batch(path).spoil(ROUTES[path][1].split()[0], [0, 3], np.inf)
    assert batch.check(post, [0, 3]) == batch.offenders(post)


@pytest.mark.parametrize(("path", "pointer"), FIELDS)
@pytest.mark.parametrize("bad", [[1], [0, 1, 3, 4], [0, 1, 2, 3, 4]], ids=["some", "one left", "none left"])
def test_one_field_alone_may_have_the_batch(path, pointer, bad):
    """So the other fields are shared, and what goes to them is a sum over the items that are left."""
    batch = Batch(path, pointer).spoil(pointer, bad, -np.inf)
    assert batch.check(on_cpu, bad)[: len(bad)] == batch.offenders(on_cpu)[: len(bad)]


@pytest.mark.parametrize(("path", "pointer"), MATRICES)
@pytest.mark.parametrize("alone", [False, True])
def test_faulty_matrices_are_found_in_every_block(post, path, pointer, alone):
    bad = [0, 16, 17, 34]
    batch = Batch(path, pointer if alone else None, 35)
    batch.spoil(pointer, bad[::2], INDEFINITE).spoil(pointer, bad[1::2], LOPSIDED)
    codes = ["not_positive_definite", "not_symmetric"] * 2
    expected = [(f"{pointer}/{item}", code) for item, code in zip(bad, codes, strict=True)]
    assert batch.check(post, bad) == batch.offenders(post) == expected


FAULTS = [
    ("gaussian/moments", {}, "/gaussian/mean", [0, np.nan], "not_finite"),
    ("gaussian/kl", {}, "/q/variance", [1, -1], "not_positive"),
    ("vector-node/cost", {}, "/weights", -1, "not_positive"),
    ("scalar-node/gradients", {}, "/x/variance", 0, "not_positive"),
    ("gaussian/moments", {}, "/gaussian/mean", [1e200, 0], "out_of_range"),
    ("gaussian/statistics", {"sum": False, "weights": None}, "/x", [1e200, 0], "out_of_range"),
    ("gaussian/log-density", {}, "/gaussian/fitted/count", 0.5, "out_of_range"),
    ("gaussian/product", {}, "/powers", [1, -2], "not_positive_definite"),
    ("gaussian/fit", {"summaries": []}, "/x", 1, "degenerate_data"),
    ("gaussian/fit", {"summaries": [], "x": [*ROWS, [1, None]]}, "/x", [1, np.nan], "degenerate_data"),
    ("vector-node/cost", {}, "/precision/dof", 0.5, "out_of_range"),
    ("scalar-node/cost", {"log_precision": {"mean": 0, "mean_exp": 1}}, "/log_precision/mean_exp", 0.5, "out_of_range"),
    ("mixture/score", {}, "/x", 1e200, "out_of_range"),
    ("regression/predict", {}, "/x", 1e4, "out_of_range"),
    ("volatility/fit", {"heavy_tails": "auto"}, "/y", np.nan, "degenerate_data"),
]


@pytest.mark.parametrize(("path", "change", "pointer", "value", "code"), FAULTS)
def test_each_kind_of_fault_is_named_as_with_fail(post, path, change, pointer, value, code):
    batch = Batch(path, pointer, **change).spoil(pointer, [1, 4], value)
    errors = batch.check(post, [1, 4])
    assert errors == batch.offenders(post)
    assert [each for _, each in errors] == [code] * 2


@pytest.mark.parametrize(("path", "change", "pointer", "value", "code"), FAULTS)
@pytest.mark.parametrize("length", [2, 3])
def test_a_fault_after_another_keeps_its_own_index(path, change, pointer, value, code, length):
    """In a batch of 2 it is the only item left, and looks like what a batch shares."""
    batch = Batch(path, pointer, length, **change).spoil(pointer, 1, value)
    (second,) = batch.offenders(on_cpu)
    assert batch.spoil(pointer, 0, np.inf).check(on_cpu, [0, 1])[-1] == second == (second[0], code)


def test_faults_of_every_stage_are_listed_in_the_order_of_their_items(post):
    batch = Batch("gaussian/moments", length=40).spoil("/gaussian/mean", [2, 39], 1e200)
    batch.spoil("/gaussian/covariance", [7, 20], INDEFINITE).spoil("/gaussian/mean", [20, 21], np.nan)
    assert batch.check(post, [2, 7, 20, 21, 39]) == [
        ("", "out_of_range"),
        ("/gaussian/covariance/7", "not_positive_definite"),
        ("/gaussian/mean/20", "not_finite"),
        ("/gaussian/mean/21", "not_finite"),
        ("", "out_of_range"),
    ]
    errors = post(batch.path, **batch.request(on_error="skip"))["errors"]
    assert [each["detail"].partition(":")[0] for each in errors] == [f"Batch item {n}" for n in (2, 7, 20, 21, 39)]


@pytest.mark.parametrize(
    ("pointer", "value"),
    [("/gaussian/mean", np.nan), ("/gaussian/mean", 1e200), ("/gaussian/covariance", INDEFINITE)],
)
def test_failed_has_every_item_and_errors_the_first_hundred(post, pointer, value):
    bad = list(range(0, 250, 2))
    batch = Batch("gaussian/moments", length=250).spoil(pointer, bad, value)
    errors = batch.check(post, bad)
    assert (errors, len(errors)) == (batch.offenders(post), MAX_OFFENDERS)


@pytest.mark.parametrize("path", ROUTES)
def test_any_output_alone_comes_with_failed_and_errors(path):
    batch = Batch(path).spoil(ROUTES[path][1].split()[0], [0, 1, 3, 4], np.inf)
    whole = on_cpu(path, **batch.request(on_error="skip"))
    for name in OPERATIONS[path].result.fields:
        alone = on_cpu(path, **batch.request(on_error="skip", outputs=[name]))
        assert list(alone) == [name, "failed", "errors"]
        assert (alone["failed"].tolist(), alone["errors"]) == ([0, 1, 3, 4], whole["errors"])
        for got, expected in zip(leaves(alone[name]).values(), leaves(whole[name]).values(), strict=True):
            close(got, expected)


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("gaussian/log-density", ["observed_count"]),
        ("mixture/score", ["component"]),
        ("volatility/fit", ["iterations", "converged", "outlier", "ignored"]),
    ],
)
def test_integers_and_booleans_keep_their_type_beside_nulls(post, path, names):
    batch = Batch(path, length=3).spoil(ROUTES[path][1].split()[0], 1, np.inf)
    answer, whole = post(path, **batch.request(on_error="skip")), post(path, **batch.sound)
    for name in names:
        first, _, last = whole[name].tolist()
        assert json.dumps(answer[name].tolist()) == json.dumps([first, np.full(np.shape(first), None).tolist(), last])


@pytest.mark.parametrize("bad", [[1], [0, 1]])
def test_a_seed_that_was_not_sent_gives_the_same_draws_again(post, bad):
    batch = Batch("gaussian/sample", length=3, seed=None).spoil("/gaussian/covariance", bad, INDEFINITE)
    answer = post(batch.path, **batch.request(on_error="skip"))
    expected = post(batch.path, **batch.sound | {"seed": int(answer["seed"])})["x"]
    expected[bad] = np.nan
    close(answer["x"], expected)


@pytest.mark.parametrize("bad", [[1], [0, 1, 3, 4]])
def test_a_fit_with_gaps_keeps_its_effective_counts(post, bad):
    batch = Batch("gaussian/fit", x=[*ROWS, [1, None]]).spoil("/ddof", bad, -1)
    assert batch.check(post, bad) == batch.offenders(post)


def test_one_item_left_updates_a_prior_that_would_overflow_with_none(post):
    batch = Batch("scalar-node/update-log-precision", "/x", 2, prior={"mean": 0, "variance": 1e4})
    assert batch.spoil("/x", 0, np.nan).check(post, [0]) == [("/x/0", "not_finite")]


@pytest.mark.parametrize("bad", [[1], [0, 1, 3, 4], [0, 1, 2, 3, 4]])
def test_summaries_need_no_rows(post, bad):
    batch = Batch("gaussian/fit", "/summaries/0/count /summaries/1/scatter", x=None)
    batch.spoil("/summaries/0/count", bad[:1], -1).spoil("/summaries/1/scatter", bad[1:], LOPSIDED)
    others = [(f"/summaries/1/scatter/{item}", "not_symmetric") for item in bad[1:]]
    assert batch.check(post, bad) == [(f"/summaries/0/count/{bad[0]}", "not_positive"), *others]


MIXTURE = {"weights": [1, 1, 2], "gaussians": {"mean": [[0], [1], [2]], "covariance": [[[1]], [[2]], [[3]]]}}
SHARED = [
    ("gaussian/log-density", "/x", "/gaussian/mean", [0, None]),
    ("gaussian/log-density", "/x", "/gaussian/mean", [[0, None]]),
    ("gaussian/log-density", "/x", "/gaussian/covariance", [INDEFINITE]),
    ("gaussian/log-density", "/x", "/gaussian/fitted/count", 0.5),
    ("gaussian/log-density", "/x", "/gaussian/mean", [0, 0, 0]),
    ("gaussian/log-density", "/x", "/gaussian/mean", [[0, 0]] * 2),
    ("gaussian/log-density", "/x", "/gaussian/mean", [[0, 0], [0], [0, 0]]),
    ("gaussian/marginal", "/gaussian/mean", "/indices", [2]),
    ("gaussian/product", "/factors/0/mean", "/powers", [0, 0]),
    ("gaussian/fit", "/x", "/variance_floor", [1, -1]),
    ("vector-node/cost", "/x", "/precision/dof", 0.5),
    ("vector-node/cost", "/x", "/weights", [-1]),
    ("scalar-node/update-mean", "/x", "/prior/variance", 0),
    ("mixture/score", "/x", "/model/weights", [1, -1, 1]),
    ("mixture/score", "/x", "/model/gaussians/mean", [[0], [0], [None]]),
    ("mixture/score", "/x", "/model/gaussians/covariance", [[[1]], [[-1]], [[1]]]),
    ("regression/predict", "/x", "/model/weights/mean", [0, None]),
    ("regression/predict", "/x", "/model/noise_weights/covariance", INDEFINITE),
    *((path, ROUTES[path][1].split()[0], pointer, LOPSIDED) for path, pointer in MATRICES),
]


@pytest.mark.parametrize(("path", "batched", "pointer", "value"), SHARED)
@pytest.mark.parametrize("bad", [[], [0, 2], [0, 1, 2]], ids=["all left", "one left", "none left"])
def test_a_fault_in_a_shape_or_in_what_is_shared_fails_the_request(path, batched, pointer, value, bad):
    batch = Batch(path, batched, 3, **{"model": MIXTURE} if path == "mixture/score" else {})
    batch.single = copied(batch.single)
    parent, name = slot(batch.single, pointer)
    parent[name] = value
    expected = batch.offenders(on_cpu)
    assert batch.spoil(batched, bad, np.inf).offenders(on_cpu, on_error="skip") == expected


@pytest.mark.parametrize(("path", "change", "pointer", "value", "code"), FAULTS)
@pytest.mark.parametrize("items", [0, slice(1)], ids=["no batch", "batch of 1"])
def test_a_single_item_is_not_skipped(path, change, pointer, value, code, items):
    batch = Batch(path, pointer, **change).spoil(pointer, 0, value)
    errors = batch.offenders(on_cpu, items=items, on_error="skip")
    assert (errors, errors[0][1]) == (batch.offenders(on_cpu, items=items), code)


@pytest.mark.parametrize("path", [path for path, each in OPERATIONS.items() if "pairing" in each.request.model_fields])
def test_all_pairs_refuse_to_skip(path):
    with refused("invalid_request", "/on_error", "pairing"):
        on_cpu(path, **OPERATIONS[path].example, pairing="all", on_error="skip")


def test_a_job_can_run_again_after_its_device_fails():
    class Failing(NumpyEngine):
        def cholesky(self, matrices):
            raise MemoryError

    batch = Batch("gaussian/moments").spoil("/gaussian/mean", 1, np.nan)
    operation = OPERATIONS[batch.path]

    def falling_back(path, **request):
        job = operation.plan(request, LIMITS)
        if "on_error" in request:
            with pytest.raises(MemoryError):
                operation.run(job, Failing(), Watch())
        return operation.run(job, NumpyEngine(), Watch())

    assert batch.check(falling_back, [1]) == [("/gaussian/mean/1", "not_finite")]


@pytest.fixture(scope="module")
def web():
    """An HTTP client of the app, in process."""
    httpx = pytest.importorskip("httpx")
    from gaussnode.api.app import create_app
    from gaussnode.engines.choice import Engines
    from gaussnode.settings import Settings

    app = httpx.ASGITransport(create_app(Settings(access_log=False), Engines(NumpyEngine())))

    async def answered(request):
        response = await app.handle_async_request(request)
        body = httpx.ByteStream(await response.aread())
        return httpx.Response(response.status_code, headers=response.headers, stream=body)

    with asyncio.Runner() as runner:
        transport = httpx.MockTransport(lambda request: runner.run(answered(request)))
        with httpx.Client(base_url="http://test/v1/", transport=transport) as client:
            yield client


@cache
def specification():
    import yaml

    from tests.support import spec

    return yaml.load(spec.FILE.read_text(encoding="utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def conforming(path, response):
    """The body, which must fit openapi.yaml. In MessagePack, bytes become empty text."""
    import msgspec
    from jsonschema import Draft202012Validator

    def as_text(value):
        if isinstance(value, dict):
            return {name: as_text(each) for name, each in value.items()}
        return "" if isinstance(value, bytes) else value

    assert response.status_code == 200, response.text
    kind, document = response.headers["content-type"], specification()
    body = response.json() if kind == "application/json" else as_text(msgspec.msgpack.decode(response.content))
    schema = document["paths"][f"/v1/{path}"]["post"]["responses"]["200"]["content"][kind]["schema"]
    Draft202012Validator(schema | {"components": document["components"]}).validate(body)
    return body


@pytest.mark.parametrize(("path", "bad"), [*((path, [1]) for path in ROUTES), ("volatility/fit", [0, 1, 2])])
def test_both_encodings_and_the_client_carry_the_nulls(web, path, bad):
    from gaussnode.client import Client

    batch = Batch(path, length=3).spoil(ROUTES[path][1].split()[0], bad, np.inf)
    request, expected = batch.request(on_error="skip"), on_cpu(path, **batch.request(on_error="skip"))
    errors = expected.pop("errors")
    text = json.dumps(request, default=np.ndarray.tolist).replace("NaN", "null").replace("Infinity", "1e999")
    send = partial(web.post, path, content=text)
    plain = conforming(path, send(headers={"content-type": "application/json"}))
    packed = conforming(path, send(headers={"content-type": "application/json", "accept": "application/vnd.msgpack"}))
    assert (packed["failed"], packed["errors"]) == (bad, errors)
    with Client("http://test") as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_http", web)
        answers = [client.post(path, progress=progress, **request) for progress in (False, lambda *_: None)]
    assert [each["failed"].dtype for each in answers] == [np.int64] * 2
    for answer in (plain, *answers):
        assert answer.pop("errors") == errors
        np.testing.assert_equal(leaves(answer), leaves(expected))
