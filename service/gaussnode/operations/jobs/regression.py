"""Fitting a regression, and predicting from one."""

from collections.abc import Collection
from functools import cache
from typing import Any

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import failing, require
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import all_true, any_true
from gaussnode.engines.protocol import Array, Device
from gaussnode.errors import Place
from gaussnode.models.regression import fit as regression
from gaussnode.models.regression.inputs import Range
from gaussnode.models.regression.model import Model
from gaussnode.models.regression.predict import Predictor, with_unseen_averaged
from gaussnode.models.regression.quadrature import MANY_NODES
from gaussnode.operations.jobs.results import written

# Past this variance inflation a covariance would cost a prediction its seventh digit, so the model holds a factor.
MOST_INFLATION = 1e9


def fit(runner: Runner, x: Array, y: Array, z: Array | None, *options: Any) -> Results:
    device, (model, outlier, outcome) = runner.device, regression.fit(runner, x, y, z, *options)
    results = _parts(device, "model", model) | {"model/has_z": device.xp.asarray(z is not None), "outlier": outlier}
    return results | outcome.single(device)


def _parts(device: Device, path: str, part: Any) -> Results:
    """Each array in a model or a part of one, under the names of its fields."""
    if isinstance(part, Gaussian):
        is_plain = all_true(device, part.covariance.inflation() < MOST_INFLATION)
        fields = written(device, part, "covariance" if is_plain else "covariance_cholesky", path)
        return {name: value[0, ...] for name, value in fields.items()}
    if not hasattr(part, "_asdict"):
        return {} if part is None or isinstance(part, tuple) else {path: device.xp.asarray(part)}
    parts = part._asdict().items()
    return {inner: value for name, each in parts for inner, value in _parts(device, f"{path}/{name}", each).items()}


def predict(
    runner: Runner,
    given: Any,
    x: Array,
    z: Array | None,
    y: Array | None,
    places: tuple[Place, Place],
    level: float,
    outputs: Collection[str],
) -> Results:
    """`given` is a `Model` whose Gaussians are as they were sent. `places` are those of x and z."""
    engine, xp = runner.device, runner.device.xp
    weights, noise_weights = runner.read_whole(given.weights), runner.read_whole(given.noise_weights)
    model: Model = given._replace(weights=weights, noise_weights=noise_weights)
    predictor = Predictor(runner, model, level)

    @cache
    def x_distribution() -> Any:
        return given.inputs._replace(gaussian=runner.read_whole(given.inputs.gaussian))

    def read(rows: Array, bounds: Range | None, place: Place) -> tuple[Array, Array, Array]:
        """The rows with NaN for fill values, the same held within their range, and which rows lie outside it."""
        if bounds is None:
            reason = "Entry {coordinate} is null, and a version 1 model cannot fill it. Fit the model again."
            require(engine, failing(engine, xp.isnan(rows), "not_finite", reason), place)
            return rows, rows, xp.zeros(1, dtype=xp.bool)
        outside = (rows < bounds.low) | (rows > bounds.high)
        if not any_true(engine, outside):
            return rows, rows, xp.zeros(1, dtype=xp.bool)
        rows = bounds.without_fill_values(engine, rows, outside)
        return rows, bounds.clamped(engine, rows), xp.any(outside, axis=1)

    def of_block(inputs: Array, noise_inputs: Array | None, values: Array | None) -> Results:
        inputs, x_variance, unseen = with_unseen_averaged(engine, inputs, model.categories, weights.mean[0, 1:])
        inputs, held, extrapolated = read(inputs, model.x_range, places[0])
        if model.x_range and any_true(engine, xp.isnan(inputs)):
            inputs, gap_variance = predictor.completed(inputs, x_distribution())
            held, x_variance = model.x_range.clamped(engine, inputs), x_variance + gap_variance
        if noise_inputs is not None:
            slopes = noise_weights.mean[0, 1:]
            noise_inputs, _, unseen_in_z = with_unseen_averaged(engine, noise_inputs, model.z_categories, slopes)
            _, held, outside = read(noise_inputs, model.z_range, places[1])
            held = held if model.z_centre is None else xp.where(xp.isnan(held), model.z_centre, held)
            extrapolated = extrapolated | outside | unseen_in_z
        mean, error = predictor.predict(inputs, held, x_variance)
        results = {"mean": mean, "variance": error.variance, "extrapolated": extrapolated | unseen}
        if set(outputs) - {"mean", "extrapolated"}:
            reason = "This is so far outside the data that its variance overflows. Ask for `mean` alone."
            require(engine, failing(engine, ~xp.isfinite(error.variance), "out_of_range", reason), places[1])
        if "lower" in outputs or "upper" in outputs:
            lower, upper = error.interval()
            results |= {"lower": mean + lower, "upper": mean + upper}
        if values is not None and "log_density" in outputs:
            missing = xp.isnan(values)
            results["log_density"] = xp.where(missing, 0.0, error.log_density(xp.where(missing, 0.0, values - mean)))
        return {name: results[name] for name in outputs}

    # An interval under a fitted shape needs only a few numbers for each row.
    widths = (4 if model.shape and y is None else len(MANY_NODES[0]), x.shape[1], 0 if z is None else z.shape[1])
    return runner.map(of_block, [x, z, y], max(widths))
