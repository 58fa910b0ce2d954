"""A regression's prediction of a new y."""

from collections.abc import Sequence
from functools import cached_property

from gaussnode.batching.blocks import Runner
from gaussnode.batching.items import redone
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import any_true, joined
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.regression import shape
from gaussnode.models.regression.inputs import Gaps
from gaussnode.models.regression.model import Inputs, Model
from gaussnode.models.regression.noise import log_room, softened
from gaussnode.models.regression.quadrature import Averaged, Noise


class Predictor:
    """A model, with what all the rows of a request share."""

    def __init__(self, runner: Runner, model: Model, level: float) -> None:
        self.runner, self.engine, self.model, self.level = runner, runner.device, model, level

    @cached_property
    def noise(self) -> "Noise | ShapedNoise":
        if self.model.shape is None:
            return Noise(self.engine, self.model.tail_dof, self.level)
        return ShapedNoise(self.runner, self.model.shape, self.level)

    def completed(self, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        """The rows with their gaps filled, and the variance that the gaps add to y."""
        xp, (centre, width, gaussian) = self.engine.xp, inputs
        gaps = Gaps(self.runner, (x - centre) / width)
        filled = xp.where(xp.isnan(x), centre + width * gaps.filled(gaussian), x)
        return self.engine.arrange(filled), gaps.variances(gaussian, self.model.weights.mean[0, 1:] * width)

    def predict(self, x: Array, z: Array, x_variance: Array) -> tuple[Array, "Averaged | Shaped"]:
        """The mean of y, and the distribution of its error.

        `x` is the expected row, and `x_variance` (N or 1) is the variance of x·weights that doubt about the row adds.
        `z` is what the noise depends on, held within its range: x again, unless the fit had a z of its own.
        """
        engine, xp, model = self.engine, self.engine.xp, self.model
        mean, mean_variance = _linear(engine, model.weights, x)
        if model.ends is not None and model.inputs is not None:
            centre, width, _ = model.inputs
            z = engine.fuse(softened)(((z - centre) / width).mT).mT
            z *= width
            z += centre
        if isinstance(noise := self.noise, Noise):
            v, v_variance = _linear(engine, model.noise_weights, z)
        else:
            # The shape was fitted to left-out rows, so it allows for the doubt about v already.
            v, v_variance = z @ model.noise_weights.mean[0, 1:] + model.noise_weights.mean[0, 0], xp.zeros(1)
        if model.ends is not None:
            y, powers, least, most, blur = (each[:, None] for each in model.ends)
            rooms = engine.fuse(log_room)(xp.stack([mean - y[0, :], y[1, :] - mean]), mean_variance + blur)
            v = v + powers[:, 0] @ xp.minimum(xp.maximum(rooms, least), most)
        if (limits := model.log_variance_range) is not None:
            v = xp.minimum(xp.maximum(v, 0.5 * v_variance - limits[1]), -limits[0])
        if isinstance(noise, Noise):
            return mean, Averaged(noise, mean_variance + x_variance, v, v_variance)
        # The shape was fitted where doubt about the line is the lesser part. The rest of that doubt is Gaussian.
        variance = xp.exp(-v)
        within = xp.minimum(mean_variance, variance)
        return mean, Shaped(noise, variance + within, x_variance + (mean_variance - within))


def with_unseen_averaged(
    engine: Engine, rows: Array, categories: Sequence[slice], slopes: Array
) -> tuple[Array, Array, Array]:
    """A category that is 0 in all its columns has a value that the fit never saw, taken as one more draw of its effect.

    Gives the rows with those columns at their average, the variance that this adds to y, and which rows they are.
    """
    xp = engine.xp
    variances, marked = xp.zeros(1), xp.zeros(1, dtype=xp.bool)
    for span in categories:
        if any_true(engine, unseen := xp.all(rows[:, span] == 0, axis=1)):
            count, rows = span.stop - span.start, xp.asarray(rows, copy=True)
            rows[:, span] = xp.where(unseen[:, None], 1 / count, rows[:, span])
            spread = xp.sum((slopes[span] - xp.mean(slopes[span])) ** 2) / max(count - 1, 1) * (1 + 1 / count)
            variances, marked = variances + xp.where(unseen, spread, 0.0), marked | unseen
    return rows, variances, marked


class ShapedNoise:
    """A shape, with its variance and its central interval."""

    def __init__(self, runner: Runner, own: shape.Shape, level: float) -> None:
        self.runner, self.engine, self.shape, self.tail = runner, runner.device, own, 0.5 * (1 - level)
        weights, means, variances = on_host = shape.Shape(*self.engine.download(own))
        below, above = (shape.upper_quantile(side, self.tail) for side in on_host.sides())
        self.variance, self.ends = float(weights @ (variances + means**2)), (-below, above)

    def blurred_ends(self, blur: Array) -> tuple[Array, Array]:
        """With a Gaussian of variance `blur` (N) added."""
        below, above = (shape.blurred_quantile(self.engine, side, self.tail, blur) for side in self.shape.sides())
        return -below, above


class Shaped:
    """The error of each row: the model's shape times a scale, plus a Gaussian of `x_variance`."""

    def __init__(self, noise: ShapedNoise, squared_scale: Array, x_variance: Array) -> None:
        self.noise, self.engine, self.scale = noise, noise.engine, noise.engine.xp.sqrt(squared_scale)
        self.blur = x_variance / squared_scale if any_true(self.engine, x_variance) else self.engine.xp.zeros(1)
        self.variance = squared_scale * noise.variance + x_variance

    def interval(self) -> tuple[Array, Array]:
        ends = tuple(self.engine.xp.full(1, end) for end in self.noise.ends)
        lower, upper = redone(self.engine, self.blur > 0, ends, self.noise.blurred_ends, self.blur)
        return self.scale * lower, self.scale * upper

    def log_density(self, residual: Array) -> Array:
        logs = shape.log_density(self.engine, self.noise.shape, residual / self.scale, self.blur)
        return logs - self.engine.xp.log(self.scale)


def _linear(engine: Engine, belief: Gaussian, rows: Array) -> tuple[Array, Array]:
    """The mean and variance of (1, x)·coefficients."""
    xp, design = engine.xp, joined(engine, [engine.xp.ones((1, 1)), rows], 1)
    return design @ belief.mean[0, :], belief.precision.distance_between(design, xp.zeros(belief.mean.shape))
