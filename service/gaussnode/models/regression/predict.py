"""A regression's prediction of a new y."""

from functools import cache

from gaussnode.batching.blocks import Runner
from gaussnode.batching.items import redone
from gaussnode.beliefs.gaussian import Gaussian
from gaussnode.engines.arrays import any_true, joined
from gaussnode.engines.protocol import Array, Engine
from gaussnode.models.regression import shape
from gaussnode.models.regression.inputs import Gaps
from gaussnode.models.regression.model import Model
from gaussnode.models.regression.noise import log_room, softened
from gaussnode.models.regression.quadrature import Averaged, Noise


class Predictor:
    """A model, with what all the rows of a request share."""

    def __init__(self, runner: Runner, model: Model, level: float) -> None:
        self.runner, self.engine, self.model, self.level = runner, runner.device, model, level
        self.noise = cache(lambda: Noise(self.engine, model.tail_dof))
        if model.shape is not None:
            self.ends = shape.central_interval(shape.Shape(*self.engine.download(model.shape)), 0.5 * (1 - level))

    def blurred_ends(self, blur: Array) -> tuple[Array, Array]:
        """The central interval of the model's shape, with a Gaussian of variance `blur` added."""
        own, tail = self.model.shape, 0.5 * (1 - self.level)
        assert own is not None
        mirrored = own._replace(means=-own.means)
        return shape.lower_quantile(self.runner, own, tail, blur), -shape.lower_quantile(
            self.runner, mirrored, tail, blur
        )

    def completed(self, x: Array) -> tuple[Array, Array]:
        """The rows with their gaps filled, and the variance that the gaps add to y."""
        xp, inputs = self.engine.xp, self.model.inputs
        if inputs is None or not any_true(self.engine, missing := xp.isnan(x)):
            return x, xp.zeros(1)
        gaps = Gaps(self.runner, (x - inputs.centre) / inputs.width)
        filled = xp.where(missing, inputs.centre + inputs.width * gaps.filled(inputs.gaussian), x)
        return filled, gaps.variances(inputs.gaussian, self.model.weights.mean[0, 1:] * inputs.width)

    def predict(self, x: Array, z: Array | None, x_variance: Array) -> tuple[Array, "Averaged | Shaped"]:
        """The mean of y, and the distribution of its error.

        `x` is the expected row, and `x_variance` (N or 1) is the variance of x·weights that doubt about the row adds.
        """
        engine, xp, model = self.engine, self.engine.xp, self.model
        mean, mean_variance = _linear(engine, model.weights, x)
        v, v_variance = _linear(engine, model.noise_weights, self._features(x, z))
        if model.ends is not None:
            y, powers, least, most, blur = model.ends
            rooms = engine.fuse(log_room)(xp.stack([mean - y[0], y[1] - mean]), mean_variance + blur[:, None])
            v = v + powers @ xp.minimum(xp.maximum(rooms, least[:, None]), most[:, None])
        log_variance = 0.5 * v_variance - v
        if (limits := model.log_variance_range) is not None:
            log_variance = xp.minimum(xp.maximum(log_variance, limits[0]), limits[1])
            v = 0.5 * v_variance - log_variance
        if model.shape is None:
            return mean, Averaged(self.noise(), mean_variance + x_variance, v, v_variance)
        return mean, Shaped(self, model.shape, xp.exp(log_variance) + mean_variance, x_variance)

    def _features(self, x: Array, z: Array | None) -> Array:
        """What the log-precision is linear in. Outside the data, it stays as it was at the edge."""
        xp, model = self.engine.xp, self.model
        if z is not None and model.z_centre is not None:
            z = xp.where(xp.isnan(z), model.z_centre, z)
        rows, bounds = (x, model.x_range) if z is None else (z, model.z_range)
        if bounds is not None:
            rows = xp.minimum(xp.maximum(rows, bounds.low), bounds.high)
        if z is not None or model.inputs is None:
            return rows
        centre, width, _ = model.inputs
        result: Array = self.engine.fuse(softened)(((rows - centre) / width).mT).mT * width + centre
        return result


class Shaped:
    """The error of each row: the model's shape times a scale, plus a Gaussian of `x_variance`."""

    def __init__(self, predictor: Predictor, own: shape.Shape, squared_scale: Array, x_variance: Array) -> None:
        self.predictor, self.engine, self.shape = predictor, predictor.engine, own
        self.scale = self.engine.xp.sqrt(squared_scale)
        self.blur = x_variance / squared_scale if any_true(self.engine, x_variance) else x_variance
        self.variance = squared_scale * (own.weights @ (own.variances + own.means**2)) + x_variance

    def interval(self, level: float) -> tuple[Array, Array]:
        ends = tuple(self.engine.xp.full(1, end) for end in self.predictor.ends)
        ends = redone(self.engine, self.blur > 0, ends, self.predictor.blurred_ends, self.blur)
        return self.scale * ends[0], self.scale * ends[1]

    def log_density(self, residual: Array) -> Array:
        return shape.log_density(self.engine, self.shape, residual / self.scale, self.blur) - self.engine.xp.log(
            self.scale
        )


def _linear(engine: Engine, belief: Gaussian, rows: Array) -> tuple[Array, Array]:
    """The mean and variance of (1, x)·coefficients."""
    xp, design = engine.xp, joined(engine, [engine.xp.ones((1, 1)), rows], 1)
    return design @ belief.mean[0, :], belief.precision.distance_between(design, xp.zeros(belief.mean.shape))
