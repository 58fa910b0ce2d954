"""Fitting a regression, and predicting from one."""

from collections.abc import Collection
from typing import Any

from gaussnode.batching.blocks import Results, Runner
from gaussnode.batching.status import require
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import all_true
from gaussnode.engines.protocol import Array
from gaussnode.errors import Place
from gaussnode.models.regression import fit as regression
from gaussnode.models.regression.predict import MANY_NODES, Noise, Prediction
from gaussnode.operations.jobs.inputs import GivenGaussian
from gaussnode.operations.jobs.results import written

# Past this variance inflation a covariance would cost a prediction its seventh digit, so the model holds a factor.
MOST_INFLATION = 1e9


def fit(runner: Runner, x: Array, y: Array, z: Array | None, *options: Any) -> Results:
    device, (model, outcome) = runner.device, regression.fit(runner, x, y, z, *options)
    results = {"model/has_z": device.xp.asarray([z is not None])}
    for name, belief in (("weights", model.weights), ("noise_weights", model.noise_weights)):
        is_plain = all_true(device, belief.covariance.inflation() < MOST_INFLATION)
        results |= written(device, belief, "covariance" if is_plain else "covariance_cholesky", f"model/{name}")
    if model.tail_dof is not None:
        results["model/tail_dof"] = model.tail_dof
    return {path: value[0, ...] for path, value in results.items()} | outcome.single(device)


def predict(
    runner: Runner,
    weights: GivenGaussian,
    noise_weights: GivenGaussian,
    dof: float | None,
    x: Array,
    z: Array,
    y: Array | None,
    z_place: Place,
    level: float,
    outputs: Collection[str],
) -> Results:
    noise = Noise(runner.device, dof)

    def of_block(w: Gaussian, b: Gaussian, inputs: Array, noise_inputs: Array, values: Array | None) -> Results:
        prediction = Prediction(noise, w, b, inputs, noise_inputs)
        results = {"mean": prediction.mean, "variance": prediction.variance}
        if set(outputs) != {"mean"}:
            require(runner.device, prediction.spread_status(), z_place)
        if "lower" in outputs or "upper" in outputs:
            width = prediction.half_width(level)
            results |= {"lower": prediction.mean - width, "upper": prediction.mean + width}
        if values is not None and "log_density" in outputs:
            results["log_density"] = prediction.log_density(values)
        return {name: results[name] for name in outputs}

    return runner.map(of_block, [weights, noise_weights, x, z, y], max(len(MANY_NODES[0]), x.shape[1], z.shape[1]))
